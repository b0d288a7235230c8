"""All that a run writes while it trains, behind calls that every rank makes and only rank 0 carries out."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from equipart.distributed import RankFailure, broadcast_object, on_rank0
from equipart.errors import InputError
from equipart.rank0 import made_on_rank0
from equipart.training.board import Board
from equipart.training.checkpoints import Checkpoint, Checkpoints
from equipart.training.folder import RunFolder
from equipart.training.run import Run
from equipart.training.settings import Settings
from equipart_data import Source


class Records:
    """A context that holds the run's folder. `folder` and `board` are None except on rank 0."""

    def __init__(self, settings: Settings) -> None:
        self.folder = made_on_rank0(lambda: RunFolder(settings))
        self.path: Path = broadcast_object(self.folder.path if self.folder else Path())
        self.config: dict[str, Any] = broadcast_object(self.folder.config if self.folder else {})
        self.board: Board | None = None
        self._checkpoints = Checkpoints(self.path, settings.train.keep_checkpoints)
        self._saved_step = 0
        self._data: dict[str, Any] = {}

    def __enter__(self) -> "Records":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.folder is None:
            return
        try:
            if error is not None:
                self.fail(str(error) if isinstance(error, InputError | RankFailure) else _describe(error))
            with suppress(OSError, InputError):  # Either has been reported, or must not hide `error`.
                self._checkpoints.wait()
                if self.board is not None:
                    self.board.close()
        finally:
            self.folder.close()

    def fail(self, error: str) -> None:
        """Not collective. An attempt that has not begun, such as a refused one, leaves the folder as it was."""
        if self.folder is not None and self.board is not None:
            self.folder.fail(error)

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = broadcast_object(self.folder.summary if self.folder else {})
        return summary

    def update(self, **fields: Any) -> None:
        """Change `summary.json`."""
        on_rank0(lambda: self.folder.update(**fields) if self.folder else None)

    def newest_checkpoint(self, source: Source) -> Checkpoint | None:
        """Refuses a `source` with other images than the run's."""
        images = source.splits["train"].images
        self._data = on_rank0(lambda: {"images": len(images), "fingerprint": images.fingerprint()})
        on_rank0(lambda: self.folder.check_same_data(self._data) if self.folder else None)
        return on_rank0(self._checkpoints.load_newest)

    def begin(self, run: Run, step: int) -> None:
        """Store the run's config, and start logging after `step` steps."""
        self._saved_step = step
        fields = {"step": step, "steps": run.timeline.steps, "data": self._data}
        on_rank0(lambda: self.folder.begin(run.settings.config, **fields) if self.folder else None)
        self.board = made_on_rank0(lambda: Board(self.path, step))

    def save(self, run: Run, step: int, *, wait: bool = False) -> None:
        if self.board is not None and step != self._saved_step:
            self.board.flush()  # A continuation cannot log these steps again.
            self._checkpoints.save(step, run.state_dict(), run.method.student.encoder.describe())
        self._saved_step = step
        if wait:
            on_rank0(self._checkpoints.wait)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
