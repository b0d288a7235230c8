"""A ViT's run with masked patches does not depend on ranks, micro-batches or an interruption."""

import re
from pathlib import Path

import pytest
import torch

from equipart.errors import InputError
from equipart.methods import DINOv2
from equipart.training import compose_settings, train
from small_runs import TINY_VIT, assert_same_steps, last_state, logged, small_run, write_patterns

pytestmark = pytest.mark.slow

# Adam would hide a gradient that is wrong by a constant factor.
EXACT = "train.precision=fp64", "optim.name=sgd", "optim.lr=0.1", "train.epochs=2", "method.separate_head=true"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"), 27)


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    small_run(data, folder, *EXACT, method="dinov2")
    return folder


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, "train.micro_batch_size=4 parallel.shard=true"),
        (2, "train.activation_checkpointing=true"),
        (2, "train.micro_batch_size=5"),
        (2, "parallel.shard=true"),
        (3, ""),
        (3, "parallel.shard=true train.activation_checkpointing=true"),
        (3, "parallel.shard=true train.micro_batch_size=11"),  # The second micro-batch leaves a rank empty.
    ],
)
def test_ranks_shards_and_micro_batches_take_the_steps_of_one_process(ranks, data, reference, tmp_path, size, options):
    ranks(size).run(small_run, data, tmp_path, *EXACT, *options.split(), method="dinov2")
    assert_same_steps(tmp_path, reference)
    for term in ("loss/codes", "loss/patches", "loss/koleo"):
        assert logged(tmp_path, term) == pytest.approx(logged(reference, term), abs=1e-6)


def test_a_run_stopped_mid_epoch_resumes_bit_for_bit(data, tmp_path):
    options = "train.epochs=2", "method.head_warmup_epochs=1", "+encoder.drop_path_rate=0.3"
    small_run(data, tmp_path / "whole", *options, method="dinov2")
    small_run(data, tmp_path / "parts", *options, "train.max_steps=2", method="dinov2")
    warmed_up = last_state(tmp_path / "parts")
    small_run(data, tmp_path / "parts", *options, method="dinov2")
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    torch.testing.assert_close(last_state(tmp_path / "parts"), last_state(tmp_path / "whole"), atol=0, rtol=0)
    assert not warmed_up["method.student.encoder.masker.token"].any()
    assert last_state(tmp_path / "parts")["method.student.encoder.masker.token"].any()


def run_documented_method(folder, data, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        overrides = [f"hydra.searchpath=[file://{folder}]", "method=inpaint", *TINY_VIT, *EXACT[:3], "train.epochs=1"]
        overrides += ["views.large.size=8", "views.small.size=6", "train.batch_size=13", "train.log_every=1"]
        train(
            compose_settings(
                [*overrides, "preset=tiny", "data=arrays", f"data.root={data}", f"run_dir={folder / name}"]
            )
        )


def test_the_documented_method_with_patches_logs_its_term_on_any_number_of_ranks(ranks, data, tmp_path):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "inpainting.py").write_text("\n".join(block for block in blocks if "class PullAnd" in block))
    (tmp_path / "method").mkdir()
    (tmp_path / "method/inpaint.yaml").write_text("_target_: inpainting.PullAndInpaint")
    run_documented_method(tmp_path, data, "one")
    ranks(2).run(run_documented_method, tmp_path, data, "two")
    assert_same_steps(tmp_path / "two", tmp_path / "one")
    term = logged(tmp_path / "one", "loss/inpainting")
    assert len(term) == 2 and min(term) > 0
    assert logged(tmp_path / "two", "loss/inpainting") == pytest.approx(term, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("lr", 1, "the run itself logs lr"), ("mine", torch.ones(2), r"one number, but mine has the shape \[2\]")],
)
def test_a_figure_that_cannot_be_logged_is_refused(data, tmp_path, monkeypatch, name, value, message):
    monkeypatch.setattr(DINOv2, "after_step", lambda self, batch: self.log(name, value))
    with pytest.raises(InputError, match=message):
        small_run(data, tmp_path, method="dinov2")
