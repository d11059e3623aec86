#!/bin/bash
# One `train` for each task. After a preemption or the time limit, it saves and queues again.
#   sbatch --nodes=4 scripts/launch/slurm.sbatch --config=reformer.gin --output_dir=/shared/run
# With `sweep` as its first argument, it runs `ginrail sweep`, with each trial on all the nodes.
# `train` must be on the PATH, with the extras that it needs. The tasks get your environment, and so
# your tokens and keys. On GPU nodes, add such as --gpus-per-node=8: see docs/gpus.md.
# It asks for all of each node's cores and memory, where Slurm's default is one core a task. For a
# part of a node, add such as --exclusive=user --cpus-per-task=8 --mem=64G.
#SBATCH --job-name=ginrail
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --export=ALL
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120

program=train
if [[ $1 == sweep ]]; then program=ginrail; fi

# The signal is for the tasks. This shell must outlive it, to see how they end.
trap : TERM
# srun inherits --export=NONE from a job, and in some versions not --cpus-per-task.
srun --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "$program" "$@"
status=$?

# 75 is a stop after saving, and 134 and up a task that was killed or lost the others.
if ((status == 75 || status >= 134)) && ((${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:-100})); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
