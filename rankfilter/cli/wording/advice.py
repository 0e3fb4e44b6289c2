"""What to do next: a word for a script, and a sentence or two for a person. None claims more than the logs show."""

import re
from typing import NamedTuple

from rankfilter.cli.output import shortened
from rankfilter.cli.where import users_frame_of
from rankfilter.identity.ranks import as_ranges
from rankfilter.read.why.history import History
from rankfilter.read.why.job import Job
from rankfilter.read.why.numerics import loss_at_the_end
from rankfilter.read.why.timeline import KILLED
from rankfilter.read.why.verdict import Reason, Verdict
from rankfilter.signs.sign import FIX, REPLACE_NODE, RETRY, Cause, Hint


class Advice(NamedTuple):
    action: str | None
    text: str | None  # {node} is that of the culprits or the one that failed. {place} is the program's line.


BY_CAUSE = {
    Cause.PROGRAM: Advice(FIX, "Fix this error{place}. The job would most likely fail again in the same way."),
    Cause.GPU_MEMORY: Advice(
        FIX,
        "Use a smaller batch or shorter sequences, checkpoint activations, or shard the model over more GPUs. "
        "Check that no other process holds memory on that GPU.",
    ),
    Cause.HOST_MEMORY: Advice(
        FIX,
        "Ask for more memory for each node, or use less: fewer DataLoader workers, and no full copy of the model or "
        "the data in every rank.",
    ),
    Cause.GPU_FAULT: Advice(
        REPLACE_NODE, "Run the job again without {node}, and have its GPUs checked (nvidia-smi -q, and Xid in dmesg)."
    ),
    Cause.NETWORK: Advice(
        RETRY,
        "A rank that dies looks the same to its peers, so check that the logs of all nodes are here. Then run it "
        "again with NCCL_DEBUG=WARN, which names the peer and the adapter.",
    ),
    Cause.NODE_FAILURE: Advice(REPLACE_NODE, "Run the job again from its last checkpoint, without {node}."),
    Cause.TIMEOUT: Advice(
        RETRY,
        "Look at what the late rank was doing; the ranks that timed out only waited for it. If it has long work of "
        "its own, such as saving or evaluating, use rankfilter.run_once or a longer timeout.",
    ),
    Cause.MISMATCH: Advice(
        FIX,
        "Make every rank build the same model and call the same collectives in the same order. Look for a branch on "
        "the rank or on the data, or uneven numbers of batches. TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call.",
    ),
    Cause.RENDEZVOUS: Advice(
        FIX, "Check the launcher's address and port, MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE."
    ),
    Cause.DISK: Advice(
        FIX, "Free some space or quota where the job writes, and check that its last checkpoint is whole."
    ),
    Cause.DATA_LOADER: Advice(
        FIX, "Look at the dataset's code and the sample that it read. With num_workers=0, the fault shows where it is."
    ),
    Cause.NUMERICS: Advice(
        FIX,
        "Go back to a checkpoint before this step. Check the batch, lower the learning rate, or try bf16.",
    ),
    Cause.CRASH: Advice(
        RETRY,
        "The crash was in native code. If it comes again at the same place, check that the compiled libraries fit "
        "this torch and CUDA; if on the same node, suspect the node.",
    ),
    Cause.TIME_LIMIT: Advice(RETRY, "Submit it again from its last checkpoint, or ask for more time."),
    Cause.PREEMPTED: Advice(
        RETRY, "Let it go on from its last checkpoint. The scheduler may have requeued it already."
    ),
    Cause.CANCELLED: Advice(None, "No rank is at fault. If you didn't cancel it, `sacct -j JOB` shows who did."),
}
BY_HINT = {
    Hint.HUNG_UP: Advice(None, "Start it under tmux, setsid or a scheduler. With torchrun, nohup is not enough."),
    Hint.INTERRUPTED: Advice(None, "No rank is at fault. Start it again when you want to."),
    Hint.SIGTERM: Advice(
        None,
        "These logs don't say who sent the signal. Ask the scheduler (`sacct -j JOB`, `kubectl describe pod`), and "
        "check that the logs of all nodes are here.",
    ),
    Hint.GPU_MAY_RECOVER: Advice(
        RETRY, "Run it again. If {node} fails in this way twice, exclude it and have it checked."
    ),
    Hint.KERNEL: Advice(
        FIX,
        "A kernel went wrong, most often through an index that is out of range. CUDA reports that late, so run it "
        "with CUDA_LAUNCH_BLOCKING=1 to see the real line.",
    ),
    Hint.GPU_CHOICE: Advice(
        FIX, "Start no more ranks on a node than it has GPUs, and give each its own: torch.cuda.set_device(local_rank)."
    ),
    Hint.SHARED_MEMORY: Advice(
        FIX, "Shared memory may have run out. Make /dev/shm larger (docker run --shm-size), or use fewer workers."
    ),
    Hint.FILE_SYSTEM: Advice(RETRY, "Check that the file system is mounted and healthy on {node}, and run it again."),
    Hint.WORKER_KILLED: Advice(
        FIX,
        "A worker process died. That is most often for lack of host memory, which dmesg on {node} would show. Use "
        "fewer workers or more memory.",
    ),
    Hint.PORT_IN_USE: Advice(
        RETRY, "Another process holds the port. Choose another --master-port, or end that process."
    ),
    Hint.NEVER_MET: Advice(
        RETRY,
        "Check that every node started, and can reach MASTER_ADDR at MASTER_PORT. The log of a node that is missing "
        "here would tell more.",
    ),
    Hint.INTERFACE: Advice(FIX, "Set NCCL_SOCKET_IFNAME to an interface that every node has."),
    Hint.ADAPTER: Advice(REPLACE_NODE, "Run the job again without {node}, and have its network adapter checked."),
    Hint.STUCK_IN_CUDA: Advice(
        RETRY,
        "A CUDA call or the GIL was held for minutes on this rank. Run it again; if {node} repeats it, exclude it.",
    ),
    Hint.NOT_KNOWN: Advice(
        None,
        "The error comes from inside CUDA, NCCL, gloo, Ray or torch's store, and doesn't show whether the program or "
        "a machine is at fault. Look at the lines before it on {node}; NCCL_DEBUG=WARN adds NCCL's own.",
    ),
    Hint.OUTSIDE: Advice(
        None, "It could not reach another process or a service{place}. Check that one; a rerun may well get past this."
    ),
    Hint.ONLY_LOGGED: Advice(
        None, "No traceback shows where this error came from, or whether it would come again. Read the lines before it."
    ),
    Hint.WORKER_DIED: Advice(
        None,
        "No line says what ended that process. Most often it is killed for lack of host memory, or crashes in native "
        "code. Its own log, or `dmesg` on {node}, would tell which.",
    ),
    Hint.SCHEDULER: Advice(FIX, "Ask for no more nodes, tasks and GPUs than the job has been given."),
    Hint.ARGUMENTS: Advice(FIX, "Fix the command line, or the program's argument parser."),
    Hint.ALL_WAITED: Advice(
        RETRY,
        "Run it again. If all ranks were in the same call, suspect the network or a GPU. To see whether they were, "
        "pass flight recorder dumps to this command, or use `rankfilter run --comms`.",
    ),
    Hint.ALL_DUMPS_READ: Advice(
        RETRY,
        "Run it again. The dumps single out no rank. If the ranks waited in one call, suspect the network or a GPU, "
        "which TORCH_NCCL_ENABLE_TIMING=1 would tell apart. If in different ones, check the order of the calls.",
    ),
    Hint.SOME_DUMPS_READ: Advice(
        RETRY,
        "Run it again. Some ranks have no dump here, and the others may have waited for those. Look on their nodes: "
        "a rank that has died leaves none.",
    ),
    Hint.GPU_STUCK: Advice(
        RETRY,
        "A kernel hung, or a GPU or its link failed; the other ranks only waited. Look for Xid in dmesg on {node}, "
        "and run the job again. If the same GPU gets stuck twice, exclude its node.",
    ),
    Hint.HUNG: Advice(
        RETRY,
        "Look at what that line waits for; the other ranks only waited for this one. If it is long work, put it in "
        "rankfilter.run_once, or raise --stall-after and --abort-after.",
    ),
    Hint.NO_BEAT: Advice(
        RETRY,
        "Its monitor could not run: the rank holds the GIL in native code, is stopped or dead, or {node} is lost. "
        "`py-spy dump` there would show which.",
    ),
    Hint.NODE_LOST: Advice(
        RETRY,
        "The other ranks only lost their peers. `kubectl describe pod` or the scheduler would tell whether {node} ran "
        "out of memory, was evicted or lost its machine. Run the job again from its last checkpoint.",
    ),
    Hint.NODE_SILENT: Advice(
        RETRY,
        "The other ranks only gave up waiting. Ask `kubectl describe pod` or the scheduler what became of {node}. If "
        "it still runs, `rankfilter stacks` there shows where it hangs.",
    ),
    Hint.NOBODY_LATE: Advice(
        RETRY,
        "Compare where the ranks were. If they wait at different calls, it is a deadlock in the program. If at the "
        "same one, suspect the network, a GPU, or something outside that they all wait for.",
    ),
    Hint.NOBODY_NAMED: Advice(
        RETRY,
        "The ranks that timed out only waited. To see for whom, add the logs of all nodes or torch's flight recorder "
        "dumps to the paths, or start the job with `rankfilter run`.",
    ),
}
# Errors of the program for which there is more to say than "fix it".
_BY_ERROR = {
    r"ModuleNotFoundError": "Install that package for the job's Python on every node, or fix the import{place}.",
    r"ImportError: .*(?:undefined symbol|\.so\b)": "Install a build of that library which fits this torch and CUDA.",
    r"ImportError": "Install the version of that package which the program expects, or fix the import{place}.",
    r"FileNotFoundError": "Check that this path exists on every node, seen from the job's working folder{place}.",
    r"PermissionError": "Give the job's user access to this path, or choose another{place}.",
    r"RuntimeError: Expected to have finished reduction": (
        "Some parameters got no gradient in a step. Freeze them, or pass find_unused_parameters=True to DDP."
    ),
    r"RuntimeError: Error\(s\) in loading state_dict": "Load a checkpoint that fits this model's settings{place}.",
    r"RuntimeError: Expected all tensors to be on the same": "Move all inputs to this rank's own GPU{place}.",
}
_SIGKILL = (
    "SIGKILL most often comes from the kernel when host memory runs out, but these logs don't say so. `dmesg` on "
    "{node}, `sacct -j JOB` or `kubectl describe pod` would."
)
_SILENT = (
    "This usually means SIGKILL or a lost node. The launcher's output, `dmesg` on {node} or the scheduler would tell "
    "which."
)
_BAD_LOSS = (
    "Don't use a checkpoint from after the loss stopped being finite. Go back to one before that, and check the batch, "
    "lower the learning rate, or try bf16."
)
_ONLY_EXITED = "No line says why. Look for a call of exit, or for output that went to another file."
_MORE_LOGS = "The logs of all nodes, or per-rank files as from `rankfilter run`, would tell more."
# Where the logs show no cause.
BY_REASON = {
    Reason.SILENT: _SILENT,
    Reason.MISSED: _SILENT,
    Reason.SIGNAL_UNKNOWN: (
        "The launcher's output or the scheduler would tell who sent which signal. Under `rankfilter run`, the "
        "launcher's log is kept beside the ranks' files."
    ),
    Reason.ACTOR_DIED: "The error above is Ray's message. If it names no cause, `dmesg` on {node} may.",
    Reason.NEVER_WROTE: "Check that those ranks were started, and that you passed their files to this command.",
    Reason.LEFT_THE_GROUP: "If it raised and then cleaned up slowly, rankfilter.log_errors() would show the error.",
    Reason.EXITED: _ONLY_EXITED,
    Reason.EXITED_ALIKE: _ONLY_EXITED,
    Reason.KILLED: "These logs don't say who sent the signal. The scheduler or the node's own logs may.",
    Reason.NO_END: "The launcher's last lines, or per-rank files as from `rankfilter run`, would tell how it ended.",
    Reason.NO_END_YET: "The job may be running, or all its ranks were killed at once. The scheduler knows which.",
    Reason.FILES_MISSING: "Add the files of the other nodes to the paths.",
    Reason.LOG_MISSING: "Add the logs of the other nodes, each from its first line.",
    Reason.LOG_CUT: "Give it the whole logs. With a selector, `kubectl logs` gives ten lines unless told `--tail=-1`.",
    Reason.RUNNING: "Nothing looks wrong so far. `rankfilter status --watch` keeps an eye on the job.",
    Reason.STATUS_HIDDEN: (
        "The job may have failed or not; the launcher or the scheduler knows which. To have the status logged, use "
        "`sys.exit(...)` in place of `raise SystemExit(...)`."
    ),
}
_WHEN_STUCK: dict[Cause | None, str] = {
    Cause.TIMEOUT: "Look at what the late rank does there.",
    Cause.TIME_LIMIT: "Save checkpoints and resume from them, or ask for more time.",
    Cause.RENDEZVOUS: "Check the launcher's address and port, and that every node starts.",
}
_FRUITLESS = 5  # Launches in a row, after which another try isn't advised.


def advice_of(job: Job, verdict: Verdict, history: History | None) -> Advice:
    alone = _by_itself(job, verdict)
    if verdict.cause is not Cause.NUMERICS and loss_at_the_end(job):
        if verdict.failed and alone.action not in (RETRY, None):
            return Advice(alone.action, f"{alone.text} {_BAD_LOSS}")
        return Advice(None, _BAD_LOSS)  # A retry would go on from the last checkpoint, which is spoilt.
    return _in_the_light_of(history, alone, verdict) if history else alone


def _in_the_light_of(history: History, alone: Advice, verdict: Verdict) -> Advice:
    action, text = alone
    if action == FIX:
        if history.repeats:
            return Advice(FIX, f"It failed in the same way in {_launches(history.repeats)}. {text}")
        if history.got_past is None:
            return alone
        return Advice(
            RETRY,
            f"Launch {history.got_past} had this error too, and a rerun got past it, so another may as well. It will "
            "come again until it is fixed.",
        )
    is_stuck = history.repeats and action != REPLACE_NODE
    if history.nodes and (history.is_the_machines or not is_stuck):
        blamed = sorted({number for numbers in history.nodes.values() for number in numbers})
        nodes = shortened(" and ".join(history.nodes), 100)
        return Advice(REPLACE_NODE, f"Run the job again without {nodes}, which {_launches(blamed)} blamed too.")
    if is_stuck:
        return Advice(
            FIX,
            f"It failed in the same way and at the same place in {_launches(history.repeats)}, and has made no "
            f"progress since, so another try won't help. {_WHEN_STUCK.get(verdict.cause, 'Look at that place.')}",
        )
    if action == RETRY and history.fruitless >= _FRUITLESS:
        return Advice(None, f"{history.fruitless} launches in a row have failed without reaching a new step. {text}")
    return alone


def _launches(numbers: list[int]) -> str:
    return f"launch{'es' if len(numbers) > 1 else ''} {as_ranges(numbers)}"


def _by_itself(job: Job, verdict: Verdict) -> Advice:
    if verdict.verdict == "ok":
        return Advice(None, None)
    action, text = _from_the_tables(job, verdict)
    nodes = sorted({*verdict.failed_nodes, *(rank.host for rank in verdict.culprits if rank.host)})
    frame = users_frame_of(verdict)
    text = text and text.format(
        node=" and ".join(nodes) if 0 < len(nodes) < 4 else "that node",
        place=f", at {shortened(frame.place, 120)}" if frame else "",
    )
    if sign := verdict.users_sign:
        text = sign.advice or text
        if sign.action:
            action = None if sign.action == "none" else sign.action
    return Advice(action, text)


def _from_the_tables(job: Job, verdict: Verdict) -> Advice:
    first = verdict.findings[0]
    if verdict.hint:
        return BY_HINT[verdict.hint]
    if first.reason is Reason.EXITED_EARLY:
        return Advice(FIX, "Make all ranks leave the loop together. Look for uneven data, or a call of exit.")
    if verdict.cause is Cause.PROGRAM and verdict.error:
        for pattern, text in _BY_ERROR.items():
            if re.match(pattern, verdict.error.headline):
                return Advice(FIX, text)
    if verdict.cause:
        return BY_CAUSE[verdict.cause]
    if first.details.get("status") == KILLED:
        return Advice(None, _SIGKILL)
    if first.reason is Reason.NO_CAUSE and job.has_rank_files:
        return Advice(None, "The launcher's output and the scheduler's account of the job would tell more.")
    return Advice(None, BY_REASON.get(first.reason, _MORE_LOGS))
