"""What to do next: a word for a script, and a sentence or two for a person. None claims more than the logs show."""

from typing import NamedTuple

from rankfilter.read.why.job import Job
from rankfilter.read.why.sign import Cause, Hint
from rankfilter.read.why.timeline import KILLED
from rankfilter.read.why.verdict import Reason, Verdict

FIX, RETRY, REPLACE_NODE = "fix", "retry", "replace_node"


class Advice(NamedTuple):
    action: str | None
    text: str | None  # {node} is the node of the culprits, or the one that failed.


BY_CAUSE = {
    Cause.PROGRAM: Advice(FIX, "Fix this error. The job would most likely fail again in the same way."),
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
    Hint.SCHEDULER: Advice(FIX, "Ask for no more nodes, tasks and GPUs than the job has been given."),
    Hint.ARGUMENTS: Advice(FIX, "Fix the command line, or the program's argument parser."),
    Hint.ALL_WAITED: Advice(
        RETRY,
        "Run it again. If all ranks were in the same call, suspect the network or a GPU. To see whether they were, "
        "pass flight recorder dumps to this command, or use `rankfilter run --comms`.",
    ),
    Hint.NOBODY_NAMED: Advice(
        RETRY,
        "The ranks that timed out only waited. To see for whom, add the logs of all nodes or torch's flight recorder "
        "dumps to the paths, or start the job with `rankfilter run`.",
    ),
}
_SIGKILL = (
    "SIGKILL most often comes from the kernel when host memory runs out, but these logs don't say so. `dmesg` on "
    "{node}, `sacct -j JOB` or `kubectl describe pod` would."
)
_SILENT = (
    "This usually means SIGKILL or a lost node. The launcher's output, `dmesg` on {node} or the scheduler would tell "
    "which."
)
_MORE_LOGS = "The logs of all nodes, or per-rank files as from `rankfilter run`, would tell more."
# Where the logs show no cause.
BY_REASON = {
    Reason.SILENT: _SILENT,
    Reason.MISSED: _SILENT,
    Reason.ACTOR_DIED: "The error above is Ray's message. If it names no cause, `dmesg` on {node} may.",
    Reason.NEVER_WROTE: "Check that those ranks were started, and that you passed their files to this command.",
    Reason.LEFT_THE_GROUP: "If it raised and then cleaned up slowly, rankfilter.log_errors() would show the error.",
    Reason.EXITED: "No line says why. Look for a call of exit, or for output that went to another file.",
    Reason.EXITED_ALIKE: "No line says why. Look for a call of exit, or for output that went to another file.",
    Reason.KILLED: "These logs don't say who sent the signal. The scheduler or the node's own logs may.",
    Reason.NO_END: "The launcher's last lines, or per-rank files as from `rankfilter run`, would tell how it ended.",
    Reason.NO_END_YET: "The job may be running, or all its ranks were killed at once. The scheduler knows which.",
    Reason.FILES_MISSING: "Add the files of the other nodes to the paths.",
    Reason.RUNNING: "Nothing looks wrong so far. `rankfilter status --watch` keeps an eye on the job.",
}


def advice_of(job: Job, verdict: Verdict) -> Advice:
    first = verdict.findings[0]
    if verdict.verdict == "ok":
        return Advice(None, None)
    if verdict.hint:
        action, text = BY_HINT[verdict.hint]
    elif first.reason is Reason.EXITED_EARLY:
        action, text = FIX, "Make all ranks leave the loop together. Look for uneven data, or a call of exit."
    elif verdict.cause:
        action, text = BY_CAUSE[verdict.cause]
    elif first.details.get("status") == KILLED:
        action, text = None, _SIGKILL
    elif first.reason is Reason.NO_CAUSE and job.has_rank_files:
        action, text = None, "The launcher's output and the scheduler's account of the job would tell more."
    else:
        action, text = None, BY_REASON.get(first.reason, _MORE_LOGS)
    nodes = sorted({*verdict.failed_nodes, *(rank.host for rank in verdict.culprits if rank.host)})
    return Advice(action, text and text.format(node=" and ".join(nodes) if 0 < len(nodes) < 4 else "that node"))
