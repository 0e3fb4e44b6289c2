"""The record's fields: all that the writing side and the reading side share."""

from dataclasses import dataclass, field
from hashlib import blake2b

FORMAT = 1

# The stamps that say which process wrote a record.
PROCESS_STAMPS = ("rank", "local_rank", "world_size", "role", "node", "pid", "run_id")
# On every line, in this order.
STAMPS = ("timestamp", "level", "logger", "message", *PROCESS_STAMPS, "seq", "dedup_key")
# Added by an exception, after the user's fields.
EXCEPTION_FIELDS = ("exc_type", "exc_message", "exc_info")

# A user's field whose name is taken is kept under this prefix.
CLASH_PREFIX = "extra_"
# Shown in place of a message that was left out because the program may mask it.
MESSAGE_WITHHELD = "(message withheld)"

# In place of a rank file's own suffix, for the Python stacks of a native crash.
STACKS_SUFFIX = ".stacks"
# The same for the monitor's latest beat. That of a child process has the pid before it.
BEAT_SUFFIX = ".live.stacks"
# Before the rank, in the name of a dump of torch's flight recorder.
DUMP_PREFIX = "flight-recorder-rank"
# Where torch's flight recorder writes at a timeout. The second is the older name.
DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
# The exit status of a process that `abort_after` ends. It is that of the command `timeout`.
ABORT_STATUS = 124
# The seconds without progress after which a rank reports a stall, unless the user chooses others.
DEFAULT_STALL_AFTER = 300

# On Ray, the run id begins with this unless the user names one.
RAY_RUN_PREFIX = "ray-"
# The console lines of a Ray worker end with a field of this name.
RAY_TAG = "ray_tag"

# rankfilter's own records come from this logger name.
OWN_LOGGER = "rankfilter"
# The profiler's. Its batches have the field `comms`, and its reports of stalls the field `stall`.
COMMS_LOGGER = "rankfilter.comms"
# The monitor's. Its records have the field `pause`.
MONITOR_LOGGER = "rankfilter.monitor"
# That of the answer with which a launcher ends.
ANSWER_LOGGER = "rankfilter.why"
# That of the lines on the console in which a node says which ranks it holds.
NODE_LOGGER = "rankfilter.node"
# That of typed events, which have the fields `event` and `event_data`.
EVENTS_LOGGER = "rankfilter.events"
# That of `run_once`, which notes a long wait.
RUN_ONCE_LOGGER = "rankfilter.run_once"
# Those of what was printed to stdout and to stderr; and under `run --stdio`, to both where they were one stream.
STDOUT_LOGGER, STDERR_LOGGER, STDIO_LOGGER = STDIO_LOGGERS = ("stdio.stdout", "stdio.stderr", "stdio")


def seconds_between_beats(stall_after: float) -> float:
    """By the time that a rank reports a stall, a peer whose monitor can't run has missed several beats."""
    return min(45.0, stall_after / 4)


def digest(value: str) -> str:
    """What stands in a start record's `setup` for a value that may be secret. It is too short to reverse."""
    return "#" + blake2b(value.encode(errors="surrogatepass"), digest_size=2).hexdigest()


@dataclass(frozen=True)
class Preset:
    """How one aggregator wants a record."""

    renames: dict[str, str] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)
    time_field: str | None = None  # Repeats the timestamp under this name.
    objects: frozenset[str] = frozenset()  # It takes only objects under these names, so other values get CLASH_PREFIX.


_ECS_OBJECTS = """
    agent client cloud container data_stream destination device dll dns ecs email error event faas file group host http
    labels log network observer orchestrator organization package process registry related rule server service source
    span threat tls trace transaction url user user_agent volume vulnerability
"""

PRESETS = {
    "ecs": Preset(
        renames={
            "timestamp": "@timestamp",
            "level": "log.level",
            "logger": "log.logger",
            "exc_type": "error.type",
            "exc_message": "error.message",
            "exc_info": "error.stack_trace",
        },
        constants={"ecs.version": "1.6.0"},
        objects=frozenset(_ECS_OBJECTS.split()),
    ),
    # Google's agents read a time given as text from `time`, and Error Reporting reads `stack_trace`.
    "gcp": Preset(renames={"level": "severity", "exc_info": "stack_trace"}, time_field="time"),
}
