"""Settles a failure's cause, on which a script may act. The program is blamed only where the logs show its fault."""

import re
from collections.abc import Iterator

from rankfilter.frames import frames_in
from rankfilter.read.evidence.errors import has_exception
from rankfilter.read.evidence.kinds import Error
from rankfilter.read.evidence.state import comes_after
from rankfilter.read.parse.tracebacks import is_sure
from rankfilter.read.why.job import Job
from rankfilter.read.why.verdict import Reason, Verdict
from rankfilter.signs.sign import Cause, Hint, Meaning, Sign

# Errors of the layers under the program. They have the same shape whether a machine or the program is at fault.
_OF_A_LOWER_LAYER = re.compile(
    r"(?:ray|horovod|jaxlib|torch\.distributed)\.|(?:Dist(?:Backend|Store|Network)?|Accelerator|Ray\w*(?:Task|Actor))Error"
    r"|[\w.]*(?:Runtime|DeferredCudaCall)Error: .*(?:[NHR]CCL|[Gg]loo|TCPStore|c10d|NVML|cuDNN error|CUDA [Ee]rror"
    r"|CUDA unknown|CUDA driver|HIP error|No CUDA GPUs|NVIDIA driver|cudaGetDeviceCount|ncc\w+Error)"
    r"|ValueError: .*no GPUs found"
)
_FILES_OF_A_LOWER_LAYER = re.compile(
    r"/(?:distributed_c10d|rendezvous|elastic/utils/store|shm_broadcast)\.py$|/ray/_private/"
)
_VAGUE_TYPES = ("RuntimeError", "Exception", "OSError", "TimeoutError", "ConnectionError")
# Errors in reaching another process or a service, by their library, their name or their number.
_OF_A_CONNECTION = re.compile(
    r"(?:aiohttp|botocore|concurrent\.futures|google\.api_core|grpc|http|httpx|requests|socket|ssl|urllib3?|zmq)\."
    r"|[\w.]*(?:Connect\w*|Timeout|BrokenPipe|Comm|LocalEntryNotFound)(?:Error)?(?::|$)|EOFError$"
    r"|[\w.]*HTTPError|OSError: (?:\[Errno 1[01]\d\]|We couldn't connect)"
)
_IS_THE_REQUESTS_FAULT = re.compile(r"\b40[0-4]\b|AccessDenied|NoSuch")


def settle(job: Job, verdict: Verdict) -> None:
    errors = [error.last for writer in job.everyone for error in writer.errors]
    if users := _users_sign(job, verdict, errors):
        verdict.cause, verdict.hint, verdict.users_sign = users.cause, None, users
        return
    if verdict.cause in (Cause.TIMEOUT, None):
        _look_for_a_fault_below(errors, verdict, (Cause.GPU_FAULT, Cause.NETWORK))
    elif verdict.cause is Cause.PROGRAM and verdict.error and not verdict.error.sign:
        _settle_an_unknown_error(job, verdict, verdict.error, errors)


def _settle_an_unknown_error(job: Job, verdict: Verdict, error: Error, errors: list[Error]) -> None:
    """No sign knows this error, so the rules have only assumed that it is the program's."""
    if _is_of_a_lower_layer(error):
        _look_for_a_fault_below(errors, verdict, (Cause.GPU_FAULT, Cause.NETWORK, Cause.GPU_MEMORY))
    if verdict.cause is not Cause.PROGRAM:
        return
    verdict.hint = _doubt_about(error, verdict.findings[0].reason)
    if verdict.hint and any(report.sign.hint is Hint.WORKER_DIED for report in job.reports(Meaning.FAILED)):
        verdict.hint = Hint.WORKER_DIED
    if verdict.hint in (Hint.NOT_KNOWN, Hint.WORKER_DIED):
        verdict.cause = None


def _users_sign(job: Job, verdict: Verdict, errors: list[Error]) -> Sign | None:
    """Their messages often explain the error that follows, so any that the job didn't outlive counts."""
    if verdict.verdict == "stopped":
        signs = [job.stop.sign] if job.stop else []
    else:
        candidates = filter(None, (verdict.error, *errors, *_logged_since_the_last_step(job)))
        signs = [error.sign for error in candidates if error.sign and not error.is_secondary]
    return next((sign for sign in signs if sign.is_users), None)


def _logged_since_the_last_step(job: Job) -> Iterator[Error]:
    """Of a rank whose file says what ended it, the rules see only that exception."""
    for rank in job.ranks:
        if not (rank.state.end and rank.raised):
            continue
        for error in rank.state.errors.values():
            if not any(comes_after(step, error.last.record) for step in rank.state.progress):
                yield error.last


def _look_for_a_fault_below(errors: list[Error], verdict: Verdict, wanted: tuple[Cause, ...]) -> None:
    """NCCL tells of a broken link or GPU in a warning of its own, before the timeout or the error that follows."""
    faults = [error for error in errors if error.sign and error.cause in wanted and not error.is_secondary]
    if faults and verdict.verdict != "vanished" and not (verdict.verdict == "stalled" and verdict.culprits):
        verdict.cause, verdict.hint = faults[0].cause, faults[0].hint
        verdict.findings[0].proof.append(faults[0].proof)


def _doubt_about(error: Error, reason: Reason) -> Hint | None:
    """Why an error that no sign knows may not be the program's fault."""
    if _is_of_a_lower_layer(error):
        return Hint.NOT_KNOWN
    if _OF_A_CONNECTION.match(_with_its_module(error)) and not _IS_THE_REQUESTS_FAULT.search(error.headline):
        return Hint.OUTSIDE
    is_an_exception = error.trace or has_exception(error.record) or is_sure(error.headline)
    has_given_up = reason in (Reason.EXITED, Reason.EXITED_ALIKE) or error.record.field("cause")
    return None if is_an_exception or has_given_up else Hint.ONLY_LOGGED


def _is_of_a_lower_layer(error: Error) -> bool:
    """A `TypeError` or a `ValueError` there is about what the program passed."""
    headline, frames = _with_its_module(error), frames_in(error.trace)
    if _OF_A_LOWER_LAYER.match(headline):
        return True
    is_raised_there = frames and _FILES_OF_A_LOWER_LAYER.search(frames[-1].file)
    return bool(is_raised_there) and headline.partition(":")[0] in _VAGUE_TYPES


def _with_its_module(error: Error) -> str:
    """The error's line, with the type's whole name as the traceback has it."""
    kind = error.headline.partition(":")[0]
    modules = re.findall(rf"^[ |]*((?:\w+\.)+){re.escape(kind)}\b", error.trace, re.MULTILINE)
    return (modules[-1] if modules else "") + error.headline
