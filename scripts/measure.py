"""Timing, peak memory and the roofline bound ("floor"), shared by the benchmarks."""

import ctypes
import functools
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from equipart_data.kernel_switch import use_kernels

Job = Callable[[], object]


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]  # Of each run.
    peak_bytes: int | None  # Beyond what was in use before the run; None where it cannot be read.

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    """The hardware and the version of torch."""
    if device.type == "cuda":
        kernels = "on" if use_kernels(device, torch.float32) else "off (EQUIPART_KERNELS=1 turns them on)"
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, equipart's kernels {kernels}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def time_once(job: Job, device: torch.device) -> float:
    """Seconds on the wall clock, from an idle device to an idle device."""
    _synchronize(device)
    start = time.perf_counter()
    job()
    _synchronize(device)
    return time.perf_counter() - start


def time_with_memory(job: Job, device: torch.device) -> tuple[float, int | None]:
    """The same, and the peak in bytes: of torch's allocations on a GPU, of resident memory on a CPU (Linux only)."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return time_once(job, device), torch.cuda.max_memory_allocated(device) - before
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Freed pages that are still resident would hide new use.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        return time_once(job, device), None
    before = _read_status_bytes("VmRSS")
    return time_once(job, device), _read_status_bytes("VmHWM") - before


def compare(jobs: Mapping[str, Job], device: torch.device, seconds: float) -> dict[str, Measurement]:
    """Run each job, which must be warm, at least once and for about `seconds`.

    Runs are interleaved, so that a change in clock speed or machine load affects all jobs equally.
    """
    results = {}
    for name, job in jobs.items():
        first, peak = time_with_memory(job, device)
        results[name] = Measurement([first], peak)
    while True:
        waiting = [name for name, result in results.items() if sum(result.seconds) < seconds]
        if not waiting:
            return results
        for name in waiting:
            results[name].seconds.append(time_once(jobs[name], device))


@functools.cache
def operations_per_second(device: torch.device, dtype: torch.dtype | None = None) -> float:
    """Peak FLOP/s of a large matrix product, by default in fp16 on a GPU and in float32 on a CPU.

    On a CPU, `mm` goes to MKL and `_linear_pointwise` to oneDNN. Which is faster depends on the processor's maker.
    """
    size = 8192 if device.type == "cuda" else 1536
    default_dtype = torch.float16 if device.type == "cuda" else torch.float32
    left, right, product = torch.randn(3, size, size, dtype=dtype or default_dtype, device=device)
    jobs = [lambda: torch.mm(left, right.T, out=product)]
    if device.type == "cpu":
        jobs.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    return 2 * size**3 / min(time_once(job, device) for job in jobs for _ in range(8))


@functools.cache
def bytes_per_second(device: torch.device) -> float:
    """Peak bandwidth of a large copy, counting what is read and what is written."""
    source, target = torch.rand(2, 2**28 if device.type == "cuda" else 2**25, device=device)
    return 2 * source.nbytes / min(time_once(lambda: target.copy_(source), device) for _ in range(8))


def floor_seconds(
    device: torch.device, *, operations: float = 0, bytes_moved: float = 0, dtype: torch.dtype | None = None
) -> float:
    """The time that the arithmetic or the memory traffic alone would take, whichever is longer."""
    return max(operations / operations_per_second(device, dtype), bytes_moved / bytes_per_second(device))


def print_comparison(
    title: str, results: Mapping[str, Measurement], floor: float, notes: Mapping[str, str], notes_heading: str
) -> None:
    """One row for each result, with its time as a multiple of the first one's and of the `floor` in seconds."""
    first = next(iter(results.values())).median
    rows = [
        [
            name,
            f"{result.median * 1e3:,.2f}",
            f"{min(result.seconds) * 1e3:,.2f} to {max(result.seconds) * 1e3:,.2f} ({len(result.seconds)})",
            f"{result.median / first:.2f}",
            f"{result.median / floor:.2f}",
            "" if result.peak_bytes is None else f"{result.peak_bytes / 2**20:,.0f}",
            notes[name],
        ]
        for name, result in results.items()
    ]
    headings = ["", "median ms", "range (runs)", "x first", "x floor", "peak MiB", notes_heading]
    print_table(f"{title}; floor {floor * 1e3:,.2f} ms", headings, rows)


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A Markdown table that also lines up in a terminal."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    print(f"\n{title}\n")
    for first, *rest in [headings, ["-" * width for width in widths], *rows]:
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _read_status_bytes(field: str) -> int:
    """A memory figure of this process, in bytes."""
    status = Path("/proc/self/status").read_text()
    kibibytes = status.split(f"{field}:")[1].split()[0]
    return 1024 * int(kibibytes)
