"""What reaches a terminal or a log, and how a program silences it."""

import logging
import sys

import pytest

from equipart.clusters import cluster, export, predict
from equipart.common import console
from equipart.common.console import ProgressDisplay
from small_runs import small_run, write_patterns


@pytest.fixture
def logger():
    logger = logging.getLogger("equipart")
    yield logger
    logger.setLevel(logging.INFO)


@pytest.fixture
def terminal(monkeypatch):
    """Call it in the test, once pytest has put its own streams in place."""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    return lambda: monkeypatch.setattr(sys.stdout, "isatty", lambda: True, raising=False)


@pytest.mark.slow
def test_the_loggers_level_silences_every_library_call(tmp_path, capfd, logger, terminal):
    terminal()
    small_run(write_patterns(tmp_path), tmp_path / "run", "train.epochs=1")
    out, err = capfd.readouterr()
    assert "report.html" in out and "step 5/5" in out
    assert "warning: optim.warmup_epochs" in err  # The run is too short for its warm-up.

    logger.setLevel(logging.WARNING)
    console.say("a message")
    console.warn("a warning")
    assert capfd.readouterr() == ("", "warning: a warning\n")

    logger.setLevel(logging.ERROR)
    data = tmp_path / "train.npz"
    small_run(tmp_path, tmp_path / "quiet", "train.epochs=1")
    cluster(data, [2, 3], tmp_path / "out", encoder=tmp_path / "quiet")
    predict(tmp_path / "out", data, tmp_path / "new.csv")
    export(tmp_path / "quiet")
    assert capfd.readouterr() == ("", "")


def test_a_log_gets_a_line_every_ten_seconds_and_none_for_a_short_task(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    with ProgressDisplay("image", 9) as counted, ProgressDisplay("found:") as open_ended:
        for count in range(1, 10):
            clock[0] += 4
            counted.update(count, "fast")
        open_ended.update(12_000)
        with ProgressDisplay("short", 1) as short:
            short.update(1)
    assert capsys.readouterr().out.splitlines() == [*(f"image {n}/9  fast" for n in (3, 6, 9)), "found: 12,000"]


def test_a_terminal_gets_nested_bars(capsys, terminal, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_DRAWS", 0)
    terminal()
    with ProgressDisplay("step", 9, delay=0) as outer:
        outer.update(4, "loss [bold] 1.5")
        with ProgressDisplay("image", 5, delay=0):
            screen = capsys.readouterr().out
    assert "step 4/9  loss [bold] 1.5" in screen and "image 0/5" in screen
