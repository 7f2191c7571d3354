#!/usr/bin/env bash
# Trains under SLURM until the work is finished, across time limits, pre-emption and node failures.
#
#   sbatch launch/slurm.sh RUN --config=cifar_preact
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 launch/slurm.sh RUN \
#       --config=imagenet_resnet --config.data.dir=DIR
#
# Ask for one task for each GPU. RUN must be on a file system that every node mounts.
# A study runs as an array of independent workers, each on one GPU:
#
#   sbatch --array=0-7 launch/slurm.sh DIR study shortcuts
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail
run_directory="${1:?the first argument must be the run directory}"
shift

# One task of an array has the id of the array, with which scancel would signal every task.
job=${SLURM_JOB_ID:-}
if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi

distributed_flags=()
if [[ ${1:-} != study ]]; then
    distributed_flags=(--distributed)
    # A failed node can leave a stale lock. SLURM restarts a job only after it has ended.
    if ((${SLURM_RESTART_COUNT:-0} > 0)); then rm -f -- "$run_directory/.lock"; fi
fi

# USR1 comes before the time limit, and TERM on pre-emption or scancel. Either makes the run save.
received_signal=
trap 'received_signal=USR1; scancel --signal=TERM "$job"' USR1
trap 'received_signal=TERM; scancel --signal=TERM "$job"' TERM

# From SLURM 22.05 on, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# srun runs in the background, as bash runs no trap while it waits for a foreground command.
srun --kill-on-bad-exit=1 python -m resnets.main "${distributed_flags[@]}" --workdir="$run_directory" "$@" &
until wait $!; status=$?; ! kill -0 $! 2>/dev/null; do :; done

if ((status != 0)); then
    case $received_signal in
        USR1) scontrol requeue "$job" ;;
        TERM) sleep infinity ;; # SLURM requeues a pre-empted job only if it ends the job itself.
    esac
fi
exit "$status"
