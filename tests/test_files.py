import pytest

from equipart.storage.files import atomic, write_text


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.txt"
    write_text(path, "whole")
    with pytest.raises(OSError, match="No space"), atomic(path) as partial:
        partial.write_text("ha")
        raise OSError("No space left on device")
    assert path.read_text() == "whole"
    assert list(tmp_path.iterdir()) == [path]
