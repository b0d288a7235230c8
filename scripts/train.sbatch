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

readonly save_seconds=120 max_requeues=100
job_id=$SLURM_JOB_ID
if [[ ${SLURM_ARRAY_TASK_ID:-} ]]; then # One task's plain id also refers to the whole array.
  job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi
is_due=
trap 'is_due=1' USR1 # SLURM sends it before the time limit.

# A step inherits the GPUs that the job asked for, but not those that came with --exclusive.
job=$(scontrol --details show job "$job_id")
gpus=$(sed -n 's/^ *JOB_GRES=//p' <<<"$job" | tr , '\n' | awk -F: '$1 == "gpu" {sum += $NF} END {print sum + 0}')
gpu_flags=()
if ((gpus)) && ! grep -qE '^ *TresPer(Job|Node)=.*gpu' <<<"$job"; then
  gpu_flags=(--gpus "$gpus")
  unset SLURM_GPUS_PER_TASK SLURM_GPUS_PER_SOCKET SLURM_TRES_PER_TASK
fi

# The first node's address, since SLURM's node names may not resolve.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
read -r address < <(sinfo --all --noheader --nodes "${nodes[0]}" --format %o)

run_node() {
  # Signals go past torchrun to the ranks: it would die of USR1, and kills them 30 s after TERM.
  trap '' USR1
  # By --node-rank, node 0 hosts the store. The c10d back end needs a node whose own name resolves to the address.
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$1" --master-port $((29500 + SLURM_JOB_ID % 3000)) --max-restarts 2 -m equipart train "${@:2}" &
  trap 'pkill -USR1 --parent $!' USR1 TERM
  while kill -0 $! 2>/dev/null; do wait $!; done # A signal ends a wait.
  wait $!
}

# In the background, because bash runs no trap while it waits for a command in the foreground.
# A cluster's default binding would put the task, and so all ranks of a node, on one CPU.
srun --ntasks "${#nodes[@]}" --ntasks-per-node 1 --whole --cpu-bind none "${gpu_flags[@]}" --wait "$save_seconds" \
  bash -c "$(declare -f run_node); run_node \"\$@\"" run_node "$address" "$@" &
status=0
[[ $is_due ]] || wait $! || status=$?
[[ $is_due ]] || exit "$status"

# A requeue kills the ranks after 30 s, so let them save first. srun passes the signal on.
kill -USR1 $! || true
timeout "$save_seconds" tail --pid $! --follow /dev/null || echo "the ranks have not stopped in $save_seconds s" >&2
if ((${SLURM_RESTART_COUNT:-0} >= max_requeues)); then # The time limit may be too short for any progress.
  echo "error: job $job_id has been requeued $max_requeues times; submit it again" >&2
  exit 1
fi
scontrol requeue "$job_id"
wait
