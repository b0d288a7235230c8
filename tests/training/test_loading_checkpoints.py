"""A checkpoint goes from rank 0's disk into place in small pieces, and only if it is whole."""

import ctypes
import os
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest
import torch

from commands import assert_same_run
from equipart import cli
from equipart.distributed import get_rank
from equipart.models.saved_names import from_saved_names, to_saved_names
from equipart.storage import unread_tensor
from equipart.storage.tensor_file import DamagedFile
from equipart.storage.unread_tensor import UnreadTensor
from equipart.training.checkpoints import Checkpoints
from fresh_ranks import results, run_fresh
from small_runs import small_overrides, small_run, write_patterns

M_MMAP_THRESHOLD = -3
WIDE = "encoder.widths=[696,696,696,696,696]", "encoder.strides=[2,2,2,2,2]", "encoder.grid=1", "optim.name=adamw"


def status_bytes(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def save(run_dir, step, state):
    checkpoints = Checkpoints(run_dir)
    checkpoints.save(step, state, encoder=None, metrics_lines=0)
    checkpoints.wait()
    return max(checkpoints.folder.iterdir())


def flip_last_bit(path):
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_resume_on_two_ranks_peaks_no_higher_than_a_start(tmp_path):
    def train(steps):
        # Have glibc return large blocks. If it keeps them, even two starts differ by more than the limit.
        os.environ["MALLOC_TRIM_THRESHOLD_"] = "0"
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
        overrides = small_overrides(tmp_path, tmp_path / "run", *WIDE, "train.batch_size=4", f"train.max_steps={steps}")
        sys.argv = ["equipart", "train", *overrides]
        with pytest.raises(SystemExit, check=lambda ending: not ending.code):
            cli.main()
        return status_bytes("VmHWM")

    write_patterns(tmp_path, 8)
    started, resumed = (results(run_fresh(lambda steps=steps: train(steps), 2)) for steps in (1, 2))
    size = (tmp_path / "run/checkpoints/step_00000002.safetensors").stat().st_size
    shutil.rmtree(tmp_path / "run")
    assert size > 199 * 2**20
    assert max(second - first for first, second in zip(started, resumed, strict=True)) < size / 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_checkpoint_that_is_one_large_tensor_needs_no_room_beside_it(ranks, tmp_path):
    def load():
        bank = torch.ones(2, 2**24)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = status_bytes("VmRSS")
        bank.copy_(Checkpoints(tmp_path).load_newest().state["bank"])
        return (status_bytes("VmHWM") - before) / bank.nbytes, bank[:, -1].tolist()

    path = save(tmp_path, 1, {"bank": torch.tensor([[2.0], [3.0]]).expand(2, 2**24)})
    for growth, values in ranks(2).run(load):
        assert growth < 0.25 and values == [2, 3]
    path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["optim.name=adamw", "optim._target_=torch.optim.Adamax"])
def test_a_host_without_the_files_resumes_from_the_older_checkpoint_if_the_newest_is_damaged(
    ranks, tmp_path, optimizer
):
    def run(run_dir, *overrides):
        (tmp_path / f"host{get_rank()}").mkdir(exist_ok=True)
        with chdir(tmp_path / f"host{get_rank()}"), mock.patch.object(unread_tensor, "_PIECE_BYTES", 256):
            small_run(tmp_path, run_dir, optimizer, "train.epochs=2", "train.checkpoint_every=2", *overrides)

    write_patterns(tmp_path, 26)
    ranks(2).run(run, "whole")
    ranks(2).run(run, "parts", "train.max_steps=3")
    flip_last_bit(tmp_path / "host0/parts/checkpoints/step_00000003.safetensors")
    ranks(2).run(run, "parts")
    assert_same_run(tmp_path / "host0/whole", tmp_path / "host0/parts")
    assert (tmp_path / "host0/parts/checkpoints/damaged-1_step_00000003.safetensors").exists()
    assert not list(tmp_path.glob("host1/*/checkpoints"))


def test_a_checkpoint_may_be_deleted_while_it_is_loaded_but_a_change_is_an_error_on_all_ranks(ranks, tmp_path):
    def load():
        state = Checkpoints(tmp_path).load_newest().state
        if get_rank() == 0:
            flip_last_bit(path)
            path.unlink()
        with pytest.raises(DamagedFile, match="changed while it was read"):
            state["last"].clone()
        return state["first"].tolist()

    path = save(tmp_path, 1, {"first": torch.arange(3.0), "last": torch.ones(3)})
    assert ranks(2).run(load) == [[0, 1, 2]] * 2


@pytest.mark.slow
def test_tensors_that_transformers_only_renames_stay_unread():
    import transformers

    with torch.device("meta"):
        model = transformers.Dinov2Model(transformers.Dinov2Config(num_hidden_layers=1))
    saved = to_saved_names(model, model.state_dict())
    state = from_saved_names(model, {name: UnreadTensor(each.shape, each.dtype) for name, each in saved.items()})
    assert state.keys() == model.state_dict().keys()
    assert {type(tensor) for tensor in state.values()} == {UnreadTensor}
