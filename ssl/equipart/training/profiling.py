"""`train.profile=true`: a trace of a few steps, and a table of where their time went."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import profile, schedule

from equipart.common.console import say, warn
from equipart.common.files import write_text
from equipart.common.staging import staged
from equipart.distributed import get_rank

_WARMUP_STEPS = 10  # for compilation, cuDNN's search and the loader to fill
_TRACED_STEPS = 5


@contextmanager
def profiled(run_dir: Path, device: torch.device, steps: int, *, enabled: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of the `steps` steps to come."""
    if not enabled or get_rank() != 0:
        yield lambda: None
        return

    def write(profiler: profile) -> None:
        folder = run_dir / "profile"
        column = "device_time_total" if device.type == "cuda" else "cpu_time_total"
        table = profiler.key_averages().table(sort_by=column, row_limit=50, max_name_column_width=70)
        try:
            with staged(folder) as staging:
                profiler.export_chrome_trace(str(staging / "trace.json"))
                write_text(staging / "table.txt", table)
        except (OSError, RuntimeError) as error:
            warn(f"the profile was not saved, and training goes on: {error}")
        else:
            say(f"wrote {folder / 'table.txt'}, and trace.json for Perfetto or chrome://tracing")

    warmup = max(0, min(_WARMUP_STEPS, steps - _TRACED_STEPS))
    plan = schedule(wait=max(0, warmup - 1), warmup=min(1, warmup), active=_TRACED_STEPS, repeat=1)
    with profile(schedule=plan, on_trace_ready=write) as profiler:
        yield profiler.step
