"""Checkpoints: one file per step, written in the background, for any number of ranks to load."""

import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from equipart.errors import InputError
from equipart.tensor_file import DamagedFile, load_tensors, save_tensors
from equipart.terminal import warn


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: dict[str, Tensor]
    encoder: dict[str, Any] | None  # `Encoder.describe()`, where the file has it


class Checkpoints:
    """For rank 0 alone: the state is the same on all ranks."""

    def __init__(self, run_dir: Path, keep: int = 2) -> None:
        self.folder, self.keep = run_dir / "checkpoints", keep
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
                return Checkpoint(step, state, header.get("encoder"))
            except DamagedFile as error:
                self._damaged.add(step)
                warn(f"{error}; trying the checkpoint before it")
        if self.steps():
            raise InputError(f"every checkpoint in {self.folder} is damaged; restore one, or use a new run_dir")
        return None

    def save(self, step: int, state: Mapping[str, Tensor], encoder: dict[str, Any] | None = None) -> None:
        """Holds up training only for the copy to the host, or until the previous save has ended."""
        try:
            self.wait()
        except (OSError, InputError) as error:
            warn(f"a checkpoint was not saved, and the earlier ones are kept: {error}")
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
        self._pending = self._writer.submit(self._write, step, copies, encoder)

    def wait(self) -> None:
        """Return when the last save is on disk, or raise what went wrong with it."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, step: int, state: dict[str, Tensor], encoder: dict[str, Any] | None) -> None:
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise InputError(f"{name} is not finite at step {step}; try a lower optim.lr")
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".*"):  # from a kill during a save
            with suppress(OSError):
                leftover.unlink()
        save_tensors(self._path(step), "checkpoint", state, {"step": step, "encoder": encoder})
        self._damaged.discard(step)
        whole = [other for other in self.steps() if other not in self._damaged]
        for old in [*whole[self.keep :], *self._damaged]:
            self._path(old).unlink(missing_ok=True)

    def _path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}.safetensors"
