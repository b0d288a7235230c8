import tarfile
from pathlib import Path

import pytest

ARCHIVES = {path.name.removesuffix(".tar.xz"): path for path in sorted(Path(__file__).parent.glob("version_*.tar.xz"))}


@pytest.fixture(params=ARCHIVES)
def stored(request, tmp_path):
    with tarfile.open(ARCHIVES[request.param]) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path
