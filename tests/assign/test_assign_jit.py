import resource
import runpy

import numba
import pytest

SOURCE = """
from equipart.assign.kmeans.jit import cached_jit

@cached_jit()
def scale(value):
    return value * FACTOR
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Define a compiled function anew, as a later process would, with a constant from the module beside it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "scale.py").write_text(SOURCE)

    def define(factor=2):
        (tmp_path / "constants.py").write_text(f"FACTOR = {factor}")
        return runpy.run_path(str(tmp_path / "scale.py"), {"FACTOR": factor}, __name__)["scale"]

    return define


def test_code_is_reused_only_for_the_same_types_and_source(start):
    assert start()(3) == 6
    again = start()
    assert (again(3), again(0.25)) == (6, 0.5)
    assert list(again.stats.cache_hits) == [(numba.int64,)]
    assert start(factor=5)(3) == 15


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_file_is_replaced(start, tmp_path, kept):
    start()(3)
    for path in tmp_path.glob("cache/*/*"):
        path.write_bytes(path.read_bytes()[:kept])
    for hits in 0, 1:
        scale = start()
        assert (scale(3), len(scale.stats.cache_hits)) == (6, hits)


def test_a_full_disk_costs_only_the_cache(start):
    scale, limits = start(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        found = scale(3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found == start()(3) == 6
