"""Under the real torchrun."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import TRAIN, assert_same_run, equipart, started, wait_for
from equipart.storage.records import read_summary
from equipart.storage.tensor_file import load_tensors
from scripted import cue, scripted
from small_runs import small_overrides, write_patterns

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]

# Runs as a rank's first module, so that rank 1 comes back late from a restart.
LATE = """import os, time
if os.environ.get("RANK") == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    time.sleep(2)
"""


def processes_naming(path):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [file.parent.name] * (os.fsencode(path) in file.read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
def test_a_restart_keeps_the_folder_and_sigterm_leaves_one_checkpoint_and_no_process(tmp_path):
    photos, cues = tmp_path / "photos", tmp_path / "cues"
    photos.mkdir()
    for number, pixels in enumerate(np.load(write_patterns(tmp_path) / "train.npz")["images"]):
        Image.fromarray(pixels).save(photos / f"{number}.png")
    (tmp_path / "late").mkdir()
    (tmp_path / "late/sitecustomize.py").write_text(LATE)

    def overrides(run_dir, workers):
        saving = ["train.checkpoint_every=5", "train.keep_checkpoints=1", f"train.workers={workers}"]
        return small_overrides(photos, run_dir, *scripted(cues), *saving, kind="folder")

    cue(cues, "SIGKILL", step=8, rank=1)
    waiting = cue(cues, "await_signal", step=13)
    with started(
        *TORCHRUN, "--max-restarts=2", TRAIN, *overrides("null", 2), cwd=tmp_path, first=tmp_path / "late"
    ) as job:
        wait_for(waiting.exists, while_alive=job)
        assert len(processes_naming(photos)) == 1 + 2 * (1 + 2)  # torchrun, and the ranks with their workers
        job.send_signal(signal.SIGTERM)
        job.wait(120)
    assert not processes_naming(photos)
    assert "from step 5" in job.output.read_text()
    (run_dir,) = (tmp_path / "runs").iterdir()
    summary = read_summary(run_dir)
    assert (summary["status"], summary["stopped_by"], summary["restarts"]) == ("stopped", "SIGTERM", 1)
    (checkpoint,) = (run_dir / "checkpoints").iterdir()
    assert load_tensors(checkpoint, "checkpoint")[1]["step"] == summary["step"] == 14

    for folder in (run_dir, tmp_path / "twin"):
        equipart("train", *overrides(folder, 0), ranks=2)
    assert_same_run(tmp_path / "twin", run_dir)
