"""Each setting of the update, and of speed, does what the docs say, as seen in a run's own files."""

import math
import shutil
from functools import cache

import pytest
import torch
from torch._dynamo.utils import counters

from small_runs import last_state, logged, small_run, write_patterns

pytestmark = pytest.mark.slow

PLAIN_SGD = [
    *("optim.name=sgd", "optim.momentum=0.0001", "optim.warmup_epochs=0", "optim.final_lr_fraction=1"),
    *("optim.weight_decay=0", "train.precision=fp64"),
]
LR = 0.05 * 13 / 256
ENCODER, HEAD = "method.student.encoder.", "method.student.head."


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"))


def weights(run_dir, prefix):
    """The matrices under `prefix`, as one vector."""
    state = last_state(run_dir)
    return torch.cat(
        [state[name].flatten() for name in sorted(state) if name.startswith(prefix) and state[name].ndim > 1]
    )


@pytest.fixture(scope="module")
def first_step(data, tmp_path_factory):
    """What the first step of plain SGD changes in the encoder and in the head, and its gradient's norm."""

    def run(*options):
        run_dir = tmp_path_factory.mktemp("run")
        small_run(data, run_dir, *PLAIN_SGD, "train.max_steps=1", *options)
        return run_dir

    start = run("optim.lr=0")

    @cache
    def changes(*options):
        end = run(*options)
        encoder, head = (weights(end, prefix) - weights(start, prefix) for prefix in (ENCODER, HEAD))
        assert head.norm() > 0
        return encoder, head, logged(end, "gradient_norm")[0]

    return changes


def test_grad_clip_scales_a_long_gradient_down_and_leaves_a_short_one(first_step):
    encoder, head, norm = first_step()
    for limit, factor in [(norm / 4, 0.25), (2 * norm, 1)]:
        clipped = first_step(f"optim.grad_clip={limit}")
        torch.testing.assert_close(clipped, (factor * encoder, factor * head, norm), rtol=1e-4, atol=1e-14)


@pytest.mark.parametrize("factor", [0, 0.1])
def test_encoder_lr_factor_scales_the_encoders_step_alone(first_step, factor):
    encoder, head, norm = first_step()
    assert encoder.norm() > 0
    scaled = first_step(f"optim.encoder_lr_factor={factor}")
    torch.testing.assert_close(scaled, (factor * encoder, head, norm), rtol=1e-6, atol=1e-14)


def test_layer_decay_slows_each_block_by_its_distance_from_the_output(data, tmp_path):
    options = *PLAIN_SGD, "train.max_steps=1", "+encoder._target_=custom_parts.Blocks"
    states = {}
    for name, option in {"start": "optim.lr=0", "plain": "seed=0", "decayed": "optim.layer_decay=0.5"}.items():
        small_run(data, tmp_path / name, *options, option)
        states[name] = last_state(tmp_path / name)
    factors = {"stem": 1 / 8, "blocks.0": 1 / 4, "blocks.1": 1 / 2, "last": 1}
    factors = {f"{ENCODER}backbone.{layer}": factor for layer, factor in factors.items()} | {f"{HEAD}0": 1}
    for layer, factor in factors.items():
        start, plain, decayed = (state[f"{layer}.weight"] for state in states.values())
        assert (plain - start).norm() > 0
        torch.testing.assert_close(decayed - start, factor * (plain - start), rtol=1e-6, atol=1e-14)


@pytest.mark.parametrize(("schedule", "rates"), [("constant", [1] * 5), ("linear", [1, 0.9, 0.8, 0.7, 0.6])])
def test_the_schedule_follows_the_warm_up(data, tmp_path, schedule, rates):
    small_run(data, tmp_path, "train.epochs=2", "optim.final_lr_fraction=0.5", f"optim.schedule={schedule}")
    assert logged(tmp_path, "lr") == pytest.approx([LR * rate for rate in [0.2, 0.4, 0.6, 0.8, 1, *rates]])


def test_betas_set_both_of_adamws_averages(data, tmp_path):
    small_run(data, tmp_path, "train.max_steps=1", "train.precision=fp64", "optim.betas=[0.5,0.75]")
    state = last_state(tmp_path)
    first, second = (state[f"optimizer.{key}.student.head.0.weight"] for key in ("exp_avg", "exp_avg_sq"))
    assert first.norm() > 0
    torch.testing.assert_close((first / 0.5).square(), second / 0.25)


def test_weight_decay_follows_a_cosine_and_spares_biases_and_norms(data, tmp_path):
    # With no gradient and no momentum, AdamW only decays.
    options = [*PLAIN_SGD, "optim.name=adamw", "method._target_=custom_parts.LosslessSwAV", "train.epochs=2"]
    small_run(data, tmp_path / "start", *options, "train.max_steps=1")
    for final in (None, 9.0):
        end = tmp_path / f"end_{final}"
        small_run(data, end, *options, "optim.weight_decay=1", f"optim.final_weight_decay={final or 'null'}")
        decays = [1 + ((final or 1) - 1) * (1 - math.cos(math.pi * step / 10)) / 2 for step in range(10)]
        shrinkage = math.prod(1 - LR * decay for decay in decays)
        torch.testing.assert_close(weights(end, HEAD), shrinkage * weights(tmp_path / "start", HEAD))
        assert torch.equal(last_state(end)[f"{HEAD}1.weight"], torch.ones(16, dtype=torch.float64))


@pytest.mark.parametrize("method", ["swav", "dino"])
def test_bf16_follows_fp32_with_float32_weights(data, tmp_path, method):
    for precision in ("bf16", "fp32"):
        small_run(data, tmp_path / precision, f"train.precision={precision}", "train.epochs=2", method=method)
    assert logged(tmp_path / "bf16") != logged(tmp_path / "fp32")
    assert logged(tmp_path / "bf16") == pytest.approx(logged(tmp_path / "fp32"), rel=0.05)
    assert weights(tmp_path / "bf16", ENCODER).dtype == torch.float32


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_a_compiled_run_takes_the_same_steps(data, tmp_path):
    # The sixth step has a short batch, which runs eagerly.
    options = "train.precision=fp64", "train.epochs=2", "train.drop_last=false"
    small_run(data, tmp_path / "eager", *options)
    counters.clear()
    small_run(data, tmp_path / "compiled", *options, "train.compile=true")
    assert counters["stats"]["unique_graphs"] == 1
    assert logged(tmp_path / "compiled") == pytest.approx(logged(tmp_path / "eager"), rel=1e-9)
    torch.testing.assert_close(last_state(tmp_path / "compiled"), last_state(tmp_path / "eager"))
