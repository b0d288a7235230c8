"""Loads batches of images onto the device, with prefetching; and thumbnails, for reports."""

import math
import os
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from equipart_data.decoding.formats import supported_formats
from equipart_data.decoding.levels import shown_bands
from equipart_data.errors import DataError
from equipart_data.images import ArrayImages, FetchedImages, Images
from equipart_data.loading.batch import ImageBatch, to_device
from equipart_data.loading.blocks import Blocks
from equipart_data.loading.workers import Chunk, Prepare, Read, WorkerPool

DEFAULT_TIMEOUT_SECONDS = 1800
_POLL_SECONDS = 0.5
_PREFETCH_BATCHES = 3
_MIN_CHUNK_IMAGES = 16  # A smaller chunk is not worth a message to a worker.
_MAX_WORKERS = 12
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_MAX_RESIDENT_FRACTION = 0.25  # An array stays on a GPU if it takes at most this fraction of the free memory.
_UPLOAD_CHUNK_IMAGES = 4096
_PREVIEW_BATCH_SIZE = 128
_GREY = 128


class Loader:
    """Loads batches of images onto a device. Use it as a context manager, or call `close`.

    Args:
        images: the set to read from. `ArrayImages` need no workers, are never downscaled, and stay on a GPU if they
            fit.
        device: where to put the pixels.
        workers: the number of decoding processes. With 0, a thread of this process decodes. By default, the cores
            per rank minus one, at most 12.
        max_side: images with a longer side are downscaled to it. None for no limit.
        blocks: the blocks of `epoch_batches`, if the requests come in their order. Each is then read in one piece, and
            kept until its images have been asked for.
        timeout: the longest wait for one batch, in seconds. Then `load` raises a `DataError` that names the cause.
    """

    def __init__(
        self,
        images: Images,
        device: torch.device | str,
        *,
        workers: int | None = None,
        max_side: int | None = None,
        blocks: Blocks | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        if workers is not None and workers < 0:
            raise DataError(f"workers must be 0 or more, not {workers}")
        if max_side is not None and max_side < 1:
            raise DataError(f"max_side must be at least 1, not {max_side}")
        self.images = images
        self.blocks = blocks
        self.timeout = timeout
        self.device = torch.device(device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._copy_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._resident: Tensor | np.ndarray | None = None
        self._pool: WorkerPool | None = None

        if isinstance(images, ArrayImages) and type(images).read is ArrayImages.read:
            self._resident = _make_resident(images.pixels, self.device)
            workers = 0
            max_side = None
        self.workers = default_workers() if workers is None else workers
        if self._resident is None:
            supported_formats()  # Loads Pillow's plug-ins once for all workers.
            read, prepare = _choose_reading_steps(images, max_side, blocks)
            self._pool = WorkerPool(read, partial(_allocate_host_buffer, self.device), self.workers, prepare=prepare)
            weakref.finalize(self, self._pool.close)

    def load(self, requests: Iterable[np.ndarray]) -> Generator[ImageBatch, None, None]:
        """Loads batches. Several iterators may be open at once, and any may be abandoned.

        Args:
            requests: one integer array of image indices, `[B]`, per batch. It is consumed lazily, a few batches ahead.

        Yields:
            One batch per request, in order.
        """
        checked = map(self._check_request, requests)
        if self._resident is not None:
            yield from map(self._gather, checked)
        else:
            yield from self._prefetch(checked)

    def close(self) -> None:
        """Stops the workers and frees the device's copy of the data."""
        if self._pool is not None:
            self._pool.close()
        self._pool = None
        self._resident = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_request(self, request: np.ndarray) -> np.ndarray:
        if self._pool is None and self._resident is None:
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

    def _prefetch(self, requests: Iterator[np.ndarray]) -> Iterator[ImageBatch]:
        pending: deque[tuple[np.ndarray, list[Future[Chunk]]]] = deque()
        try:
            pending.extend(map(self._submit, islice(requests, _PREFETCH_BATCHES)))
            while pending:
                if self._pool is None:
                    raise DataError("the loader is closed")
                indices, futures = pending[0]
                batch = self._assemble(indices, self._wait(self._pool, futures))
                pending.popleft()
                pending.extend(map(self._submit, islice(requests, 1)))
                yield batch
        finally:
            for _, futures in pending:
                for future in futures:
                    future.cancel()

    def _wait(self, pool: WorkerPool, futures: list[Future[Chunk]]) -> list[Chunk]:
        waited = 0.0  # Counted in polls, because the clock runs on while a job is suspended.
        for future in futures:
            while not future.done() and wait([future], _POLL_SECONDS).not_done:
                waited += _POLL_SECONDS
                if waited >= self.timeout:
                    cause = pool.explain_wait(future, self.images.ids)
                    raise DataError(f"no batch of images came within the time limit of {self.timeout:g} s: {cause}")
        return [future.result() for future in futures]

    def _submit(self, indices: np.ndarray) -> tuple[np.ndarray, list[Future[Chunk]]]:
        assert self._pool is not None
        # Small batches are split too, so that the prefetched batches keep every worker busy.
        min_chunks = max(math.ceil(self.workers / _PREFETCH_BATCHES), 1)
        num_chunks = max(min(self.workers, len(indices) // _MIN_CHUNK_IMAGES), min_chunks)
        futures = [self._pool.submit(chunk.tolist()) for chunk in np.array_split(indices, num_chunks) if len(chunk)]
        return indices, futures

    def _assemble(self, indices: np.ndarray, chunks: list[Chunk]) -> ImageBatch:
        outcomes = [outcome for chunk in chunks for outcome in chunk.outcomes]
        loaded = []
        sizes = []
        failures = []
        for index, outcome in zip(indices.tolist(), outcomes, strict=True):
            if not isinstance(outcome, str):
                loaded.append(index)
                sizes.append(outcome)
            elif self.images.can_fail:
                failures.append((index, outcome))
            else:
                raise DataError(f"{self.images.ids[index]}: {outcome}")
        shapes = np.array(sizes, dtype=np.int64).reshape(-1, 2)
        pixels = self._concat_on_device([chunk.pixels for chunk in chunks])
        return ImageBatch(np.array(loaded, dtype=np.int64), pixels, shapes, self.images.channels, failures)

    def _concat_on_device(self, parts: list[Tensor]) -> Tensor:
        """Concatenates flat uint8 tensors. On a GPU the copy runs on a side stream, overlapping the previous step."""
        if self._copy_stream is None or not parts:
            return torch.cat([torch.empty(0, dtype=torch.uint8), *parts]).to(self.device)
        lengths = [len(part) for part in parts]
        with torch.cuda.stream(self._copy_stream):
            pixels = torch.empty(sum(lengths), dtype=torch.uint8, device=self.device)
            for destination, part in zip(pixels.split(lengths), parts, strict=True):
                destination.copy_(part, non_blocking=True)
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self._copy_stream)
        pixels.record_stream(stream)
        return pixels


def open_loader(
    images: Images, device: torch.device, view_size: int, workers: int | None = None, blocks: Blocks | None = None
) -> Loader:
    """A loader that shrinks images with more detail than even a small crop of `view_size` pixels could show."""
    return Loader(images, device, workers=workers, max_side=max(4 * view_size, 256), blocks=blocks)


def default_workers(spare: int = 1) -> int:
    """The job's cores per rank, minus those that are `spare` for the rank itself."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # A container sees all of the host's cores, but has a quota.
        quota, period = _CPU_QUOTA.read_text().split()
        cores = min(cores, int(quota) // int(period))
    if "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:  # The rank is a SLURM task.
        cores_per_rank = min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    else:
        cores_per_rank = cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(cores_per_rank - spare, _MAX_WORKERS))


def _choose_reading_steps(images: Images, max_side: int | None, blocks: Blocks | None) -> tuple[Read, Prepare]:
    """What a worker does with an item, and how the rank turns indices into items."""
    if not isinstance(images, FetchedImages) or not (images.is_remote or images.is_packed or blocks is not None):
        return partial(images.read_reduced, max_side=max_side), list
    fetch = images.fetcher(blocks)

    def prepare(indices: Sequence[int]) -> list[tuple[int, bytes | Path] | str]:
        files = fetch(np.array(indices, np.int64))
        return [file if isinstance(file, str) else (index, file) for index, file in zip(indices, files, strict=True)]

    return lambda item: images.read_fetched(item[0], item[1], max_side), prepare


def _make_resident(pixels: np.ndarray, device: torch.device) -> Tensor | np.ndarray | None:
    """The `[N, H, W, C]` array on the device, or None if it is too large and must be streamed."""
    if device.type != "cuda":
        return pixels
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if pixels.nbytes > _MAX_RESIDENT_FRACTION * free_bytes:
        return None
    resident = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
    for start in range(0, len(pixels), _UPLOAD_CHUNK_IMAGES):  # In chunks, because the array may be a memory map.
        chunk = slice(start, start + _UPLOAD_CHUNK_IMAGES)
        resident[chunk] = torch.from_numpy(np.array(pixels[chunk]))
    return resident


def _allocate_host_buffer(device: torch.device, length: int) -> Tensor:
    if device.type != "cuda":
        return torch.empty(length, dtype=torch.uint8)
    with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
        return torch.empty(length, dtype=torch.uint8, pin_memory=True)


def thumbnails(images: Images, indices: Sequence[int] | np.ndarray, size: int) -> np.ndarray:
    """Makes square thumbnails of whole images. Of more than three bands, the first three are shown as RGB.

    Args:
        images: the set to read from.
        indices: the N images to show.
        size: the side of a thumbnail, in pixels.

    Returns:
        uint8 `[N, size, size, 3]`. An unreadable image gives a grey tile.
    """
    tiles = np.full((len(indices), size, size, 3), _GREY, dtype=np.uint8)
    for position, image in previews(images, indices, 3 * size):
        tiles[position] = np.asarray(image.resize((size, size)))
    return tiles


def previews(images: Images, indices: Sequence[int] | np.ndarray, max_side: int) -> Iterator[tuple[int, Image.Image]]:
    """Yields each readable image's position in `indices`, and the whole image in RGB, reduced if it is a large file."""
    num_shown = len(shown_bands(range(images.channels)))
    starts = range(0, len(indices), _PREVIEW_BATCH_SIZE)
    requests = [np.asarray(indices[start : start + _PREVIEW_BATCH_SIZE]) for start in starts]
    with Loader(images, "cpu", workers=default_workers(spare=0), max_side=max_side) as loader:  # The rank only waits.
        for start, request, batch in zip(starts, requests, loader.load(requests), strict=True):
            positions = start + np.flatnonzero(np.isin(request, batch.indices))
            for position, pixels in zip(positions.tolist(), batch, strict=True):
                shown = pixels.numpy()[..., :num_shown]
                yield position, Image.fromarray(shown[..., 0] if num_shown == 1 else shown).convert("RGB")
