"""A batch of 8-bit images of any sizes, packed into one tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from equipart_data.errors import DataError


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """A batch of B images, as `Loader` yields it. Only `pixels` is on the device, so reading the rest needs no sync.

    Args:
        indices: int64 `[B]`, the images that could be read, in the order requested.
        pixels: flat uint8, the images' `[H, W, C]` pixels one after the other.
        shapes: int64 `[B, 2]`, each image's height and width.
        channels: C: 3 for colour, 1 for grey, or any other number of bands.
        failures: (index, reason) for each requested image that could not be read.
    """

    indices: np.ndarray
    pixels: Tensor
    shapes: np.ndarray
    channels: int
    failures: list[tuple[int, str]] = field(default_factory=list)

    @classmethod
    def of(
        cls, images: Sequence[np.ndarray], *, indices: Sequence[int] | None = None, device: torch.device | str = "cpu"
    ) -> "ImageBatch":
        """Packs arrays into a batch.

        Args:
            images: each uint8 `[H, W, C]`. Sizes may differ, but C must be the same for all.
            indices: the images' indices in their data set, which seed their views. By default 0, 1, 2 and so on.
            device: where to put the pixels.

        Returns:
            The batch.
        """
        are_pixels = all(image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] for image in images)
        if not are_pixels or len({image.shape[2] for image in images}) != 1:
            raise DataError("images must be one or more uint8 [height, width, channels], with equally many channels")
        if indices is None:
            indices = range(len(images))
        if len(indices) != len(images):
            raise DataError(f"indices must name each of the {len(images)} images, not {len(indices)}")
        return cls(
            indices=np.array(indices, dtype=np.int64),
            pixels=to_device(np.concatenate([image.reshape(-1) for image in images]), torch.device(device)),
            shapes=np.array([image.shape[:2] for image in images], dtype=np.int64),
            channels=images[0].shape[2],
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Tensor]:
        """Yields each image as uint8 `[H, W, C]`."""
        for start, (height, width) in zip(self.offsets().tolist(), self.shapes.tolist(), strict=True):
            yield self.pixels[start : start + height * width * self.channels].view(height, width, self.channels)

    def offsets(self) -> np.ndarray:
        """Returns int64 `[B]`, the position in `pixels` at which each image starts."""
        lengths = self.shapes[:, 0] * self.shapes[:, 1] * self.channels
        return np.cumsum(lengths) - lengths


def to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies an array to the device without a GPU sync. On the CPU the result may share the array's memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if dtype is not None:
        tensor = tensor.to(dtype)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def index_copy_(target: Tensor, indices: np.ndarray, values: Tensor) -> None:
    """`target[indices] = values`. On the CPU NumPy is faster: it copies whole slices, and torch single elements."""
    if target.is_cpu:
        target.numpy()[indices] = values.numpy()
    else:
        target.index_copy_(0, to_device(indices, target.device), values)
