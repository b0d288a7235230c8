"""A batch of 8-bit images of any sizes, packed into one tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from equipart_data.errors import DataError


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """What `Loader` yields. Only `pixels` is on the device, so nothing about a batch needs a sync."""

    indices: np.ndarray  # int64 [rows]: the images that could be read, in the order of the request
    pixels: Tensor  # uint8 [bytes]: each image's [height, width, channels], one after the other
    shapes: np.ndarray  # int64 [rows, 2]: height and width
    channels: int
    failures: list[tuple[int, str]] = field(default_factory=list)  # (index, reason)

    @classmethod
    def of(
        cls, images: Sequence[np.ndarray], *, indices: Sequence[int] | None = None, device: torch.device | str = "cpu"
    ) -> "ImageBatch":
        """Packs images that are at hand, each uint8 `[height, width, channels]`. `indices` default to 0, 1, ..."""
        kinds = {(image.dtype.name, image.shape[2:]) for image in images}
        if kinds not in ({("uint8", (1,))}, {("uint8", (3,))}):
            raise DataError("images must be one or more uint8 [height, width, channels], all of 1 or all of 3 channels")
        if indices is not None and len(indices) != len(images):
            raise DataError(f"indices must name each of the {len(images)} images, not {len(indices)}")
        return cls(
            np.array(range(len(images)) if indices is None else indices, dtype=np.int64),
            to_device(np.concatenate([image.reshape(-1) for image in images]), torch.device(device)),
            np.array([image.shape[:2] for image in images], dtype=np.int64),
            images[0].shape[2],
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Tensor]:
        """Each image, uint8 `[height, width, channels]`."""
        for start, (height, width) in zip(self.offsets().tolist(), self.shapes.tolist(), strict=True):
            yield self.pixels[start : start + height * width * self.channels].view(height, width, self.channels)

    def offsets(self) -> np.ndarray:
        """int64 `[rows]`: where each image starts in `pixels`."""
        lengths = self.shapes[:, 0] * self.shapes[:, 1] * self.channels
        return np.cumsum(lengths) - lengths


def to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The array as a tensor on the device, without waiting for a GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if dtype is not None:
        tensor = tensor.to(dtype)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def put_rows_(target: Tensor, rows: np.ndarray, values: Tensor) -> None:
    """`target[rows] = values`. On the CPU, NumPy moves whole rows where torch moves one number at a time."""
    if target.is_cpu:
        target.numpy()[rows] = values.numpy()
    else:
        target.index_copy_(0, to_device(rows, target.device), values)
