"""Files are replaced whole, sets of them together, and never at the cost of someone's own."""

import errno
import itertools
import os
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from equipart.errors import InputError
from equipart.storage import tensor_file
from equipart.storage.files import atomic, write_json, write_text
from equipart.storage.result_folder import ResultFolder
from equipart.storage.tensor_file import DamagedFile, load_tensors, save_tensors

TENSORS = {"a": torch.arange(6.0).view(2, 3).T, "b": torch.tensor(True), "c": torch.ones(0, 2, dtype=torch.bfloat16)}
NAMES = "a.csv", "summary.json", "z.bin"


def visible(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith(".")}


def write_set(folder, text):
    with ResultFolder(folder).write_set() as staging:
        for name in NAMES:
            (staging / name).write_text(text)


def killed_at_change(number, work):
    """Run `work` in a child that dies before its `number`th change to a folder. Returns whether it got that far."""
    if (child := os.fork()) == 0:
        counter = itertools.count()

        def fatal(function):
            return lambda *given, **named: os._exit(9) if next(counter) == number else function(*given, **named)

        try:
            for name in ("replace", "rename", "unlink", "touch"):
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
    ResultFolder(tmp_path).write_text("table.csv", "first")
    ResultFolder(tmp_path).write_text("table.csv", "second")
    path.write_text("edited")
    ResultFolder(tmp_path).write_text("table.csv", "third")
    assert visible(tmp_path) == {"table.csv": "third", "table.kept-1.csv": "theirs", "table.kept-2.csv": "edited"}
    assert capsys.readouterr().err.count("is kept as table.kept-") == 2


def test_a_kill_at_any_point_leaves_a_file_ours(tmp_path):
    for number in itertools.count():
        ResultFolder(tmp_path).write_text("table.csv", f"old {number}")
        if not killed_at_change(number, lambda: ResultFolder(tmp_path).write_text("table.csv", "new")):
            break
        assert ResultFolder(tmp_path).is_own("table.csv")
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
        ResultFolder(folder).finish_move()
        outcomes.add(tuple(sorted(visible(folder).items())))
        if not was_killed:
            break
    assert outcomes == {
        (("a.csv", "old, edited"), ("summary.json", "old"), ("z.bin", "old")),
        (("a.csv", "new"), ("a.kept-1.csv", "old, edited"), ("summary.json", "new"), ("z.bin", "new")),
    }


def test_a_full_disk_leaves_the_earlier_set_and_nothing_else(tmp_path):
    write_set(tmp_path, "old")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(OSError, match=tmp_path.name), ResultFolder(tmp_path).write_set() as staging:
        (staging / "a.csv").write_text("new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert sorted(tmp_path.rglob("*")) == before and set(visible(tmp_path).values()) == {"old"}


def test_writers_beside_each_other_all_reach_the_manifest(tmp_path):
    names = [f"{number}.txt" for number in range(24)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: ResultFolder(tmp_path).write_text(name, name), names))
    assert all(map(ResultFolder(tmp_path).is_own, names))


def test_a_damaged_manifest_loses_no_file(tmp_path):
    folder = ResultFolder(tmp_path)
    folder.write_text("a.csv", "old")
    os.truncate(tmp_path / ".equipart/manifest.json", 30)
    folder.write_text("a.csv", "new")
    assert visible(tmp_path) == {"a.csv": "new", "a.kept-1.csv": "old"} and folder.is_own("a.csv")


def test_without_a_manifest_only_the_summarys_writer_takes_over_the_config(tmp_path):
    """A config that counts as ours is not compared with the checkpoint's, and `eval` has not repaired it."""
    record = {"version": 2, "status": "stopped", "step": 1, "config": {}}
    for name in ("summary.json", "eval.json", "job.json"):
        write_json(tmp_path / name, record)
    (tmp_path / "config.yaml").write_text("cut sh")
    folder = ResultFolder(tmp_path)
    folder.write_json("eval.json", record)
    folder.write_json("job.json", record)
    assert not folder.is_own("config.yaml")
    folder.write_json("summary.json", record)
    assert folder.is_own("config.yaml") and not list(tmp_path.glob("*.kept-*"))


def test_a_folder_has_one_live_job_and_someones_staging_folder_is_left_alone(tmp_path):
    (tmp_path / ".staging").mkdir()
    (tmp_path / ".staging/a.csv").write_text("mine")
    with ResultFolder(tmp_path).lock():
        write_set(tmp_path, "new")
        with pytest.raises(InputError, match="another live job"), ResultFolder(tmp_path).lock():
            pass
    with ResultFolder(tmp_path).lock():
        assert (tmp_path / ".staging/a.csv").read_text() == "mine"


def test_a_move_that_format_1_began_is_finished(tmp_path):
    (tmp_path / ".staging").mkdir()
    (tmp_path / ".equipart").mkdir()
    (tmp_path / ".staging/.complete").touch()
    for name in NAMES:
        (tmp_path / ".staging" / name).write_text("new")
        (tmp_path / f".equipart/{name}.crc32").write_text(f"{zlib.crc32(b'new'):08x} {zlib.crc32(b'old'):08x}")
    (tmp_path / "a.csv").write_text("old, edited")
    (tmp_path / "z.bin").write_text("old")
    ResultFolder(tmp_path).finish_move()
    assert visible(tmp_path) == dict.fromkeys(NAMES, "new") | {"a.kept-1.csv": "old, edited"}
    write_set(tmp_path, "newer")
    assert visible(tmp_path) == dict.fromkeys(NAMES, "newer") | {"a.kept-1.csv": "old, edited"}


def test_a_failed_flush_of_a_file_is_an_error_and_that_of_a_folder_is_not(tmp_path, monkeypatch):
    def failing_on(kind):
        def fsync(descriptor):
            if kind(os.fstat(descriptor).st_mode):
                raise OSError(errno.EIO, "Input/output error")

        return fsync

    monkeypatch.setattr(os, "fsync", failing_on(stat.S_ISDIR))
    write_set(tmp_path, "old")
    monkeypatch.setattr(os, "fsync", failing_on(stat.S_ISREG))
    with pytest.raises(OSError, match="Input/output"):
        write_set(tmp_path, "new")
    with pytest.raises(OSError, match="Input/output"):
        write_text(tmp_path / "a.csv", "new")
    assert visible(tmp_path) == dict.fromkeys(NAMES, "old")


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.txt"
    write_text(path, "whole")
    with pytest.raises(OSError, match="No space"), atomic(path) as partial:
        partial.write_text("ha")
        raise OSError("No space left on device")
    assert path.read_text() == "whole"
    assert list(tmp_path.iterdir()) == [path]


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
