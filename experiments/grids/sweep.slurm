#!/usr/bin/env bash
# A sweep that survives preemption and the time limit. Submit it from the checkout:
#   sbatch experiments/grids/sweep.slurm                        one job on two nodes
#   sbatch --nodes=1 --array=0-7 experiments/grids/sweep.slurm  eight jobs, one folder
# --ntasks-per-node=8 gives each GPU a task of its own, and works as well.
#SBATCH --job-name=repcap
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# On preemption Slurm signals this shell too. It must outlive the tasks, which save their state.
trap : TERM USR1

srun repcap sweep --flagfile=experiments/grids/optimized.flags --out=runs/optimized \
  --shard="${SLURM_ARRAY_TASK_ID:-0}/${SLURM_ARRAY_TASK_COUNT:-1}"
status=$?

# 75: interrupted, with cells left to do.
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
