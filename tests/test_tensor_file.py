import pytest
import torch

from equipart.errors import InputError
from equipart.storage import tensor_file
from equipart.storage.tensor_file import DamagedFile, load_tensors, save_tensors

TENSORS = {"a": torch.arange(6.0).view(2, 3).T, "b": torch.tensor(True), "c": torch.ones(0, 2, dtype=torch.bfloat16)}


def test_a_file_comes_back_whole_or_is_called_damaged(tmp_path):
    path = tmp_path / "file"
    save_tensors(path, "test", TENSORS, {"step": 3})
    tensors, header = load_tensors(path, "test")
    torch.testing.assert_close(tensors, TENSORS)
    assert header == {"step": 3, "version": 2}
    whole = path.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:-2] + b"\x07" + whole[-1:], whole.replace(b'"3"', b'"4"')):
        path.write_bytes(damaged)
        with pytest.raises(DamagedFile):
            load_tensors(path, "test")


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "FORMAT_VERSION", 3)
        save_tensors(tmp_path / "file", "test", TENSORS, {})
    with pytest.raises(InputError, match="format version 3, from a newer equipart"):
        load_tensors(tmp_path / "file", "test")
