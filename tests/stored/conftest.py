import tarfile
from pathlib import Path

import pytest

from equipart.common.run_files import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="version {}".format)
def stored(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"version_{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path
