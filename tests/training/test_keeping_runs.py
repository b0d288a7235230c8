"""A run overwrites nothing foreign, checks its images, makes lost files again, and outlives its logs."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from commands import assert_same_run
from equipart.errors import InputError
from equipart.methods import SwAV
from equipart.storage.records import read_summary
from equipart.storage.result_folder import ResultFolder
from equipart.training import compose_settings, train
from equipart.training.batches import ReadFailures
from equipart.training.checkpoints import Checkpoints
from equipart.training.evaluate import evaluate
from equipart.training.logging import logger as loggers
from equipart.training.logging import sinks as log_files
from small_runs import logged, small_run, write_patterns

pytestmark = pytest.mark.slow


def write_photo(path, seed):
    """Uncompressed, so that all have one size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).save(path)


def photo_run(home, *overrides, **choices):
    """Three steps to an epoch."""
    return small_run(home / "photos", home / "run", "data.labels=true", *overrides, kind="folder", **choices)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Photos, a run of them that has stopped at step 5 of 12, and one that is done."""
    home = tmp_path_factory.mktemp("home")
    for number in range(39):
        write_photo(home / f"photos/kind{number % 2}/{number}.bmp", number)
    photo_run(home)
    (home / "run").rename(home / "done")
    photo_run(home, "train.max_steps=5")
    return home


@pytest.fixture
def home(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "home")


@pytest.fixture
def finished(home):
    shutil.rmtree(home / "run")
    return shutil.copytree(home / "done", home / "run")


def after_steps(monkeypatch, actions):
    """Call `actions[n]` when n steps have been taken."""
    after_step = SwAV.after_step

    def cued(method, batch):
        after_step(method, batch)
        actions.get(batch.step + 1, lambda: None)()

    monkeypatch.setattr(SwAV, "after_step", cued)


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def empty(path):
    path.write_bytes(b"")


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_new_run_refuses_someone_elses_files(tmp_path):
    names = "model.safetensors", "encoder.safetensors", "report.html", "metrics.jsonl", "skipped.csv"
    (tmp_path / "run").mkdir()
    for name in names:
        (tmp_path / "run" / name).write_text("mine")
    with pytest.raises(InputError, match="would overwrite") as refusal:
        small_run(write_patterns(tmp_path), tmp_path / "run")
    assert all(name in str(refusal.value) for name in names)
    assert stored(tmp_path / "run") == {tmp_path / "run" / name: b"mine" for name in names}


def test_a_resumed_run_and_eval_keep_what_someone_has_changed_or_added(home):
    run = home / "run"
    names = "clusters.csv", "model.safetensors", "encoder.safetensors", "eval.json", "profile/table.txt"
    (run / "profile").mkdir()
    for name in (*names, "checkpoints/.notes"):
        (run / name).write_text(name)
    photo_run(home, "train.profile=true")
    for _ in range(2):
        evaluate(run, device="cpu")
    assert_same_run(home / "done", run)
    assert {path.read_text() for path in run.rglob("*.kept-*")} == set(names)
    assert (run / "checkpoints/.notes").exists()


def test_an_outage_is_counted_over_a_resume_and_reported(home, monkeypatch, capsys):
    shutil.rmtree(home / "run")
    some = sorted(home.glob("photos/*/*"))[:15]

    def move(old, new):
        for path in some:
            path.with_suffix(old).rename(path.with_suffix(new))

    after_steps(monkeypatch, {1: lambda: move(".bmp", ".away"), 7: lambda: move(".away", ".bmp")})
    photo_run(home, "train.max_steps=10")
    assert "files could not be read and were left out" in capsys.readouterr().err
    summary = photo_run(home)
    reads = logged(home / "run", "data/failed_reads")
    assert (reads[0], sorted(reads), reads[-1]) == (0, reads, reads[9]) and 15 < reads[-1] <= 45
    assert logged(home / "run", "data/unreadable_files")[-1] == 15
    ids = [str(path.relative_to(home / "photos")) for path in some]
    assert summary["unreadable"] | {"ids": sorted(summary["unreadable"]["ids"])} == {
        "files": 15,
        "failed_reads": reads[-1],
        "ids": ids,
    }
    assert f"15 files could not be read, {reads[-1]} times in all" in capsys.readouterr().err


def test_an_outage_of_most_files_stops_the_run(home, monkeypatch):
    after_steps(monkeypatch, {6: lambda: (home / "photos").rename(home / "away")})
    with pytest.raises(InputError, match=r"of 39 images cannot be read; the first is kind"):
        photo_run(home)
    (home / "away").rename(home / "photos")
    monkeypatch.undo()
    assert "unreadable" not in photo_run(home)
    assert_same_run(home / "done", home / "run")


def test_an_outage_late_in_a_long_run_stops_it_within_a_window():
    failures = ReadFailures([str(index) for index in range(10**5)])
    for step in range(500):
        failures.record(100, dict.fromkeys(range(100 * step, 100 * step + 40), "bad"))
    with pytest.raises(InputError, match="of 2000 images cannot be read"):
        for step in range(500, 505):
            failures.record(100, dict.fromkeys(range(100 * step, 100 * step + 100), "gone"))


@pytest.mark.parametrize("has_summary", [True, False])
@pytest.mark.parametrize(
    ("name", "message"), [("kind1/7.bmp", "kind1/7.bmp has changed"), ("new.bmp", "1 files are new, such as new.bmp")]
)
def test_other_images_are_refused_by_name(name, message, has_summary, home):
    path = home / "photos" / name
    times = (path if path.exists() else home).stat()
    write_photo(path, 100)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    if not has_summary:
        (home / "run/summary.json").unlink()
    before = stored(home / "run")
    with pytest.raises(InputError, match=f"trained on other images: {message}"):
        photo_run(home)
    assert stored(home / "run") == before


def test_a_run_goes_on_without_lost_files_and_lists_them(home, capsys):
    lost = ["kind0/4.bmp", "kind1/5.bmp"]
    (home / "photos" / lost[0]).unlink()
    halve(home / "photos" / lost[1])
    summary = photo_run(home)
    assert (summary["status"], summary["skipped"], sorted(summary["unreadable"]["ids"])) == ("done", 2, lost)
    _, *lines = (home / "run/skipped.csv").read_text().splitlines()
    assert sorted(line.partition(",")[0] for line in lines) == lost and lost[0] in capsys.readouterr().err
    assert evaluate(home / "run", device="cpu")["knn"] == summary["knn"]


def test_two_ranks_go_on_as_one_does_without_a_file_that_was_struck_from_the_list(home, ranks):
    names = [str(path.relative_to(home)) for path in sorted(home.glob("photos/*/*"))]
    options = "train.precision=fp64", "clusters=3"

    def listed_run(name, *overrides):
        return small_run(home / "list.txt", home / name, *options, *overrides, kind="folder", method="deepcluster")

    (home / "list.txt").write_text("\n".join(names))
    listed_run("one", "train.max_steps=4")
    shutil.copytree(home / "one", home / "two")
    (home / "list.txt").write_text("\n".join(names[:0:-1]))
    listed_run("one")
    assert [summary["unreadable"]["ids"] for summary in ranks(2).run(listed_run, "two")] == [names[:1]] * 2
    assert logged(home / "two") == pytest.approx(logged(home / "one"), rel=1e-8)
    assert "no longer in the source" in (home / "two/skipped.csv").read_text()


RESULTS = {
    "clusters.csv": Path.unlink,
    "report.html": empty,
    "model.safetensors": halve,
    "encoder.safetensors": Path.unlink,
}


@pytest.mark.parametrize(
    "damages",
    [
        RESULTS,
        {"summary.json": empty},
        {"config.yaml": halve},
        dict.fromkeys(["summary.json", "config.yaml"], Path.unlink),
    ],
    ids=" ".join,
)
def test_what_a_finished_run_has_lost_is_made_again(damages, home, finished, capsys):
    for name, damage in damages.items():
        damage(finished / name)
    summary = train(compose_settings([f"run_dir={finished}", f"data.root={home}/photos", "train.device=cpu"]))
    warnings = capsys.readouterr().err
    assert_same_run(home / "done", finished)
    expected = read_summary(home / "done")
    of_the_copy = dict.fromkeys(["restarts", "root", "changes"])
    assert summary | of_the_copy == expected | of_the_copy
    for name in damages:
        assert name in warnings and (finished / name).stat().st_size > 0.9 * (home / "done" / name).stat().st_size
    photo_run(home)
    output = capsys.readouterr()
    assert "nothing to do" in output.out and "has lost" not in output.err


def test_a_finished_run_leaves_an_edited_table_and_says_what_it_cannot_make_again(home, finished, capsys):
    (finished / "clusters.csv").write_text("edited")
    lines = (finished / "metrics.jsonl").read_text().splitlines(keepends=True)
    (finished / "metrics.jsonl").write_text("".join(lines[:-1]))
    photo_run(home)
    output = capsys.readouterr()
    assert "clusters.csv has changed since" in output.out and f"has lost 1 of its {len(lines)} lines" in output.err
    shutil.rmtree(finished / "checkpoints")
    (finished / "report.html").unlink()
    assert photo_run(home)["status"] == "done"
    assert "has lost report.html, and has no checkpoint" in capsys.readouterr().err
    assert (finished / "clusters.csv").read_text() == "edited"


def test_edits_of_the_stored_config_and_of_the_metrics_are_reported_and_kept(home, capsys):
    config = home / "run/config.yaml"
    config.write_text(config.read_text().replace("lr: 0.05", "lr: 0.02"))
    metrics = home / "run/metrics.jsonl"
    lines = metrics.read_text().splitlines(keepends=True)
    changed = "".join([*lines[:2], '{"note": "mine"}\n', *lines[3:]])
    metrics.write_text(changed)
    summary = train(compose_settings([f"run_dir={home}/run", "train.device=cpu"]))
    warnings = capsys.readouterr().err
    assert "has been edited: optim.lr was 0.05 and is now 0.02" in warnings and "has lost 1 of its 5 lines" in warnings
    assert summary["changes"] == [{"step": 5, "key": "optim.lr", "was": 0.05, "now": 0.02}]
    assert (home / "run/metrics.kept-1.jsonl").read_text() == changed
    assert logged(home / "run", "step") == [1, 2, *range(4, 13)]


def test_training_goes_on_while_the_logs_have_no_room_and_they_catch_up(home, monkeypatch, capsys):
    shutil.rmtree(home / "run")
    append = log_files.append_whole
    replace = ResultFolder.write_json

    def fill():
        monkeypatch.setattr(log_files, "append_whole", lambda path, content: append(Path("/dev/full"), content))
        monkeypatch.setattr(ResultFolder, "write_json", no_space)

    def free():
        monkeypatch.setattr(log_files, "append_whole", append)
        monkeypatch.setattr(ResultFolder, "write_json", replace)

    after_steps(monkeypatch, {1: fill, 8: free})
    photo_run(home)
    warnings = capsys.readouterr().err
    assert warnings.count("logging failed, and training goes on") == warnings.count("summary was not updated") == 1
    assert "No space left on device: '/dev/full'" in warnings
    assert_same_run(home / "done", home / "run")
    events = EventAccumulator(str(home / "run/tensorboard"), size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("train/loss")] == list(range(1, 13))


def test_a_run_needs_neither_chmod_nor_a_folders_fsync_nor_its_pictures(home, monkeypatch, capsys):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    fsync = os.fsync
    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fsync", lambda file: refuse() if Path(f"/proc/self/fd/{file}").is_dir() else fsync(file))
    monkeypatch.setattr(loggers, "cluster_gallery", lambda _: 1 / 0)
    assert photo_run(home)["status"] == "done"
    assert "logging failed, and training goes on: ZeroDivisionError" in capsys.readouterr().err
    assert Checkpoints(home / "run").steps() == [12, 5]
    assert_same_run(home / "done", home / "run")
