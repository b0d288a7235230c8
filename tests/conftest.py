import atexit
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import settings

from equipart.common.allocator import lasting_imports
from rank_pool import RankPool

os.environ.setdefault("EQUIPART_KERNELS", "1")  # On a GPU, 0 tests the plain paths instead.
# Without bf16 instructions `auto` is fp32, so that results and tolerances hold on every processor.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

# Set on import, so that the processes of all tests inherit it.
os.environ["EQUIPART_INDEX_DIR"] = tempfile.mkdtemp(prefix="equipart-index-")
atexit.register(shutil.rmtree, os.environ["EQUIPART_INDEX_DIR"], ignore_errors=True)
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")  # `datasets` would report its use.

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function, *args)` calls `function` in three real processes and returns their results."""
    pools = {}
    yield lambda size: pools.setdefault(size, RankPool(size))
    for pool in pools.values():
        pool.close()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_imports():  # The libraries' million objects would make each full collection take half a second.
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
