"""Image sources, a sampler, a loader and batched views. See docs/data.md."""

from equipart_data.arrays import load_arrays
from equipart_data.batch import ImageBatch
from equipart_data.crop import Crop
from equipart_data.errors import DataError
from equipart_data.folder import load_folder
from equipart_data.images import ArrayImages, FileImages, Images
from equipart_data.loader import Loader
from equipart_data.previews import thumbnails
from equipart_data.recognise import open_source
from equipart_data.sampler import DistributedSampler, epoch_batches
from equipart_data.source import Source, Split
from equipart_data.standard import load_cifar10, load_cifar100, load_digits, load_fashion_mnist, load_mnist, load_stl10
from equipart_data.views import MultiCrop, Preprocessing

__all__ = [
    "ArrayImages",
    "Crop",
    "DataError",
    "DistributedSampler",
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
    "thumbnails",
]
