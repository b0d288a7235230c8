"""Image sources, a sampler, a loader and batched views. See docs/library.md."""

import importlib
from typing import TYPE_CHECKING, Any

# Each name is imported on first use, so that the small modules, such as `errors` and `identity`, load without torch.
_NAMES_BY_MODULE = {
    "equipart_data.augment.parameters": "Crop",
    "equipart_data.augment.views": "Draws MultiCrop Preprocessing",
    "equipart_data.errors": "DataError",
    "equipart_data.images": "ArrayImages FileImages Images",
    "equipart_data.loading.batch": "ImageBatch",
    "equipart_data.loading.blocks": "Blocks",
    "equipart_data.loading.loader": "Loader thumbnails",
    "equipart_data.loading.sampler": "DistributedSampler epoch_batches",
    "equipart_data.sources.arrays": "load_arrays",
    "equipart_data.sources.open": "load_folder open_source",
    "equipart_data.sources.python": "passed_from_python",
    "equipart_data.sources.source": "Source Split",
    "equipart_data.sources.standard": "load_cifar10 load_cifar100 load_digits load_fashion_mnist load_mnist load_stl10",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if TYPE_CHECKING:
    from equipart_data.augment.parameters import Crop as Crop
    from equipart_data.augment.views import Draws as Draws
    from equipart_data.augment.views import MultiCrop as MultiCrop
    from equipart_data.augment.views import Preprocessing as Preprocessing
    from equipart_data.errors import DataError as DataError
    from equipart_data.images import ArrayImages as ArrayImages
    from equipart_data.images import FileImages as FileImages
    from equipart_data.images import Images as Images
    from equipart_data.loading.batch import ImageBatch as ImageBatch
    from equipart_data.loading.blocks import Blocks as Blocks
    from equipart_data.loading.loader import Loader as Loader
    from equipart_data.loading.loader import thumbnails as thumbnails
    from equipart_data.loading.sampler import DistributedSampler as DistributedSampler
    from equipart_data.loading.sampler import epoch_batches as epoch_batches
    from equipart_data.sources.arrays import load_arrays as load_arrays
    from equipart_data.sources.open import load_folder as load_folder
    from equipart_data.sources.open import open_source as open_source
    from equipart_data.sources.python import passed_from_python as passed_from_python
    from equipart_data.sources.source import Source as Source
    from equipart_data.sources.source import Split as Split
    from equipart_data.sources.standard import load_cifar10 as load_cifar10
    from equipart_data.sources.standard import load_cifar100 as load_cifar100
    from equipart_data.sources.standard import load_digits as load_digits
    from equipart_data.sources.standard import load_fashion_mnist as load_fashion_mnist
    from equipart_data.sources.standard import load_mnist as load_mnist
    from equipart_data.sources.standard import load_stl10 as load_stl10
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
