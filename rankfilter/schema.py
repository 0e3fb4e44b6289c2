"""The record's fields: all that the writing side and the reading side share."""

from dataclasses import dataclass, field

FORMAT = 1

# The stamps that say which process wrote a record.
PROCESS_STAMPS = ("rank", "local_rank", "world_size", "role", "node", "pid", "run_id")
# On every line, in this order.
STAMPS = ("timestamp", "level", "logger", "message", *PROCESS_STAMPS, "seq", "dedup_key")
# Added by an exception, after the user's fields.
EXCEPTION_FIELDS = ("exc_type", "exc_message", "exc_info")

# A user's field whose name is taken is kept under this prefix.
CLASH_PREFIX = "extra_"

# In place of a rank file's own suffix, for the file of its Python stacks.
STACKS_SUFFIX = ".stacks"
# The same for what its processes last answered to `rankfilter stacks`.
ANSWERS_SUFFIX = ".live.stacks"
# A process that is ready to answer has a file of this name in memory. Its first line says who the process is.
ANSWER_FILE = "rankfilter-stacks"
# Above SIGRTMIN. Python answers the first signal when it next runs. The second is answered from C, at once. The third
# is like the first, but also wakes a thread that waits for a lock.
ASK_PYTHON, ASK_C, ASK_WAITER = ASK_SIGNALS = (17, 18, 19)
END_OF_ANSWER = b"\0"

# On Ray, the run id begins so unless the user names one. And a worker's console lines end with a field of this name.
RAY_RUN_PREFIX, RAY_TAG = "ray-", "ray_tag"

# rankfilter's own records come from this logger name.
OWN_LOGGER = "rankfilter"
# The profiler's. Its batches have the field `comms`, and its reports of stalls the field `stall`.
COMMS_LOGGER = "rankfilter.comms"
# That of typed events, which have the fields `event` and `event_data`.
EVENTS_LOGGER = "rankfilter.events"
# That of `run_once`, which notes a long wait.
RUN_ONCE_LOGGER = "rankfilter.run_once"
# Under `run --stdio`, of what was written to descriptor 1, to descriptor 2, and to both where they were one stream.
STDOUT_LOGGER, STDERR_LOGGER, STDIO_LOGGER = STDIO_LOGGERS = ("stdio.stdout", "stdio.stderr", "stdio")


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
