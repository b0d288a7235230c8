"""A run's history: `metrics.jsonl` for programs, and TensorBoard for people."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams
from torchvision.utils import make_grid

from equipart.files import write_text
from equipart.schema import defining_settings
from equipart_data import Images, Preprocessing, thumbnails

_PROJECTED = 2500
_SPRITE_SIDE = 8192  # The projector refuses larger sprites.
_TILE = 64
_GALLERY = 32, 12  # clusters, and images of each
_USAGE_BARS = 128


class Board:
    """For rank 0 alone. Forgets whatever an earlier attempt logged after the step `start`."""

    def __init__(self, run_dir: Path, start: int) -> None:
        self._path = run_dir / "metrics.jsonl"
        lines = self._path.read_text(errors="replace").splitlines(keepends=True) if self._path.exists() else []
        write_text(self._path, "".join(line for line in lines if _logged_step(line) <= start))
        # TensorBoard honours `purge_step` only if the first writer passed it too.
        self._writer = SummaryWriter(run_dir / "tensorboard", purge_step=start + bool(start), flush_secs=10)

    def close(self) -> None:
        self._writer.close()

    def flush(self) -> None:
        self._writer.flush()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step} | row) + "\n")
        self.plot(step, values)

    def amend(self, step: int, values: Mapping[str, float]) -> None:
        """Add to the last logged step."""
        *earlier, last = self._path.read_text().splitlines(keepends=True) or ['{"step": null}']
        if (row := json.loads(last))["step"] == step:
            write_text(self._path, "".join(earlier) + json.dumps(row | dict(values)) + "\n")
            self.plot(step, {name: value for name, value in values.items() if name not in row})

    def plot(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name if "/" in name else f"train/{name}", value, step)

    def text(self, step: int, tag: str, text: str) -> None:
        self._writer.add_text(tag, "".join(f"    {line}\n" for line in text.splitlines()), step)  # Not as Markdown.

    def hyperparameters(self, config: dict[str, Any]) -> None:
        values = {
            key.removesuffix("._target_"): str(value).rpartition(".")[2] if key.endswith("_target_") else value
            for key, value in defining_settings(config).items()
            if value is not None
        }
        # Given a list of columns, TensorBoard would show the first run's only; without one it joins all runs'.
        _, session, _ = hparams(
            {key: str(value) if isinstance(value, list) else value for key, value in values.items()}, {}
        )
        self._writer._get_file_writer().add_summary(session)

    def views(self, step: int, views: Sequence[Tensor], colours: Preprocessing) -> None:
        """One [views, rows, C, H, W] per size, drawn with a column per image and a row per view."""
        side = max(_TILE, views[0].shape[-1])
        tiles = torch.cat([F.interpolate(same_size.flatten(0, 1).float().cpu(), side) for same_size in views])
        tiles = tiles * torch.tensor(colours.std)[:, None, None] + torch.tensor(colours.mean)[:, None, None]
        self._writer.add_image("views", make_grid(tiles.clamp(0, 1), views[0].shape[1], pad_value=1), step)

    def usage(self, step: int, shares: Tensor) -> None:
        """`shares` [prototypes] sum to 1. Drawn from the most used to the least, so a flat shape is even use."""
        bars = [
            float(part.sum())
            for part in shares.sort(descending=True).values.tensor_split(min(len(shares), _USAGE_BARS))
        ]
        edges = np.linspace(0, len(shares), len(bars) + 1)
        self._writer.add_histogram_raw(
            "health/prototype_usage", 0, len(shares), 1, 0, 0, edges[1:].tolist(), bars, step
        )

    def gallery(self, step: int, images: Images, indices: np.ndarray, clusters: np.ndarray, scores: np.ndarray) -> None:
        """The images nearest to each of the largest clusters' centroids, one cluster to a row. Arrays are [rows]."""
        shown = np.sort(np.argsort(-np.bincount(clusters), kind="stable")[: _GALLERY[0]])
        tiles = np.full((len(shown), _GALLERY[1], _TILE, _TILE, 3), 255, np.uint8)
        for row, cluster in zip(tiles, shown, strict=True):
            members = np.flatnonzero(clusters == cluster)
            nearest = members[np.argsort(-scores[members])[: len(row)]]
            row[: len(nearest)] = thumbnails(images, indices[nearest], _TILE)
        grid = make_grid(torch.from_numpy(tiles).flatten(0, 1).permute(0, 3, 1, 2), _GALLERY[1], pad_value=255)
        self._writer.add_image("clusters/nearest", grid, step)

    def projector(
        self,
        step: int,
        images: Images,
        indices: np.ndarray,
        embeddings: Tensor,
        columns: Mapping[str, Sequence[object]],
    ) -> None:
        """`embeddings` [rows, dim] of the images `indices` [rows], with their thumbnails and the given columns."""
        side = min(_TILE // 2, (_SPRITE_SIDE - 1) // math.ceil(math.sqrt(len(indices))))
        sprites = torch.from_numpy(thumbnails(images, indices, side)).permute(0, 3, 1, 2) / 255
        cells = [
            [" ".join(str(cell).split()).encode(errors="replace").decode() for cell in row]
            for row in zip(*columns.values(), strict=True)
        ]
        if not (Path(self._writer.log_dir) / f"{step:05d}").exists():
            self._writer.add_embedding(embeddings.float().cpu(), cells, sprites, step, "embeddings", list(columns))


def _logged_step(line: str) -> float:
    """Infinite for a line that a kill or a full disk left unfinished."""
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except ValueError:
        return math.inf


def projector_sample(clusters: np.ndarray, seed: int) -> np.ndarray:
    """Sorted rows of a seeded sample of `clusters` [rows], with at least one from every cluster."""
    order = np.random.default_rng(seed).permutation(len(clusters))
    return np.union1d(order[:_PROJECTED], order[np.unique(clusters[order], return_index=True)[1]])
