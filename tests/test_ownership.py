import errno
import itertools
import os
import stat
from pathlib import Path

import pytest
import torch

from equipart.storage.ownership import is_own, replace_text
from equipart.storage.staging import settle, staged
from equipart.storage.tensor_file import load_tensors, save_tensors

NAMES = "a.csv", "summary.json", "z.bin"


def visible(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith(".")}


def write_set(folder, text):
    with staged(folder) as staging:
        for name in NAMES:
            (staging / name).write_text(text)


def killed_at_change(number, work):
    """Run `work` in a child that dies before its `number`th rename or deletion. Returns whether it got that far."""
    if (child := os.fork()) == 0:
        counter = itertools.count()

        def fatal(function):
            return lambda *given, **named: os._exit(9) if next(counter) == number else function(*given, **named)

        try:
            for name in ("replace", "rename", "unlink"):
                setattr(Path, name, fatal(getattr(Path, name)))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


def test_only_our_own_unchanged_file_is_replaced(tmp_path, capsys):
    path = tmp_path / "table.csv"
    path.write_text("theirs")
    replace_text(path, "first")
    replace_text(path, "second")
    path.write_text("edited")
    replace_text(path, "third")
    assert visible(tmp_path) == {"table.csv": "third", "table.kept-1.csv": "theirs", "table.kept-2.csv": "edited"}
    assert capsys.readouterr().err.count("is kept as table.kept-") == 2


def test_a_kill_at_any_point_leaves_a_file_ours(tmp_path):
    path = tmp_path / "table.csv"
    for number in itertools.count():
        replace_text(path, f"old {number}")
        if not killed_at_change(number, lambda: replace_text(path, "new")):
            break
        assert is_own(path)
    assert number > 1 and visible(tmp_path) == {"table.csv": "new"}


@pytest.mark.slow
def test_a_kill_at_any_point_never_mixes_two_sets_or_loses_an_edit(tmp_path):
    outcomes = set()
    for number in itertools.count():
        folder = tmp_path / str(number)
        write_set(folder, "old")
        (folder / "a.csv").write_text("old, edited")
        was_killed = killed_at_change(number, lambda folder=folder: write_set(folder, "new"))
        seen = {name: text[:3] for name, text in visible(folder).items() if name in NAMES}
        assert len(set(seen.values())) <= 1
        assert "summary.json" not in seen or len(seen) == len(NAMES)
        settle(folder)
        outcomes.add(tuple(sorted(visible(folder).items())))
        if not was_killed:
            break
    assert outcomes == {
        (("a.csv", "old, edited"), ("summary.json", "old"), ("z.bin", "old")),
        (("a.csv", "new"), ("a.kept-1.csv", "old, edited"), ("summary.json", "new"), ("z.bin", "new")),
    }


def test_a_failed_flush_of_a_file_is_an_error_and_that_of_a_folder_is_not(tmp_path, monkeypatch):
    def failing_on(kind):
        def fsync(descriptor):
            if kind(os.fstat(descriptor).st_mode):
                raise OSError(errno.EIO, "Input/output error")

        return fsync

    path = tmp_path / "x.safetensors"
    monkeypatch.setattr(os, "fsync", failing_on(stat.S_ISDIR))
    save_tensors(path, "test", {"x": torch.ones(1)}, {})
    monkeypatch.setattr(os, "fsync", failing_on(stat.S_ISREG))
    with pytest.raises(OSError, match="Input/output"):
        save_tensors(path, "test", {"x": torch.zeros(1)}, {})
    assert load_tensors(path, "test")[0]["x"] == 1
