"""Checkpoints: one file per step, written in the background, for any number of ranks to load."""

import copy
import itertools
import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from equipart.common.console import warn
from equipart.common.tensor_file import DamagedFile, load_tensors, read_header, save_tensors, under_prefix, with_prefix
from equipart.distributed import get_rank
from equipart.distributed.shards import gather_whole
from equipart.errors import InputError
from equipart.models.saved_names import from_saved_names, loadable_state, to_saved_names


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: dict[str, Tensor]
    encoder: dict[str, Any] | None  # `Encoder.describe()`, where the file has it
    metrics_lines: int = 0  # how many `metrics.jsonl` had


def state_to_store(method: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A run's `state`, under names that do not depend on the version of its networks' library."""
    return to_saved_names(method, state, ["method.", *_optimizer_prefixes(state)])


def state_to_load(method: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `state_to_store`."""
    state = {name: tensor for name, tensor in stored.items() if not name.startswith("method.")}
    state = from_saved_names(method, state, _optimizer_prefixes(state))
    return state | with_prefix("method.", loadable_state(method, under_prefix("method.", stored)))


def _optimizer_prefixes(state: Mapping[str, Tensor]) -> list[str]:
    """Such as `optimizer.exp_avg.`, which a parameter's name follows."""
    return sorted({match[0] for name in state if (match := re.match(r"optimizer\.\w+\.", name))})


class Checkpoints:
    """Only rank 0 loads and saves, since the state is the same on all ranks, once any shards are gathered."""

    def __init__(self, run_dir: Path, keep: int = 2) -> None:
        self.folder = run_dir / "checkpoints"
        self.keep = keep
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._pending: Future[None] | None = None
        self._damaged: set[int] = set()

    def steps(self) -> list[int]:
        """Newest first."""
        matches = [re.fullmatch(r"step_(\d+)\.safetensors", path.name) for path in self.folder.glob("step_*")]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def load_newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there never was one."""
        for step in self.steps():
            try:
                state, header = load_tensors(self._path(step), "checkpoint")
                return Checkpoint(step, state, header.get("encoder"), header.get("metrics_lines", 0))
            except DamagedFile as error:
                self._damaged.add(step)
                warn(f"{error}; trying the checkpoint before it")
        if self.steps():
            raise InputError(f"every checkpoint in {self.folder} is damaged; restore one, or use a new run_dir")
        return None

    def newest_header(self) -> dict[str, Any]:
        """That of the newest checkpoint whose header can be read, or else empty. The tensors are not checked."""
        headers = (read_header(self._path(step)) for step in self.steps())
        return next(filter(None, headers), {})

    def save(self, step: int, state: Mapping[str, Tensor], **header: Any) -> None:
        """Blocks only for the copy to the host, or until the previous save has ended. Collective."""
        wholes = ((name, gather_whole(tensor)) for name, tensor in state.items())  # one at a time on the device
        if get_rank() != 0:
            for _ in wholes:
                pass
            return
        try:
            self.wait()
        except (OSError, InputError) as error:
            warn(f"a checkpoint was not saved, and the earlier ones are kept: {error}")
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in wholes}
        self._pending = self._writer.submit(self._write, step, copies, copy.deepcopy(header))

    def wait(self) -> None:
        """Return when the last save is on disk, or raise what went wrong with it."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        with suppress(OSError, InputError):  # It must not hide the error that ended the run.
            self.wait()
        self._writer.shutdown()

    def _write(self, step: int, state: dict[str, Tensor], header: dict[str, Any]) -> None:
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise InputError(f"{name} is not finite at step {step}; try a lower optim.lr")
        self.folder.mkdir(exist_ok=True)
        # From a kill during a save. safetensors writes through a file named .tmpXXXXXX.
        for leftover in [*self.folder.glob(".step_*.partial"), *self.folder.glob(".tmp??????")]:
            with suppress(OSError):
                leftover.unlink()
        while self._damaged:
            self._set_aside(self._damaged.pop())
        save_tensors(self._path(step), "checkpoint", state, header | {"step": step})
        for old in self.steps()[self.keep :]:
            self._path(old).unlink(missing_ok=True)

    def _set_aside(self, step: int) -> None:
        """Not deleted, since the fault may have been the file system's, and pass."""
        path = self._path(step)
        names = (path.with_name(f"damaged-{number}_{path.name}") for number in itertools.count(1))
        with suppress(FileNotFoundError):
            path.rename(next(name for name in names if not name.exists()))

    def _path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}.safetensors"
