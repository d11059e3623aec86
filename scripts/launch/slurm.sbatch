#!/bin/bash
# One `train` for each task. After a preemption or the time limit, it saves and queues again.
#   sbatch --nodes=4 scripts/launch/slurm.sbatch --config=reformer.gin --output_dir=/shared/run
# `train` must be on the PATH. On GPU nodes, add such as --gpus-per-node=8: see docs/gpus.md.
#SBATCH --job-name=ginrail
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120

# Huge pages make a step on CPUs up to a tenth faster.
export GLIBC_TUNABLES="${GLIBC_TUNABLES-glibc.malloc.hugetlb=1}"

# The signal is for the tasks. This shell must outlive it, to see how they end.
trap : TERM
srun train "$@"
status=$?

# 75 is a stop after saving, and 134 and up a task that was killed or lost the others.
if ((status == 75 || status >= 134)) && ((${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:-100})); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
