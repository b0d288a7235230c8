#!/usr/bin/env bash
# Tests and times everything that needs a GPU. It downloads nothing.
#
#     scripts/gpu_suite.sh [--out FOLDER] [--rehearse] [PART...]
#
# Without a PART, all run, the most valuable first. The time limits of each line add up to under ten minutes:
#
#     check kmeans sinkhorn cifar
#     jpeg
#     tests views spatial
#
# Output is appended to FOLDER/report.txt as it appears; the default is runs/gpu_suite.
# --rehearse runs the same commands on the CPU, with small sizes and without torch.compile.
# Needs the dev and bench extras in the active Python, about 16 cores and 80 GB of GPU memory.
set -uo pipefail

all_parts=(check kmeans sinkhorn cifar jpeg tests views spatial)

part_check() {
    step "equipart check" 120 -m equipart check
}

part_kmeans() {
    for size in "${kmeans_sizes[@]}"; do
        step "k-means, $size" 80 scripts/benchmark_kmeans.py "$size" --seconds 0.3 --skip textbook
    done
}

part_sinkhorn() {
    step "Sinkhorn, loss and backward" 70 scripts/benchmark_sinkhorn.py --loss "$loss_size" --seconds 0.3
    step "Sinkhorn alone" 30 scripts/benchmark_sinkhorn.py --matrix "$matrix_size" --seconds 0.3
}

part_cifar() {
    step "SwAV on 32 pixels" 180 scripts/benchmark_training.py cifar "${small_run[@]}" --only eager lightly graphs
}

part_jpeg() {
    step "SwAV from JPEGs" 460 scripts/benchmark_training.py jpeg "${small_run[@]}" --only eager lightly compiled
    EQUIPART_KERNELS=0 step "SwAV from JPEGs, without kernels" 100 \
        scripts/benchmark_training.py jpeg "${small_run[@]}" --only eager
}

part_tests() {
    local pytest=(-m pytest -m gpu -n "$test_processes" --tb=short -p no:cacheprovider)
    OMP_NUM_THREADS=1 step "tests" 330 "${pytest[@]}" $(grep -rl --include='test_*.py' mark.gpu tests)
    OMP_NUM_THREADS=1 EQUIPART_KERNELS=0 step "tests without kernels" 120 "${pytest[@]}" tests/*/test_*_gpu.py
}

part_views() {
    step "views and decoding" 60 scripts/benchmark_views.py views decode
}

part_spatial() {
    step "spatial shards" 45 scripts/benchmark_spatial.py "${small_shape[@]}"
}

# step TITLE SECONDS ARGUMENTS OF PYTHON. At the limit it gets Ctrl-C, after which pytest still reports its failures.
step() {
    local began=$SECONDS limit=$(($2 * patience)) outcome=passed
    printf '\n## %s: python %s\n' "$1" "${*:3}" | tee -a "$report"
    timeout --signal=INT --kill-after=5 "$limit" python "${@:3}" </dev/null 2>&1 | tee -a "$report" ||
        outcome="FAILED with status $?"
    outcomes+=("$1: $outcome after $((SECONDS - began)) s of $limit")
    echo "${outcomes[-1]}" | tee -a "$report"
}

kmeans_sizes=(1281167x128x3000 1000000x768x10000)
loss_size=10x1024x256x65536
matrix_size=8192x65536
small_run=()
small_shape=()
test_processes=6
patience=1
rehearsal=false

rehearse() {
    kmeans_sizes=(2000x16x30 1000x48x100)
    loss_size=4x16x8x64
    matrix_size=32x64
    small_run=(train.batch_size=4 views.large.size=32 encoder=tiny --images 16 --steps 1 --rounds 1)
    small_shape=(--shape 2 8 8 8)
    test_processes=0
    patience=10
    rehearsal=true
    export CUDA_VISIBLE_DEVICES="" TORCHDYNAMO_DISABLE=1
}

folder=runs/gpu_suite
parts=()
while (($#)); do
    case $1 in
    --out) folder=${2:?needs a folder} && shift ;;
    --rehearse) rehearse ;;
    *)
        declare -F "part_$1" >/dev/null || { echo "error: $1 is none of the parts: ${all_parts[*]}" >&2 && exit 2; }
        parts+=("$1")
        ;;
    esac
    shift
done
((${#parts[@]})) || parts=("${all_parts[@]}")

mkdir -p "$folder" || exit
report=$(realpath "$folder")/report.txt
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD/ssl:$PWD/datasets${PYTHONPATH:+:$PYTHONPATH}
export EQUIPART_KERNELS=1 PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

# Without a GPU, every benchmark would run on the CPU until its time is up.
$rehearsal || python -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null ||
    { echo "error: torch sees no GPU; --rehearse runs without one" >&2 && exit 2; }

outcomes=()
for part in "${parts[@]}"; do
    "part_$part"
done
printf '%s\n' "" "## Summary" "${outcomes[@]}" | tee -a "$report"
[[ ${outcomes[*]} != *FAILED* ]]
