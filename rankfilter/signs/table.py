"""The table of signs: what a line can mean. A new message is a new row, with an example.

Of the rows that match one error, the first counts. So a narrow row stands before a broad one.
"""

import functools
from collections.abc import Iterator
from typing import Any

from rankfilter.signs.sign import Cause, Hint, Meaning, Sign


def _cause(cause: Cause, pattern: str, example: str, **options: Any) -> Sign:
    return Sign(Meaning.CAUSE, pattern, example, cause, **options)


def _stop(cause: Cause, pattern: str, example: str, **options: Any) -> Sign:
    return Sign(Meaning.STOP, pattern, example, cause, **options)


_timed_out = functools.partial(Sign, Meaning.TIMED_OUT, cause=Cause.TIMEOUT)
_never_met = functools.partial(Sign, Meaning.TIMED_OUT, cause=Cause.RENDEZVOUS, hint=Hint.NEVER_MET)
_lost_peer = functools.partial(Sign, Meaning.LOST_PEER)
_signalled = functools.partial(Sign, Meaning.SIGNALLED)
_harmless = functools.partial(Sign, Meaning.HARMLESS)
_exit = functools.partial(Sign, Meaning.EXIT)
_worker = functools.partial(Sign, Meaning.WORKER)
_size = functools.partial(Sign, Meaning.SIZE)
_failed = functools.partial(Sign, Meaning.FAILED)
_died = functools.partial(Sign, Meaning.FAILED, hint=Hint.WORKER_DIED)
_stop_or_clean_up = functools.partial(Sign, Meaning.STOP_OR_CLEAN_UP, cause=Cause.CANCELLED, hint=Hint.SIGTERM)

_STATUS = r"(?P<status>-?\d{1,4})"
_PID = r"(?P<pid>\d{1,10})"
_RANK = r"(?P<rank>\d{1,7})"
_LOCAL_RANK = r"(?P<local_rank>\d{1,7})"
_SIZE = r"(?P<size>\d{1,7})"
_NODE = r"(?P<node>[^\s:]{1,200})"
_AT = r"(?P<time>[\dT:-]+)"
_TASKS = r"tasks? (?P<tasks>\d{1,6}(?:[-,]\d{1,6})*)"
# torch's name for a group. The GUID is the same on all its ranks, and older versions have only the number.
_GROUP = r"\[PG (?:ID \d+ PG GUID )?(?P<group>\w+) ?(?:\([^)]*\) )?Rank (?P<group_rank>\d{1,7})\]"
_LIBRARY_ERRORS = r"RuntimeError|Dist\w*Error"
# The frames of a process whose work is over: it cleans up, or is a worker of Ray's that has no task.
_TEARING_DOWN = (
    r", in (?:__del__|_clean_up_worker|_exit_function|_exitfunc|_run_finalizers|_shutdown)$"
    r"|, in main_loop\n(?:    .*\n)*  File .*signal_handling"
)
_SLURM = "slurmstepd: error: *** JOB 61 ON n1 CANCELLED AT 2026-01-05T09:40:00"
_STEP = _SLURM.replace("JOB 61", "STEP 61.0")
_TABLE_ROW = "  host      : n1\n  rank      : 1 (local_rank: 1)\n"

# fmt: off
_SLURM_AND_OTHER_SCHEDULERS = [
    _stop(Cause.NODE_FAILURE, rf"error: Node failure on {_NODE}", "srun: error: Node failure on n2"),
    _stop(Cause.NODE_FAILURE, rf"CANCELLED AT {_AT} DUE TO NODE FAILURE", f"{_STEP} DUE TO NODE FAILURE, SEE LOG ***"),
    _stop(Cause.TIME_LIMIT, rf"CANCELLED AT {_AT} DUE TO TIME LIMIT", f"{_SLURM} DUE TO TIME LIMIT ***"),
    _stop(Cause.TIME_LIMIT, r"State: TIMEOUT\b", "State: TIMEOUT (exit code 0)"),
    _stop(Cause.TIME_LIMIT, r"job killed: walltime \d+ exceeded limit", "PBS: job killed: walltime 61 exceeded limit"),
    _stop(Cause.TIME_LIMIT, r"TERM_RUNLIMIT: job killed", "TERM_RUNLIMIT: job killed after reaching its limit."),
    _stop(Cause.TIME_LIMIT, r"salloc: Job \d+ has exceeded its time limit",
          "salloc: Job 61 has exceeded its time limit"),
    _stop(Cause.TIME_LIMIT, r"[Rr]eason[:=] *DeadlineExceeded", "Reason:   DeadlineExceeded"),
    _stop(Cause.TIME_LIMIT, r"Job was active longer than specified deadline",
          "Warning  Job was active longer than specified deadline"),
    _exit(rf"^Exited with exit code {_STATUS}\.$", "Exited with exit code 3."),  # LSF
    _stop(Cause.PREEMPTED, rf"CANCELLED AT {_AT} DUE TO (?:PREEMPTION|JOB REQUEUE)", f"{_SLURM} DUE TO PREEMPTION ***"),
    _stop(Cause.CANCELLED, rf"JOB \S+ ON \S+ CANCELLED AT {_AT}(?: DUE to SIGNAL \w+)? \*", f"{_SLURM} ***"),
    _stop(Cause.CANCELLED, r"srun: (?:sending Ctrl-C to|interrupt \(one more)", "srun: sending Ctrl-C to StepId=61.0",
          hint=Hint.INTERRUPTED),
    _stop_or_clean_up(rf"STEP \S+ ON \S+ CANCELLED AT {_AT}(?: DUE to SIGNAL \w+)? \*", f"{_STEP} ***"),
    _stop_or_clean_up(r"^Terminated$", "Terminated", is_any_programs=True),
    _stop_or_clean_up(r"srun: (?:Job step aborted|Terminating (?:StepId|job step))", "srun: Job step aborted: Wait"),
    Sign(Meaning.STOP_OR_CLEAN_UP, rf"STEPD TERMINATED ON {_NODE} AT",
         "error: *** STEP 61.0 STEPD TERMINATED ON n2 AT 09:40",
         Cause.NODE_FAILURE),
    _stop(Cause.NODE_FAILURE, rf"Task launch for \S+ failed on node {_NODE}",
          "Task launch for 61.0 failed on node n2: x"),
    _failed(r"pyxis: container start failed", "slurmstepd: error: pyxis: container start failed with error code: 1"),
    _stop(Cause.PREEMPTED, r"^ *Reason: +Evicted", "Reason:   Evicted"),
    _failed(rf"CANCELLED AT {_AT} DUE TO TASK FAILURE", f"{_STEP} DUE TO TASK FAILURE ***"),
    Sign(Meaning.OUT_OF_MEMORY, r"Detected \d+ oom.kill event", "slurmstepd: error: Detected 1 oom_kill event in 61.0"),
    Sign(Meaning.OUT_OF_MEMORY, r"exceeded (?:virtual )?memory (?:limit|allocation)",
         "Step 61.0 exceeded virtual memory limit (9 > 8)"),
    Sign(Meaning.OUT_OF_MEMORY, r"State: OUT_OF_MEMORY", "State: OUT_OF_MEMORY (exit code 0)"),
    Sign(Meaning.OUT_OF_MEMORY, r"TERM_MEMLIMIT: job killed", "TERM_MEMLIMIT: job killed after reaching its limit."),
    Sign(Meaning.OUT_OF_MEMORY, r"ut of memory: Kill(?:ed)? process", "Out of memory: Killed process 71 (python)"),
    Sign(Meaning.OUT_OF_MEMORY, r"Reason: +OOMKilled", "      Reason:       OOMKilled"),
    Sign(Meaning.OUT_OF_MEMORY, rf"{_TASKS}: Out Of Memory", "srun: error: n1: task 1: Out Of Memory"),
    Sign(Meaning.TOLD_TO_END, rf"srun: error: \S+: {_TASKS}: (?:Terminated|Interrupt|Hangup)",
         "srun: error: n1: task 1: Terminated"),
    _exit(rf"srun: error: (?:(?P<node>[\w.-]+)|\S+): {_TASKS}: "
          rf"(?:Exited with exit code {_STATUS}|(?P<signal>(?!Terminated|Interrupt|Hangup)[A-Z][\w ]*\w))",
          "srun: error: n1: task 1: Segmentation fault (core dumped)"),
    _exit(r"line \d+: +\d+ (?P<signal>Killed|Segmentation fault|Aborted|Bus error|Illegal instruction)",
          "job.sh: line 7:  4711 Killed    python train.py", is_any_programs=True),
    _exit(r"^(?P<signal>Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception)"
          r" +\(core dumped\)",
          "Segmentation fault (core dumped)", is_any_programs=True),
    _exit(r"^(?=(?P<signal>Killed))Killed$", "Killed", is_any_programs=True),
]

_TORCHRUN = [
    Sign(Meaning.START, r"Setting OMP_NUM_THREADS environment variable", "Setting OMP_NUM_THREADS environment variable",
         has_agent=True),
    _size(rf"Using nproc_per_node={_SIZE}\.", "Using nproc_per_node=4.", has_agent=True),
    _size(rf"global_world_sizes=\[{_SIZE}", "  global_world_sizes=[4, 4]", has_agent=True),
    _stop(Cause.CANCELLED, r"Received (?:1|Signals\.SIGHUP) death signal", "Received 1 death signal",
          hint=Hint.HUNG_UP),
    _stop(Cause.CANCELLED, r"closing signal SIGHUP", "Sending process 71 closing signal SIGHUP", hint=Hint.HUNG_UP),
    _stop(Cause.CANCELLED, r"Process \d+ got signal: 1\b", "SignalException: Process 70 got signal: 1",
          hint=Hint.HUNG_UP),
    _stop(Cause.CANCELLED, r"Received (?:2|Signals\.SIGINT) death signal", "Received 2 death signal",
          hint=Hint.INTERRUPTED),
    _stop(Cause.CANCELLED, r"closing signal SIGINT", "Sending process 71 closing signal SIGINT", hint=Hint.INTERRUPTED),
    _stop(Cause.CANCELLED, r"Process \d+ got signal: 2\b", "SignalException: Process 70 got signal: 2",
          hint=Hint.INTERRUPTED),
    _stop_or_clean_up(r"Received (?:3|15|Signals\.SIG(?:TERM|QUIT)) death signal", "Received 15 death signal"),
    _stop_or_clean_up(r"Process \d+ got signal: (?:3|15)\b", "SignalException: Process 70 got signal: 15"),
    Sign(Meaning.TOLD_TO_END, rf"Sending process {_PID} closing signal", "Sending process 71 closing signal SIGTERM",
         has_agent=True),
    _exit(rf"failed \(exitcode: {_STATUS}\) local_rank: {_LOCAL_RANK} \(pid: {_PID}\)",
          "failed (exitcode: -11) local_rank: 1 (pid: 71) of binary: python", has_agent=True),
    _worker(rf"^ *host      : {_NODE}$", "  host      : n1"),
    _worker(rf"rank +: {_RANK} \(local_rank: {_LOCAL_RANK}\)", _TABLE_ROW.rstrip(), continues=True),
    _exit(rf"^ *exitcode +: {_STATUS} \(pid: {_PID}\)", f"{_TABLE_ROW}  exitcode  : -9 (pid: 71)", continues=True,
          has_agent=True),
    _worker(r"^ *traceback :$", f"{_TABLE_ROW}  traceback :", continues=True, has_traceback=True),
    _failed(r"ChildFailedError\b", "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"),
    _failed(r"CalledProcessError: Command", "subprocess.CalledProcessError: Command 'python' returned 1",
            frame=r"(?:accelerate/commands|distributed)/launch\.py"),
    _failed(r"CalledProcessError: Command .{0,200}?(?:torchrun|torch\.distributed|deepspeed|accelerate|mpirun)",
            "subprocess.CalledProcessError: Command '['torchrun', 'train.py']' returned non-zero exit status 1."),
    _exit(r"CalledProcessError: Command .* died with <Signals\.(?P<signal>SIG\w+)",
          "subprocess.CalledProcessError: Command 'python' died with <Signals.SIGKILL: 9>.",
          frame=r"(?:accelerate/commands|distributed)/launch\.py"),
]

_OTHER_LAUNCHERS = [
    # DeepSpeed. The command in its report is that of the last worker, whichever failed.
    Sign(Meaning.START, r"\[runner\.py:\d+:main\] cmd = ", "[runner.py:605:main] cmd = python", has_agent=True),
    _size(rf"dist_world_size={_SIZE}", "[launch.py:164:main] dist_world_size=4", has_agent=True),
    _worker(rf"process {_PID} spawned with command", "process 71 spawned with command: ['python']", has_agent=True),
    _worker(rf"Killing subprocess {_PID}", "Killing subprocess 71", has_agent=True),
    _exit(rf"\] exits with return code = {_STATUS}", "['python'] exits with return code = -9", has_agent=True),
    Sign(Meaning.SUCCESS, rf"Process {_PID} exits successfully", "Process 71 exits successfully."),
    _stop(Cause.CANCELLED, r"Main process received SIGINT", "Main process received SIGINT, exiting",
          hint=Hint.INTERRUPTED),
    _stop_or_clean_up(r"Main process received SIGTERM", "Main process received SIGTERM, exiting"),
    _failed(r"^pdsh@\S+ \S+ ssh exited with exit code [1-9]", "pdsh@n1: n2: ssh exited with exit code 1"),
    # torch.multiprocessing.spawn
    _exit(rf"-- Process {_LOCAL_RANK} terminated with the following error:",
          "-- Process 1 terminated with the following error:", has_agent=True, has_traceback=True),
    _exit(rf"process {_LOCAL_RANK} terminated with (?:signal (?P<signal>SIG\w+)|exit code {_STATUS})",
          "ProcessExitedException: process 1 terminated with signal SIGSEGV", has_agent=True),
    Sign(Meaning.TOLD_TO_END, rf"Terminating process {_PID} via signal", "Terminating process 71 via signal SIGTERM"),
    # Lightning and Hydra
    _size(rf"GLOBAL_RANK: \d+, MEMBER: \d+/{_SIZE}", "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/4"),
    Sign(Meaning.JOINED, rf"registered\. Starting with {_SIZE} processes", "registered. Starting with 4 processes"),
    _exit(rf"\[rank: {_RANK}\] Child process with PID {_PID} terminated with code {_STATUS}",
          "[rank: 1] Child process with PID 71 terminated with code -9. Forcefully terminating", has_agent=True),
    _failed(r"Error executing job with overrides:", "Error executing job with overrides: []"),
    _failed(r"environment variable HYDRA_FULL_ERROR=1", "Set the environment variable HYDRA_FULL_ERROR=1 for more."),
    _failed(r"─ Traceback \(most recent call last\) ─", "╭─── Traceback (most recent call last) ───╮",
            is_any_programs=True),  # From rich.
    Sign(Meaning.FINISHED, r"[Tt]raining finished\b", "Training finished."),
    Sign(Meaning.FINISHED, r"[Tt]raining completed?\b", "Training completed."),
    Sign(Meaning.FINISHED, r"[Ff]inished training\W*$", "Finished training"),
    Sign(Meaning.FINISHED, r"Final validation metrics", "Final validation metrics: {}"),  # verl
    Sign(Meaning.FINISHED, r"`Trainer\.fit` stopped: ", "`Trainer.fit` stopped: `max_epochs=1` reached."),
    # Open MPI. Version 5 breaks the line before the signal.
    _exit(rf"process rank {_RANK} with PID \d+ on node {_NODE} exited on signal (?P<signal>\d{{1,2}})",
          "mpirun noticed that process rank 1 with PID 0 on node n1 exited on signal 9 (Killed)."),
    _worker(rf"process rank {_RANK} with PID \d+ on node {_NODE} exited on$",
            "prterun noticed that process rank 1 with PID 71 on node n1 exited on"),
    _exit(r"^signal (?P<signal>\d{1,2}) \([A-Z][\w ]+\)\.$",
          "prterun noticed that process rank 1 with PID 71 on node n1 exited on\nsignal 11 (Segmentation fault).",
          continues=True),
    _worker(rf"^ *Process name: \[\S+,{_RANK}\]", "  Process name: [[31686,1],1]"),
    _exit(rf"^ +Exit code: +{_STATUS}$", "  Process name: [[31686,1],1]\n  Exit code:    3", continues=True),
    _exit(rf"MPI_ABORT was invoked on rank {_RANK} in communicator", "MPI_ABORT was invoked on rank 1 in communicator"),
    _exit(rf"has exited due to process rank {_RANK} with PID", "mpirun has exited due to process rank 1 with PID 0 on"),
    _failed(r"terminated normally, but \d+ process", "Primary job  terminated normally, but 1 process returned"),
    _stop(Cause.NODE_FAILURE, rf"Remote daemon: \S+ on node {_NODE}", "  Remote daemon: [prte@0,1] on node n2"),
    # MPICH, whose exit code may be a signal's number, and Cray's PALS
    _exit(rf"application called MPI_Abort\(.*\) - process {_RANK}", "application called MPI_Abort(c, 1) - process 1"),
    _failed(r"BAD TERMINATION OF ONE OF YOUR", "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES"),
    _failed(r"^= +EXIT CODE: [1-9]", "=   EXIT CODE: 9"),
    _worker(rf"^= +(?:PID {_PID}|RANK {_RANK} PID \d+) RUNNING AT {_NODE}", "=   PID 71 RUNNING AT n1"),
    _exit(r"WITH THE EXIT STRING: .* \(signal (?P<signal>\d{1,2})\)",
          "=   PID 71 RUNNING AT n1\nYOUR APPLICATION TERMINATED WITH THE EXIT STRING: Killed (signal 9)",
          continues=True),
    _exit(r"^= +KILLED BY SIGNAL: (?P<signal>\d{1,2})", "=   RANK 1 PID 71 RUNNING AT n1\n=   KILLED BY SIGNAL: 11",
          continues=True),
    _exit(rf"^{_NODE}: rank {_RANK} exited with code {_STATUS}$", "n1: rank 1 exited with code 1"),
    _exit(rf"^{_NODE}: rank {_RANK} died from signal (?!15)(?P<signal>\d{{1,2}})", "n1: rank 1 died from signal 11"),
    # Ray
    Sign(Meaning.JOINED, r"Started a local Ray instance", "Started a local Ray instance.", has_agent=True),
    Sign(Meaning.JOINED, r"Connected to Ray cluster", "Connected to Ray cluster.", has_agent=True),
    _stop(Cause.PREEMPTED, r"node was preempted", "The actor is dead because the actor's node was preempted."),
    _stop(Cause.PREEMPTED, r"\bPreemptionError\b", "PreemptionError: the workers' node is being drained"),
    _stop(Cause.NODE_FAILURE, r"\bNodeDiedError\b", "NodeDiedError: Task failed because its node died"),
    _stop(Cause.NODE_FAILURE, r"'s node was terminated unexpectedly",
          "the actor's node was terminated unexpectedly: health check failed"),
    Sign(Meaning.OUT_OF_MEMORY, r"killed due to (?:the node running low on memory|memory pressure)",
         "1 worker(s) were killed due to the node running low on memory."),
    _stop(Cause.NODE_FAILURE, rf"(?:node name: {_NODE} )?has been marked dead because the detector",
          "The node with node name: n2 has been marked dead because the detector has missed too many heartbeats"),
    _stop_or_clean_up(r"\*\*\* SIGTERM received at time=", "*** SIGTERM received at time=17", is_drivers=True),
    _exit(r"\*\*\* (?P<signal>SIG(?:SEGV|BUS|ABRT|ILL|FPE)) received at time=", "*** SIGSEGV received at time=17"),
    _exit(rf"^\[Rank {_RANK}[\d,]* Error Snippet\]:", "[Rank 1 Error Snippet]:", has_traceback=True),
    _failed(r"Training failed due to worker errors", "WorkerGroupError: Training failed due to worker errors:"),
    _died(r"A worker died or was killed while", "A worker died or was killed while executing a task"),
    _died(r"died unexpectedly (?:before finishing|while executing) this task",
          "ActorDiedError: The actor died unexpectedly before finishing this task."),
    _died(r"\bLocalRayletDiedError\b", "LocalRayletDiedError: The task's local raylet died."),
    # vLLM and SGLang
    _died(r"Rank \d+ scheduler is dead", "Rank 1 scheduler is dead. Please check if there are relevant logs."),
    _died(r"Worker proc \S+ died unexpectedly", "Worker proc VllmWorker-1 died unexpectedly, shutting down executor."),
    _died(r"Engine core proc \S+ died unexpectedly", "Engine core proc EngineCore_DP0 died unexpectedly"),
]

# What a process says when it goes on all the same.
_HARMLESS = [
    _harmless(r"--- Logging error ---", "--- Logging error ---"),
    _harmless(r"Exception ignored (?:in|while|on)", "Exception ignored in: <function Loader.__del__ at 0x7f>"),
    _harmless(r"Error in atexit\._run_exitfuncs", "Error in atexit._run_exitfuncs:"),
    _harmless(r"DataLoader worker \(pid \d+\) is killed by signal: (?:Killed|Terminated|Aborted)",
              "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", frame=_TEARING_DOWN),
    _harmless(r"Exception in ASGI application", "ERROR:    Exception in ASGI application"),
    _harmless(r"Exception in thread .*_pin_memory_loop", "Exception in thread Thread-2 (_pin_memory_loop):"),
    _harmless(r"Device or resource busy: '\S*\.nfs", "OSError: [Errno 16] Device or resource busy: '.nfs01'",
              exception="OSError"),
    _harmless(r"pip's dependency resolver does not", "ERROR: pip's dependency resolver does not know all packages"),
    _harmless(r"Error waiting on exit barrier", "ERROR: Error waiting on exit barrier. Elapsed: 300 seconds"),
    _harmless(r"Unable to register cu\w+ factory", "E0105 09:30:00.0 1 dnn.cc:1] Unable to register cuDNN factory"),
    _harmless(r"error: couldn't chdir to", "slurmstepd: error: couldn't chdir to `/a': going to /tmp instead"),
]

_SIGNALS_IN_A_RANK = [
    _stop(Cause.CANCELLED, r"^KeyboardInterrupt\b", "KeyboardInterrupt", hint=Hint.INTERRUPTED, is_any_programs=True),
    _stop(Cause.CANCELLED, r"Detected KeyboardInterrupt, attempting", "Detected KeyboardInterrupt, attempting graceful",
          hint=Hint.INTERRUPTED),
    _stop(Cause.CANCELLED, r"is killed by signal: Hangup", "DataLoader worker (pid 7) is killed by signal: Hangup.",
          hint=Hint.HUNG_UP),
    _signalled(r"is killed by signal: (?:Terminated|Interrupt)",
               "RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated."),
    Sign(Meaning.ABSENT, rf"^PrimaryFailed: the primary, rank {_RANK}, died or exited",
         "PrimaryFailed: the primary, rank 1, died or exited before it gave a result"),
    _lost_peer(r"^PrimaryFailed: ", "PrimaryFailed: the primary, rank 0, raised:"),
    _lost_peer(r"^Store(?:Lost|Frozen): run_once", "StoreLost: run_once lost the group's Store"),
    _timed_out(r"^TimedOut: run_once", "TimedOut: run_once timed out after 5 s"),
]

_CAUSES = [
    _cause(Cause.GPU_MEMORY, r"(?:CUDA|HIP|XPU|NPU|MPS backend|CUDA [Ee]rror:|HIP error:) out of memory",
           "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
    _cause(Cause.GPU_MEMORY, r"Cuda failure (?:\d+ )?'out of memory'", "NCCL WARN Cuda failure 2 'out of memory'"),
    _cause(Cause.GPU_MEMORY, r"Failed to CUDA calloc", "NCCL WARN Failed to CUDA calloc 1024 bytes"),
    _cause(Cause.GPU_MEMORY, r"No available memory for the cache blocks", "No available memory for the cache blocks."),
    _cause(Cause.GPU_MEMORY, r"is less than desired GPU memory utilization",
           "Free memory on device (2/80 GiB) on startup is less than desired GPU memory utilization"),
    _cause(Cause.GPU_MEMORY, r"_STATUS_ALLOC_FAILED", "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
    _cause(Cause.GPU_MEMORY, r"Ran out of memory in memory space hbm", "Ran out of memory in memory space hbm."),
    _cause(Cause.GPU_MEMORY, r"RESOURCE_EXHAUSTED: Out of memory", "RESOURCE_EXHAUSTED: Out of memory while trying"),
    _cause(Cause.HOST_MEMORY, r"^(?:_Array)?MemoryError\b", "MemoryError: Unable to allocate"),
    _cause(Cause.HOST_MEMORY, r"[Cc]an(?:no|')t allocate memory", "OSError: [Errno 12] Cannot allocate memory"),
    _cause(Cause.HOST_MEMORY, r"std::bad_alloc", "  what():  std::bad_alloc"),
    _cause(Cause.GPU_FAULT, r"uncorrectable (?:ECC|NVLink) error", "CUDA error: uncorrectable ECC error encountered"),
    _cause(Cause.GPU_FAULT, r"Failed to bind NVLink SHARP", "NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast"),
    _cause(Cause.GPU_FAULT, r"peer GPU memory over nvlink", "CUDA error: Invalid access of peer GPU memory over nvlink",
           hint=Hint.GPU_MAY_RECOVER),
    _cause(Cause.GPU_FAULT, r"NVRM: Xid \(\S+\): (?:48|64|74|79)\b", "NVRM: Xid (PCI:0000:3b:00): 79, pid=71"),
    _cause(Cause.GPU_FAULT, r"HW Exception by GPU node", "HW Exception by GPU node-9 reason :GPU Hang", is_fatal=True,
           hint=Hint.GPU_MAY_RECOVER),
    _cause(Cause.PROGRAM, r"Memory access fault by GPU node", "Memory access fault by GPU node-2 on address 0x7f",
           is_fatal=True, hint=Hint.KERNEL),
    _cause(Cause.GPU_FAULT, r"unspecified launch failure", "CUDA error: unspecified launch failure",
           hint=Hint.GPU_MAY_RECOVER),
    _cause(Cause.GPU_FAULT, r"launch timed out and was terminated", "the launch timed out and was terminated",
           hint=Hint.GPU_MAY_RECOVER),
    _cause(Cause.GPU_FAULT, r"busy or unavailable", "CUDA-capable device(s) is/are busy or unavailable",
           hint=Hint.GPU_MAY_RECOVER),
    _cause(Cause.GPU_FAULT, r"system not yet initialized", "Error 802: system not yet initialized",
           hint=Hint.GPU_MAY_RECOVER),
    _cause(Cause.PROGRAM, r"device-side assert triggered", "CUDA error: device-side assert triggered",
           hint=Hint.KERNEL),
    _cause(Cause.PROGRAM, r"an illegal (?:memory access|instruction) was encountered",
           "CUDA error: an illegal memory access was encountered", hint=Hint.KERNEL),
    _cause(Cause.PROGRAM, r"error: misaligned address", "CUDA error: misaligned address", hint=Hint.KERNEL),
    _cause(Cause.PROGRAM, r"invalid device ordinal", "CUDA error: invalid device ordinal", hint=Hint.GPU_CHOICE),
    _cause(Cause.PROGRAM, r"Duplicate GPU detected", "Duplicate GPU detected : rank 0 and rank 1",
           hint=Hint.GPU_CHOICE),
    _cause(Cause.PROGRAM, r"Ranks are using the same GPU", "Multiple Ranks are using the same GPU",
           hint=Hint.GPU_CHOICE),
    _cause(Cause.DATA_LOADER, r"is killed by signal: Bus error",
           "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", hint=Hint.SHARED_MEMORY),
    _cause(Cause.DATA_LOADER, r"Unexpected bus error encountered in worker",
           "ERROR: Unexpected bus error encountered in worker.", hint=Hint.SHARED_MEMORY),
    _cause(Cause.DATA_LOADER, r"unable to (?:write to file|allocate shared memory\S* for file) </torch_",
           "RuntimeError: unable to write to file </torch_7_1>: No space left on device", hint=Hint.SHARED_MEMORY),
    _cause(Cause.HOST_MEMORY, r"Error while (?:creating|attaching to) shared memory segment",
           "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a", hint=Hint.SHARED_MEMORY),
    _cause(Cause.DISK, r"No space left on device", "OSError: [Errno 28] No space left on device"),
    _cause(Cause.DISK, r"Disk quota exceeded", "OSError: [Errno 122] Disk quota exceeded"),
    _cause(Cause.DISK, r"PytorchStreamWriter failed writing file", "PytorchStreamWriter failed writing file data/1"),
    _cause(Cause.DISK, r"inline_container\.cc:\d+\] \. unexpected pos", "inline_container.cc:603] . unexpected pos 64"),
    _cause(Cause.DISK, r"\[Errno (?:5|30|116)\] ", "OSError: [Errno 116] Stale file handle", hint=Hint.FILE_SYSTEM),
    _cause(Cause.DATA_LOADER, r"is killed by signal: Killed",
           "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", hint=Hint.WORKER_KILLED),
    _cause(Cause.DATA_LOADER, r"DataLoader worker \(pid \d+\) (?:is killed by signal|exited unexpectedly)",
           "RuntimeError: DataLoader worker (pid 7) is killed by signal: Segmentation fault."),
    _cause(Cause.DATA_LOADER, r"Unexpected segmentation fault encountered in worker",
           "ERROR: Unexpected segmentation fault encountered in worker."),
    _cause(Cause.DATA_LOADER, r"Caught \w+ in DataLoader worker process",
           "Caught KeyError in DataLoader worker process"),
    _cause(Cause.DATA_LOADER, r"DataLoader worker \(pid\(s\) ", "DataLoader worker (pid(s) 7) exited unexpectedly",
           hint=Hint.WORKER_KILLED),
    _cause(Cause.DATA_LOADER, r"DataLoader timed out after", "RuntimeError: DataLoader timed out after 5 seconds"),
    _cause(Cause.DATA_LOADER, r"Pin memory thread exited unexpectedly", "Pin memory thread exited unexpectedly"),
    _cause(Cause.CRASH, r"has abruptly died during map", "One of the subprocesses has abruptly died during map",
           hint=Hint.WORKER_KILLED),
    _cause(Cause.NUMERICS, r"loss scale already at minimum", "Exception: Current loss scale already at minimum"),
    _cause(Cause.NUMERICS, r"^FloatingPointError\b", "FloatingPointError: the loss exploded"),
    _cause(Cause.NUMERICS, r"returned nan values in its", "Function 'LogBackward0' returned nan values in its 0th"),
    _cause(Cause.NUMERICS, r"for gradients from `parameters` is non-finite",
           "for gradients from `parameters` is non-finite"),
    _cause(Cause.NUMERICS, r"[Ll]oss is (?:[Nn]a[Nn]|[Ii]nf)\b", "ValueError: loss is nan",
           exception=r"\w+"),
    _cause(Cause.NUMERICS, r"found NaN in local", "AssertionError: Rank 1: found NaN in local forward loss"),
    _cause(Cause.MISMATCH, r"DDP expects same model across all ranks", "DDP expects same model across all ranks"),
    _cause(Cause.MISMATCH, r"appears not to match \w+ of the same param",
           "appears not to match sizes of the same param"),
    _cause(Cause.MISMATCH, r"Detected mismatch between collectives", "Detected mismatch between collectives on ranks."),
    _cause(Cause.MISMATCH, r"Received data size doesn't match", "Received data size doesn't match expected size."),
    _cause(Cause.MISMATCH, r"op\.preamble\.length <= op\.nbytes", "  what():  op.preamble.length <= op.nbytes. 8 vs 4"),
    _cause(Cause.RENDEZVOUS, r"server socket has failed to listen", "The server socket has failed to listen on any",
           hint=Hint.PORT_IN_USE),
    _cause(Cause.RENDEZVOUS, r"[Aa]ddress already in use", "RuntimeError: Address already in use",
           exception=_LIBRARY_ERRORS, hint=Hint.PORT_IN_USE),
    _cause(Cause.RENDEZVOUS, r"port number of the rendezvous endpoint", "The port number of the rendezvous endpoint"),
    _cause(Cause.RENDEZVOUS, r"Error initializing torch\.distributed using",
           "Error initializing torch.distributed using"),
    _cause(Cause.NETWORK, r"Bootstrap : no socket interface found", "NCCL WARN Bootstrap : no socket interface found",
           hint=Hint.INTERFACE),
    _cause(Cause.NETWORK, r"NET/IB : .* async fatal event", "NCCL WARN NET/IB : mlx5_0:1 async fatal event",
           hint=Hint.ADAPTER),
    _cause(Cause.NETWORK, r"NET/IB : .*[Gg]ot async (?:error )?event ?: port error",
           "NCCL WARN NET/IB : mlx5_0:1 Got async error event: port error"),
    _cause(Cause.NETWORK, r"Failed to initialize any NET plugin", "NCCL WARN Failed to initialize any NET plugin"),
    _cause(Cause.NETWORK, r"UCX  ERROR", "[n1:71:0] ib_mlx5_log.c:1 UCX  ERROR Transport retry count exceeded"),
    _cause(Cause.NETWORK, r"ucx send failed", "[n1:71] pml_ucx.c:775  Error: ucx send failed: Input/output error"),
]

_SECONDARY_ERRORS = [
    _timed_out(r"(?:\[Rank (?P<group_rank>\d{1,7})\] )?Watchdog caught collective operation timeout"
               r"(?:: WorkNCCL\((?:SeqNum=(?P<call>\d{1,18}), )?OpType=(?P<op>\w+)"
               r"(?:, NumelIn=(?P<elements>\d{1,18}))?)?",
               "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=4"),
    Sign(Meaning.ENQUEUED, rf"{_GROUP}.* (?:sequence id|NCCL work): (?P<call>\d{{1,18}})\b.* last enqueued "
         r"(?:NCCL )?work: (?P<enqueued>-?\d{1,18})",
         "[PG ID 0 PG GUID 0(default_pg) Rank 1]  failure detected by watchdog at work sequence id: 9 PG status: "
         "last enqueued work: 9, last completed work: 8"),
    Sign(Meaning.ENQUEUED, rf"{_GROUP}.* Last enqueued NCCL work: (?P<enqueued>-?\d{{1,18}})",
         "[PG ID 0 PG GUID 0(default_pg) Rank 1] Received a dump signal due to a collective timeout from rank 2. "
         "Last enqueued NCCL work: 8, last completed NCCL work: 8."),
    Sign(Meaning.ABSENT, r"Ranks? (?P<ranks>\d{1,7}(?:, \d{1,7})*) failed to pass monitoredBarrier",
         "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms"),
    _timed_out(r" monitoredBarrier", "RuntimeError: Rank 1 successfully reached monitoredBarrier, but received errors",
               exception=_LIBRARY_ERRORS),
    _timed_out(r"Timed out waiting \d+ms for (?:recv|send) operation", "Timed out waiting 3000ms for recv operation"),
    _timed_out(r"DeepEP (?:error: .*timeout|timeout check failed)", "RuntimeError: DeepEP error: CPU recv timeout"),
    _timed_out(r"Application timeout caused pair closure", "RuntimeError: Application timeout caused pair closure"),
    _cause(Cause.TIMEOUT, r"watchdog got stuck for", "ProcessGroupNCCL's watchdog got stuck for 480 seconds",
           is_fatal=True, hint=Hint.STUCK_IN_CUDA),
    _cause(Cause.TIMEOUT, r"due to ProcessGroupNCCL watchdog hang", "due to ProcessGroupNCCL watchdog hang.",
           is_fatal=True, hint=Hint.STUCK_IN_CUDA),
    _lost_peer(r"Got completion (?:from peer|with error)", "NCCL WARN NET/IB: Got completion from peer 10.0.0.2",
               cause=Cause.NETWORK),
    _lost_peer(r"ncclRemoteError", "ncclRemoteError: A call failed possibly due to a network error",
               cause=Cause.NETWORK),
    _lost_peer(r"remote process exited or there was a network error",
               "NCCL error: remote process exited or there was a network error", cause=Cause.NETWORK),
    _lost_peer(r"Connection closed by remote peer", "NCCL WARN socketProgress: Connection closed by remote peer n2"),
    _lost_peer(r"Connection closed by peer", "RuntimeError: Connection closed by peer", exception=_LIBRARY_ERRORS),
    _lost_peer(r"socket\w+: Connect to \S+ failed", "socketStartConnect: Connect to 10.0.0.2<42> failed : refused",
               cause=Cause.NETWORK),
    _lost_peer(r"socket\w+: connect (?:to \S+ )?(?:failed|returned)",
               "socketStartConnect: connect to 10.0.0.2<42> failed : refused", cause=Cause.NETWORK),
    _lost_peer(r"exceeded error retry count", "socketPollConnect: No route to host, exceeded error retry count (35)",
               cause=Cause.NETWORK),
    _lost_peer(r"NCCL communicator was aborted", "NCCL communicator was aborted on rank 1."),
    _lost_peer(r"gloo/transport/\S+\] (?:Read error|writev|Socket (?:unexpectedly )?closed|Connection|no error)",
               "RuntimeError: [gloo/transport/tcp/pair.cc:525] Read error [10.0.0.2]:4242: Connection reset by peer"),
    _lost_peer(r"[Ff]ailed to recv, got 0 bytes", "DistNetworkError: Failed to recv, got 0 bytes."),
    _lost_peer(r"Failed to check the \"should dump\" flag", 'Failed to check the "should dump" flag on TCPStore'),
    _lost_peer(r"(?:^\w+|got error): (?:\[.*\] )?Connection reset by peer", "RuntimeError: Connection reset by peer",
               exception=_LIBRARY_ERRORS),
    _lost_peer(r"(?:^\w+|got error): (?:\[.*\] )?Broken pipe", "RuntimeError: Broken pipe", exception=_LIBRARY_ERRORS),
    _lost_peer(r"^UnpicklingError: pickle data was truncated", "UnpicklingError: pickle data was truncated",
               frame=r"multiprocessing/spawn\.py"),
    _lost_peer(r"^RendezvousClosedError", "RendezvousClosedError"),
    # A client of an engine or of an actor only passes on that the other has gone.
    _lost_peer(r"^(?:Async|MQ)?EngineDeadError\b", "EngineDeadError: EngineCore encountered an issue."),
    _lost_peer(r"^EngineGenerateError\b", "EngineGenerateError"),
    _lost_peer(r"Engine (?:core initialization failed|process failed to start)\. See ",
               "RuntimeError: Engine core initialization failed. See root cause above."),
    _lost_peer(r"WorkerProc initialization failed due to", "Exception: WorkerProc initialization failed due to it"),
    _lost_peer(r"Worker failed with error '", "RuntimeError: Worker failed with error 'x', see above"),
    _lost_peer(r"Initialization failed\. Please see the error messages above",
               "RuntimeError: Initialization failed. Please see the error messages above."),
    _lost_peer(r"Received sigquit from a child process", "Received sigquit from a child process."),
    _lost_peer(r"\bActorUnavailableError\b", "ActorUnavailableError: The actor a1 is unavailable"),
    _never_met(r"Timed out after \d+ seconds waiting for clients", "Timed out after 601 seconds waiting for clients."),
    _never_met(r"client socket has (?:timed out|failed to connect to any)", "The client socket has timed out after 9s"),
    _never_met(r"^Rendezvous(?:Timeout|Connection)Error", "RendezvousTimeoutError"),
    _never_met(r"Timed out initializing process group", "RuntimeError: Timed out initializing process group in store"),
    _never_met(r"connectFullMesh failed", "RuntimeError: Gloo connectFullMesh failed with timed out connecting"),
    _never_met(r"connect\(\) timed out", "RuntimeError: connect() timed out.", exception=_LIBRARY_ERRORS),
    _timed_out(r"wait timeout after \d+ms, keys", "DistStoreError: wait timeout after 600000ms, keys: /0"),
    _timed_out(r"(?:[Bb]arrier|[Ww]ait) timeout\b", "DistStoreError: barrier timeout after 300s",
               exception=_LIBRARY_ERRORS),
    _timed_out(r"^DistStoreError: .*(?i:timed out|timeout)", "DistStoreError: Socket operation timed out"),
    _timed_out(r"(?:^\w+|got error): Socket Timeout", "RuntimeError: Socket Timeout", exception=_LIBRARY_ERRORS),
    _lost_peer(r"^DistNetworkError\b", "DistNetworkError: Unknown error"),
]

# These say less than any row above.
_BROAD_CAUSES = [
    _cause(Cause.NETWORK, r"ncclSystemError", "ncclSystemError: System call (e.g. socket, malloc) failed."),
    _cause(Cause.NETWORK, r"NCCL error.* unhandled system error", "NCCL error in: a.cpp:1, unhandled system error"),
    _cause(Cause.CRASH, r"\*\*\* An error occurred in MPI_", "*** An error occurred in MPI_Bcast", is_fatal=True),
    _cause(Cause.PROGRAM, r"\S: error: (?:unrecognized arguments|the following arguments|argument \S+: "
           r"|ambiguous option|one of the arguments)",
           "A training script: error: unrecognized arguments: --local-rank=1", is_fatal=True, hint=Hint.ARGUMENTS),
    _cause(Cause.PROGRAM, r"^Error: (?:No such option|Missing (?:option|argument) '|Invalid value for ')",
           "Error: No such option: --lr", is_fatal=True, hint=Hint.ARGUMENTS),  # click
    _cause(Cause.PROGRAM, r"Flags parsing error: ", "Flags parsing error: Unknown command line flag 'lr'",
           is_fatal=True, hint=Hint.ARGUMENTS),  # absl
    _cause(Cause.PROGRAM, r"^Cannot find primary config '", "Cannot find primary config 'a'.", is_fatal=True,
           hint=Hint.ARGUMENTS),  # These three are Hydra's.
    _cause(Cause.PROGRAM, r"^Could not (?:override|append to config)\b", "Could not override 'lr'.", is_fatal=True,
           hint=Hint.ARGUMENTS),
    _cause(Cause.PROGRAM, r"^In '\S+': Could not find '", "In 'config': Could not find 'model/a'", is_fatal=True,
           hint=Hint.ARGUMENTS),
    _cause(Cause.PROGRAM, r"failed to import on the worker", "RuntimeError: A failed to import on the worker"),
    _cause(Cause.PROGRAM, r"^\S+: can't open file '", "python: can't open file 'train.py': [Errno 2] No such file",
           is_fatal=True),
    _cause(Cause.PROGRAM, r"python[\d.]*: No module named ", "/usr/bin/python3: No module named train", is_fatal=True),
    _cause(Cause.PROGRAM, r"error: execve\(\): ", "slurmstepd: error: execve(): torchrun: No such file", is_fatal=True),
    _cause(Cause.PROGRAM, r": error while loading shared libraries: ",
           "python: error while loading shared libraries: libpython3.so", is_fatal=True),
    _cause(Cause.PROGRAM, r": symbol lookup error: ", "python: symbol lookup error: a.so: undefined", is_fatal=True),
    _cause(Cause.PROGRAM, r"error: Unable to (?:create step|allocate resources)", "srun: error: Unable to create step",
           is_fatal=True, hint=Hint.SCHEDULER),
    _cause(Cause.PROGRAM, r"There are not enough slots available", "There are not enough slots available in the system",
           is_fatal=True, hint=Hint.SCHEDULER),
    _cause(Cause.PROGRAM, r": command not found$", "job.sh: line 7: torchrun: command not found"),
    _cause(Cause.PROGRAM, r"(?:\bsh|bash|line \d+): \S+: Permission denied$", "bash: ./train.sh: Permission denied"),
    _cause(Cause.CRASH, r"watchdog thread terminated with exception", "watchdog thread terminated with exception: ?",
           is_fatal=True),
    _cause(Cause.CRASH, r"^ *what\(\): ", "  what():  vector::_M_range_check", is_fatal=True),
    _exit(r"Fatal Python error: (?P<signal>Segmentation fault|Aborted|Bus error|Illegal instruction|Floating.point)",
          "Fatal Python error: Segmentation fault", is_any_programs=True),
]
# fmt: on

SIGNS = [
    *_SLURM_AND_OTHER_SCHEDULERS,
    *_TORCHRUN,
    *_OTHER_LAUNCHERS,
    *_HARMLESS,
    *_SIGNALS_IN_A_RANK,
    *_CAUSES,
    *_SECONDARY_ERRORS,
    *_BROAD_CAUSES,
]
_LONGEST = 20_000  # Characters at each end of a text in which signs are looked for.


def put_first(users: list[Sign]) -> None:
    """The user's own signs go before ours, and take the place of any earlier ones."""
    SIGNS[:] = [*users, *(sign for sign in SIGNS if not sign.is_users)]
    signs_with.cache_clear()


@functools.cache
def signs_with(*meanings: Meaning) -> list[Sign]:
    return [sign for sign in SIGNS if sign.meaning in meanings]


def signs_in(text: str, among: list[Sign] = SIGNS) -> Iterator[tuple[Sign, dict[str, str]]]:
    """The signs that match, in the table's order, each with the groups of its pattern that took part."""
    if len(text) > 2 * _LONGEST:
        text = f"{text[:_LONGEST]}\n{text[-_LONGEST:]}"
    text = text.replace("\xa0", " ")
    for sign in among:
        if sign.anchor in text and (match := sign.regex.search(text)):
            groups = {} if sign.is_users else match.groupdict()
            yield sign, {name: value for name, value in groups.items() if value is not None}


def has_a_users_sign(text: str) -> bool:
    return SIGNS[0].is_users and any(sign.is_users for sign, _ in signs_in(text))
