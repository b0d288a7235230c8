#!/usr/bin/env bash
# One run on several whole nodes under torchrun, with a rank for each GPU. Submit it with the environment activated:
#
#   sbatch [flags of sbatch] scripts/train.sbatch [overrides of train.py]
#
#SBATCH --job-name=equipart
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@150
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Rendezvous at the first node's address, since SLURM's node names may not resolve.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
read -r address < <(sinfo --all --noheader --nodes "${nodes[0]}" --format %o)
port=$((29500 + SLURM_JOB_ID % 3000))

# SLURM sends USR1 before the time limit. A requeue, like a preemption, sends the ranks TERM, and they checkpoint.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

# In the background, because bash runs no trap while it waits for a command in the foreground.
srun --cpus-per-task "$SLURM_CPUS_ON_NODE" \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --max-restarts 2 \
  --rdzv-backend c10d --rdzv-endpoint "$address:$port" --rdzv-id "$SLURM_JOB_ID" \
  -m equipart train "$@" &
wait $!
