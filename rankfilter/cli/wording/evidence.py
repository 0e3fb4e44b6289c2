"""The words for a verdict's evidence: a line for each reason that a rule can give, and quotations from the logs."""

import os
import signal
import string

from rankfilter.cli.output import shortened
from rankfilter.frames import Collective
from rankfilter.identity.ranks import named
from rankfilter.read.evidence.kinds import Call
from rankfilter.read.why.verdict import Finding, Reason
from rankfilter.signs.table import signs_in

_QUOTATION_LENGTH = 140

LINES = {
    Reason.RAISED: "{ranks} had an error that is not a timeout or a lost connection",
    Reason.RAISED_FIRST: "{ranks} had the first error other than a timeout or a lost connection",
    Reason.RAISED_ALIKE: "{ranks} failed with the same error, so none is to blame",
    Reason.RAISED_LATER: "later, {ranks} had other errors, the first of them: {text}",
    Reason.UNRANKED: "the error's lines have no rank; `rankfilter run` would give them one",
    Reason.PRINTED_OFTEN: "the same error was printed {count} times, so no single rank is to blame",
    Reason.ONLY_ONE_LEFT: "all other ranks only waited or lost a connection, so the error is that of {ranks}",
    Reason.LOGGED_LAST: "{ranks} logged an error and nothing after it",
    Reason.DRIVER_RAISED: "the driver raised this, and no actor had failed",
    Reason.NOT_FINITE: "{field} first stopped being finite on {ranks}{at_step}",
    Reason.SEEN_NOT_FINITE: "{field} stopped being finite{at_step}; these logs don't show on which rank that began",
    Reason.REPORTED: "the launcher says that {ranks} failed",
    Reason.EXITED: "{ranks} exited with status {status}",
    Reason.EXITED_ALIKE: "{ranks} failed in the same way, with status {status}, so none is to blame",
    Reason.EXITED_EARLY: "{ranks} exited while the others were still at work",
    Reason.KILLED: "{ranks} {was} killed by {status}",
    Reason.CRASHED: "{ranks} crashed: {text}",
    Reason.OUT_OF_MEMORY: "a process was killed for the memory that it used",
    Reason.SILENT: "{ranks} logged no exit and no error",
    Reason.MEMORY_KILL: "the cgroup's count of kills for lack of memory rose meanwhile{bytes}",
    Reason.SIGNAL_UNKNOWN: "{ranks} logged no exit, and these logs can't tell SIGKILL from a launcher's SIGTERM",
    Reason.NEVER_WROTE: "{ranks} never wrote a line, or the files aren't here",
    Reason.LEFT_THE_GROUP: "{ranks} left the process group without logging why",
    Reason.MISSED: "the other ranks say that {ranks} died while they waited for it",
    Reason.ACTOR_DIED: "Ray told the driver that {ranks} had died",
    Reason.NODE_LOST: "{node} held {ranks}, and its log shows neither an end nor an error",
    Reason.NODE_ABSENT: "no line here is from the node of {ranks}, so its log is gone or was left out",
    Reason.NODE_STOPPED: "{node}, which held {ranks}, got SIGTERM before any of them had failed",
    Reason.LOG_CUT: "the log of {node} begins only after its ranks had ended; `kubectl logs -l` needs --tail=-1",
    Reason.LOG_MISSING: "no line here is from the node of {ranks}",
    Reason.FIRST_RANKS_ENDED: "each node's first rank ended with status 0, and no line shows a failure of another",
    Reason.TIMED_OUT: "{ranks} only timed out while waiting",
    Reason.LOST_PEER: "{ranks} only lost a connection",
    Reason.SIGNALLED: "{ranks} only got a signal to stop",
    Reason.WATCHDOG_ABORT: "{ranks} got an abort from a thread outside Python, probably NCCL's watchdog",
    Reason.NETWORK: "the only errors are NCCL's about a peer, which may have died or may be out of reach",
    Reason.NEVER_MET: "the ranks that started timed out waiting for the rest",
    Reason.DID_NOT_ARRIVE: "{ranks} did not reach the collective",
    Reason.DID_NOT_TIME_OUT: "the other ranks' errors are here, and no line shows a timeout of {ranks}",
    Reason.NOT_ENQUEUED: "{ranks} never began collective {number} of group {name}, which {others} did",
    Reason.NOT_FINISHED: "{ranks} never finished collective {number} of group {name} ({usual}), which {others} did",
    Reason.NOT_STARTED: "the GPU of {ranks} never began collective {number} of group {name} ({usual}), unlike {others}",
    Reason.NEVER_ENTERED: "{ranks} never entered call {number} of ranks {group}, in which {others} waited ({usual})",
    Reason.NEVER_ANSWERED: "{ranks} never answered the {usual} of {others}",
    Reason.NOBODY_ANSWERED: "nobody answered the {usual} of {others}",
    Reason.NOT_PROFILED: "{ranks} timed no call; ignore this verdict if the profiler was off there",
    Reason.OTHER_CALL: "{ranks} entered {call} as call {number}{of_group}, and the others {usual}",
    Reason.OTHER_PLACE: "{ranks} called {place}, and the others {usual}",
    Reason.CALLS_DIFFER: "the ranks made different calls, and neither side has a majority: {calls}",
    Reason.ALL_ENTERED: "every rank entered call {number} of ranks {group} ({usual}), but it did not end",
    Reason.ALL_WAITED: "{ranks} all waited in a collective, and none is known to have been missing",
    Reason.NOT_HEARD_OF: "{ranks} timed out, and these logs don't show for which rank",
    Reason.HUNG: "{ranks} was at {place}, and not in a collective{counts}{child}",
    Reason.BUSY: "{ranks} was busy, last at {place}, and not in a collective{counts}{child}",
    Reason.NO_BEAT: "the beats of {ranks} ceased before the others reported their stall",
    Reason.NO_REPORT: "{ranks} reported no stall, so it was busy, held the GIL or was gone",
    Reason.WAITED: "{ranks} only waited",
    Reason.ALL_WAIT: "every rank waited for another, and their counts of collectives are {are_level}",
    Reason.COUNTS_LEVEL: "{ranks} made no progress for {seconds} s, and the counts of collectives are level",
    Reason.NOBODY_MISSING: "{ranks} made no progress for {seconds} s, and these logs don't show for which rank",
    Reason.STOPPED: "no rank had failed before the job was stopped",
    Reason.SIGTERM: "the job got SIGTERM, and no rank had failed before",
    Reason.NO_CAUSE: "the launch failed, but no line shows a cause",
    Reason.NO_END: "no line shows a failure, but none shows an end either",
    Reason.NO_END_YET: "{ranks} logged no exit yet",
    Reason.FILES_MISSING: "the files of {ranks} are not here; the other ranks ended without an exception",
    Reason.RUNNING: "{ranks}: still running",
    Reason.STATUS_HIDDEN: "{ranks} ended with an exit status that Python hid, and no launcher's log shows it",
    Reason.ALL_ENDED: "every rank ended without an exception",
    Reason.DRIVER_ENDED: "the driver ended without an exception, and Ray then ended its actors",
    Reason.NO_DRIVER: "no actor shows a failure; the driver's log, which isn't here, would say for sure",
}


def line_of(finding: Finding) -> str:
    words = {name: _in_words(name, value) for name, value in finding.details.items()}
    words["of_group"] = f" of ranks {words['group']}" if "group" in words else ""
    if finding.role:
        words["ranks"] = f"{finding.role} {named(finding.ranks)}".strip()
    else:
        words["ranks"] = named(finding.ranks) or "a process of unknown rank"
    words["at_step"] = "" if finding.details.get("step") is None else f", at step {words['step']}"
    words["was"] = "were" if len(finding.ranks) > 1 else "was"
    return LINES[finding.reason].format_map(words)


def _in_words(name: str, value: object) -> str:
    match value:
        case int() if name == "status":
            return str(value) if value >= 0 else signal_name(value)
        case float() if name == "seconds":
            return f"{value:.0f}"
        case bool() if name == "are_level":
            return "level" if value else "not level"
        case _ if name == "bytes":
            return f"; the rank last used {value / 2**30:.1f} GiB" if isinstance(value, int) and value else ""
        case _ if name == "child":
            return f"; its worker was at {value}" if value else ""
        case list() if name == "counts":
            return "".join("; it had begun {} of the {} collectives of ranks {}".format(*row) for row in value)
        case list() if name == "others":
            return named(value)
        case list():
            return " and ".join(_in_words(name, item) for item in value[:4])
        case Call(op, size):
            return f"{op} of size {size}" if size else op
        case Collective(op, caller):
            return f"{op} at {os.path.basename(caller.file)}:{caller.line}" if caller else op
    return str(value)


def signal_name(status: int) -> str:
    """For a negative exit status, as `SIGKILL` for -9."""
    return next((known.name for known in signal.Signals if known == -status), f"signal {-status}")


def quotation_of(line: str) -> str:
    """The beginning of a long line, or else the part with a known message. No number is cut, which would change it."""
    matches = (sign.regex.search(line) for sign, _ in signs_in(line))
    start, end = next((match.span() for match in matches if match), (0, 0))
    if end - start > _QUOTATION_LENGTH:  # A long message ends in its values, as the watchdog's does.
        return shortened(line[start:end], _QUOTATION_LENGTH - len(" [...] "))
    if start and end > _QUOTATION_LENGTH:
        line = f"[...] {line[start:]}"
    if len(line) <= _QUOTATION_LENGTH:
        return line
    return line[:_QUOTATION_LENGTH].rstrip(string.digits).rstrip() + " [...]"
