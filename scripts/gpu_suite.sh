#!/usr/bin/env bash
# Tests and times everything that needs a GPU, in under nine minutes: scripts/gpu_suite.sh [FOLDER FOR THE LOGS]
# Needs the dev and bench extras in the active Python, about 16 cores and 80 GB of GPU memory.
set -u
logs=$(realpath -m "${1:-runs/gpu_suite}")
mkdir -p "$logs"
: >"$logs/summary.txt"
cd "$(dirname "$0")/.."
export EQUIPART_KERNELS=1 PYTHONUNBUFFERED=1

# part NAME SECONDS ARGUMENTS OF PYTHON. The limits of the parts that follow each other add up to 520 seconds.
part() {
    local began=$SECONDS outcome=passed
    timeout --kill-after=2 "$2" python "${@:3}" >"$logs/$1.log" 2>&1 || outcome="FAILED with status $?"
    echo "$1: $outcome after $((SECONDS - began)) s of $2" | tee -a "$logs/summary.txt"
}

# The tests run side by side. So do the benchmarks' first runs, which fill the compilers' caches.
export OMP_NUM_THREADS=1
for folder in assign clusters data distributed launch spatial training; do
    part "test_$folder" 190 -m pytest -m gpu "tests/$folder" &
done
EQUIPART_KERNELS=0 part test_without_kernels 190 -m pytest -m gpu tests/training tests/clusters &
part compile_kmeans 190 scripts/benchmark_kmeans.py --seconds 0 --iterations 1 &
part compile_cifar 190 scripts/benchmark_training.py cifar --only graphs --steps 1 --rounds 1 &
{
    part compile_sinkhorn 50 scripts/benchmark_sinkhorn.py --seconds 0
    part compile_jpeg 140 scripts/benchmark_training.py jpeg --only compiled --steps 1 --rounds 1
} &
wait
unset OMP_NUM_THREADS

part kmeans 50 scripts/benchmark_kmeans.py --seconds 0.3 --skip fp32
part sinkhorn 25 scripts/benchmark_sinkhorn.py --seconds 0.3
part spatial 30 scripts/benchmark_spatial.py
part views 35 scripts/benchmark_views.py views decode
part cifar 55 scripts/benchmark_training.py cifar --only graphs lightly --rounds 2
part jpeg 135 scripts/benchmark_training.py jpeg --only compiled lightly --rounds 2

cat "$logs"/{kmeans,sinkhorn,spatial,views,cifar,jpeg}.log "$logs/summary.txt"
! grep -q FAILED "$logs/summary.txt"
