"""Image sources, a sampler, a loader and batched views. See docs/data.md."""

from equipart_data.augment.crop import Crop
from equipart_data.augment.draws import Draws
from equipart_data.augment.views import MultiCrop, Preprocessing
from equipart_data.errors import DataError
from equipart_data.loading.batch import ImageBatch
from equipart_data.loading.image_blocks import Blocks
from equipart_data.loading.images import ArrayImages, FileImages, Images
from equipart_data.loading.loader import Loader
from equipart_data.loading.previews import thumbnails
from equipart_data.loading.sampler import DistributedSampler, epoch_batches
from equipart_data.sources.arrays import load_arrays
from equipart_data.sources.detect import open_source
from equipart_data.sources.folder import load_folder
from equipart_data.sources.python_data import passed_from_python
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
