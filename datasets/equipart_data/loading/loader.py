"""Turns lists of indices into batches of pixels on the device, ahead of the step that needs them."""

import os
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from equipart_data.batch import ImageBatch, to_device
from equipart_data.errors import DataError
from equipart_data.images import ArrayImages, Images
from equipart_data.workers import Chunk, Readers

_AHEAD = 3  # requests being read while one is in use
_CHUNK_IMAGES = 16  # the least that is worth a message to a worker
_MAX_WORKERS = 12
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_DEVICE_SHARE = 0.25  # of a GPU's free memory, for keeping a whole array there


class Loader:
    """Reads batches of `images` onto `device`. Use it as a context manager, or call `close`.

    Files are decoded by `workers` processes: by default this rank's share of the cores, and with 0 in this process.
    Those with a side over `max_side` are reduced to it. Arrays are used as they are, and stay on a GPU if they fit.
    """

    def __init__(
        self, images: Images, device: torch.device | str, *, workers: int | None = None, max_side: int | None = None
    ) -> None:
        if workers is not None and workers < 0:
            raise DataError(f"workers must be 0 or more, not {workers}")
        if max_side is not None and max_side < 1:
            raise DataError(f"max_side must be at least 1, not {max_side}")
        self.images = images
        self.device = torch.device(device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._copy_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._resident: Tensor | np.ndarray | None = None
        self._readers: Readers | None = None

        if isinstance(images, ArrayImages) and type(images).read is ArrayImages.read:
            self._resident = _make_resident(images.pixels, self.device)
            workers, max_side = 0, None
        self.workers = (default_workers() if workers is None else workers) if hasattr(os, "fork") else 0
        if self._resident is None:
            read = partial(images.read_reduced, max_side=max_side)
            self._readers = Readers(read, partial(_host_buffer, self.device), self.workers)
            weakref.finalize(self, self._readers.close)

    def load(self, requests: Iterable[np.ndarray]) -> Generator[ImageBatch, None, None]:
        """Yields one batch for each request, an integer array `[rows]` of indices, in order.

        `requests` is consumed lazily, a few ahead. Several iterators may be open at once, and any may be abandoned.
        """
        checked = map(self._checked, requests)
        if self._resident is not None:
            yield from map(self._gather, checked)
        else:
            yield from self._read_ahead(checked)

    def close(self) -> None:
        """Ends the workers and frees the device's copy of the data."""
        if self._readers is not None:
            self._readers.close()
        self._readers = self._resident = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _checked(self, request: np.ndarray) -> np.ndarray:
        if self._readers is None and self._resident is None:
            raise DataError("the loader is closed")
        indices = np.asarray(request)
        if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
            raise DataError(f"a request must be a list of integers, not {indices.dtype} {list(indices.shape)}")
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self.images):
            span = f"{indices.min()} to {indices.max()}"
            raise DataError(f"a request for indices from {span} does not fit {len(self.images)} images")
        return indices.astype(np.int64)

    def _gather(self, indices: np.ndarray) -> ImageBatch:
        assert self._resident is not None
        if isinstance(self._resident, Tensor):
            pixels = self._resident.index_select(0, to_device(indices, self.device))
        else:
            pixels = to_device(self._resident[indices], self.device)
        shapes = np.full((len(indices), 2), pixels.shape[1:3], dtype=np.int64)
        return ImageBatch(indices, pixels.view(-1), shapes, self.images.channels)

    def _read_ahead(self, requests: Iterator[np.ndarray]) -> Iterator[ImageBatch]:
        pending: deque[tuple[np.ndarray, list[Future[Chunk]]]] = deque()
        try:
            pending.extend(map(self._submit, islice(requests, _AHEAD)))
            while pending:
                if self._readers is None:
                    raise DataError("the loader is closed")
                batch = self._assemble(pending[0][0], [future.result() for future in pending[0][1]])
                pending.popleft()
                pending.extend(map(self._submit, islice(requests, 1)))
                yield batch
        finally:
            for _, futures in pending:
                for future in futures:
                    future.cancel()

    def _submit(self, indices: np.ndarray) -> tuple[np.ndarray, list[Future[Chunk]]]:
        assert self._readers is not None
        # Small requests are spread too, so that every worker has something from those that are read ahead.
        pieces = max(min(self.workers, len(indices) // _CHUNK_IMAGES), -(-self.workers // _AHEAD), 1)
        return indices, [self._readers.submit(part.tolist()) for part in np.array_split(indices, pieces) if len(part)]

    def _assemble(self, indices: np.ndarray, chunks: list[Chunk]) -> ImageBatch:
        outcomes = [outcome for chunk in chunks for outcome in chunk.outcomes]
        failures = [(i, why) for i, why in zip(indices.tolist(), outcomes, strict=True) if isinstance(why, str)]
        if failures and not self.images.can_fail:
            raise DataError(f"{self.images.ids[failures[0][0]]}: {failures[0][1]}")
        good = [row for row, outcome in enumerate(outcomes) if not isinstance(outcome, str)]
        shapes = np.array([outcomes[row] for row in good], dtype=np.int64).reshape(-1, 2)
        pixels = self._join([chunk.pixels for chunk in chunks])
        return ImageBatch(indices[good], pixels, shapes, self.images.channels, failures)

    def _join(self, parts: list[Tensor]) -> Tensor:
        """uint8 `[bytes]` on the device. A GPU copies them on a second stream, while it still runs the last step."""
        if self._copy_stream is None or not parts:
            return torch.cat([torch.empty(0, dtype=torch.uint8), *parts]).to(self.device)
        lengths = [len(part) for part in parts]
        with torch.cuda.stream(self._copy_stream):
            pixels = torch.empty(sum(lengths), dtype=torch.uint8, device=self.device)
            for place, part in zip(pixels.split(lengths), parts, strict=True):
                place.copy_(part, non_blocking=True)
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self._copy_stream)
        pixels.record_stream(stream)
        return pixels


def default_workers() -> int:
    """This rank's share of the cores that the job may use, less one for the rank itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container sees all of the host's cores, but has a quota.
        quota, period = _CPU_QUOTA.read_text().split()
        cores = min(cores, int(quota) // int(period))
    if "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:  # The rank is a SLURM task.
        share = min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    else:
        share = cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(share - 1, _MAX_WORKERS))


def _make_resident(pixels: np.ndarray, device: torch.device) -> Tensor | np.ndarray | None:
    """`[images, height, width, channels]` where batches are gathered from, or None if they must be streamed."""
    if device.type != "cuda":
        return pixels
    if pixels.nbytes > _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]:
        return None
    resident = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
    for start in range(0, len(pixels), 4096):  # In pieces, because the array may be a memory map.
        resident[start : start + 4096] = torch.from_numpy(np.array(pixels[start : start + 4096]))
    return resident


def _host_buffer(device: torch.device, length: int) -> Tensor:
    if device.type != "cuda":
        return torch.empty(length, dtype=torch.uint8)
    with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
        return torch.empty(length, dtype=torch.uint8, pin_memory=True)
