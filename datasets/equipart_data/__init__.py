"""Image sources, a sampler, a loader and batched views. See docs/data.md."""

from equipart_data.augment.parameters import Crop
from equipart_data.augment.views import Draws, MultiCrop, Preprocessing
from equipart_data.errors import DataError
from equipart_data.images import ArrayImages, FileImages, Images
from equipart_data.loading.batch import ImageBatch
from equipart_data.loading.blocks import Blocks
from equipart_data.loading.loader import Loader, thumbnails
from equipart_data.loading.sampler import DistributedSampler, epoch_batches
from equipart_data.sources.arrays import load_arrays
from equipart_data.sources.open import load_folder, open_source
from equipart_data.sources.python import passed_from_python
from equipart_data.sources.source import Source, Split
from equipart_data.sources.standard import (
    load_cifar10,
    load_cifar100,
    load_digits,
    load_fashion_mnist,
    load_mnist,
    load_stl10,
)

__all__ = [
    "ArrayImages",
    "Blocks",
    "Crop",
    "DataError",
    "DistributedSampler",
    "Draws",
    "FileImages",
    "ImageBatch",
    "Images",
    "Loader",
    "MultiCrop",
    "Preprocessing",
    "Source",
    "Split",
    "epoch_batches",
    "load_arrays",
    "load_cifar10",
    "load_cifar100",
    "load_digits",
    "load_fashion_mnist",
    "load_folder",
    "load_mnist",
    "load_stl10",
    "open_source",
    "passed_from_python",
    "thumbnails",
]
