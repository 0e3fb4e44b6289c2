#!/bin/bash
# Runs a job, and after a failure does what `rankfilter why` advises: sbatch retry.sbatch python train.py
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --requeue --no-kill --open-mode=append

# All tries share one folder, so that `why` sees the earlier ones. It says when another would not help.
logs=${LOGS_OF_EARLIER_TRIES:-logs/$SLURM_JOB_ID}
mkdir -p "$logs"
touch "$logs/.began"

# The step has less time than the job, so that this script is still there to ask why it ended.
srun --time=3:55:00 --kill-on-bad-exit rankfilter run --log-dir "$logs" -- "$@" 2>&1 |
    tee "$logs/console-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.log"
[ "${PIPESTATUS[0]}" = 0 ] && exit 0

if [ -z "$(find "$logs" -name '*.jsonl' -newer "$logs/.began")" ]; then
    echo "Giving up: the program did not start."
    exit 1
fi

rankfilter why --launch last "$logs"
read -r action nodes < <(rankfilter why --action "$logs")

if [ "$action" = replace_node ] && [ -n "$nodes" ]; then
    # Slurm can't change the excluded nodes of a job that is running, so this is a new job.
    export EXCLUDED=${EXCLUDED:+$EXCLUDED,}$nodes LOGS_OF_EARLIER_TRIES=$logs
    unset SLURM_RESTART_COUNT
    sbatch --exclude="$EXCLUDED" "$0" "$@"
elif [ "$action" = retry ] || [ "$action" = replace_node ]; then
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "Giving up: another try would not help."
fi
exit 1
