"""Sharding and activation checkpointing save memory, and change neither the steps nor the files."""

import warnings
from unittest import mock

import pytest
import timm
import torch
import torchvision
import transformers
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

from equipart.distributed.shards import gather_whole, is_sharded, local_part
from equipart.errors import InputError
from equipart.models import load_encoder
from equipart.models.layers import find_blocks
from equipart.training import compose_settings, train
from equipart.training.run import Run
from equipart.training.step import Trainer
from small_runs import assert_same_steps, last_state, logged, small_overrides, small_run, write_patterns

pytestmark = pytest.mark.slow

SHORT = "train.precision=fp64", "train.epochs=2"
SHARD = "parallel.shard=true"
RECOMPUTE = "train.activation_checkpointing=true"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"), 27)


@pytest.mark.parametrize(
    ("method", "size", "options"),
    [
        ("swav", 3, ["optim.name=lars", "optim.exempt_biases_and_norms=false", "eval.every=1"]),
        ("deepcluster", 2, ["optim.name=muon", "optim.frozen_fraction=0.3"]),
        ("propos", 2, ["optim.name=adamw", "optim.grad_clip=0.01"]),
    ],
)
def test_a_sharded_run_equals_one_process_and_resumes_without_sharding_and_back(
    ranks, data, tmp_path, method, size, options
):
    expected = small_run(data, tmp_path / "one", *SHORT, *options, method=method)
    arguments = data, tmp_path / "parts", *SHORT, *options
    ranks(size).run(small_run, *arguments, SHARD, RECOMPUTE, "train.max_steps=1", method=method)
    small_run(*arguments, "parallel.shard=false", "train.max_steps=2", method=method)
    summary, *_ = ranks(size).run(small_run, *arguments, SHARD, method=method)

    assert_same_steps(tmp_path / "parts", tmp_path / "one")
    assert logged(tmp_path / "parts", "gradient_norm") == pytest.approx(logged(tmp_path / "one", "gradient_norm"))
    assert (summary["knn"], summary["nmi"]) == pytest.approx((expected["knn"], expected["nmi"]))
    torch.testing.assert_close(*(load_encoder(tmp_path / name).state_dict() for name in ("parts", "one")))


def test_a_step_that_overflows_on_one_ranks_rows_is_skipped_by_all(ranks, data, tmp_path):
    def overflow():
        with open_run(data, tmp_path, "train.precision=fp16", SHARD) as run:
            before = [local_part(weight).clone() for weight in run.method.parameters()]
            for weight in run.method.parameters():
                weight.grad = torch.ones_like(weight)
            if torch.distributed.get_rank() == 1:
                local_part(run.method.student.head[0].weight.grad)[0] = torch.inf
            scale = run.optimizer.scaler.scale(torch.ones(()))
            assert not run.optimizer.step(0)
            assert run.optimizer.scaler.get_scale() == scale / 2
            torch.testing.assert_close([local_part(weight) for weight in run.method.parameters()], before)

    ranks(2).run(overflow)


def open_run(data, run_dir, *options, method="swav"):
    settings = compose_settings(small_overrides(data, run_dir, *options, method=method))
    return Run(settings, settings.data(), torch.device("cpu"))


def bytes_after_a_step(data, run_dir, *options):
    """Those that this rank keeps between steps, and those that the forward pass saves for the backward pass."""
    saved = []

    def count(tensor):
        saved.append(tensor.nbytes)
        return tensor

    sizes = "encoder.embed_dim=48", "method.prototypes=7", "optim.name=adamw"
    with open_run(data, run_dir, *sizes, *options, method="dinov2") as run:
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            Trainer(run).train_step(0, next(run.batches.from_step(0)))
        tensors = [*run.method.parameters(), *run.optimizer.state_dict().values()]
        return sum(local_part(tensor).untyped_storage().nbytes() for tensor in tensors), sum(saved)


def test_a_sharded_transformer_gives_no_views_for_torch_to_warn_of(ranks, data, tmp_path):
    def step():
        with warnings.catch_warnings(), open_run(data, tmp_path, SHARD, method="dinov2") as run:
            warnings.filterwarnings("error", "FSDP2-wrapped")
            Trainer(run).train_step(0, next(run.batches.from_step(0)))
            encoder = run.method.student.encoder
            return encoder(torch.zeros(2, len(encoder.preprocessing.mean), 8, 8))._base is None

    assert ranks(2).run(step) == [True, True]


@pytest.mark.parametrize("micro_batch", ["null", 7])
def test_a_step_gathers_each_matrix_once_in_bf16_and_has_the_gradients_of_an_unsharded_one(
    ranks, data, tmp_path, micro_batch
):
    def take_step(*options):
        options += "train.precision=bf16", f"train.micro_batch_size={micro_batch}", "method.freeze_epochs=0"
        with open_run(data, tmp_path, *options, "optim.name=sgd", method="dinov2") as run:
            with mock.patch.object(_fsdp_collectives.DefaultAllGather, "__call__", autospec=True) as gather:
                gather.side_effect = all_gather
                loss = Trainer(run).train_step(0, next(run.batches.from_step(0)))
            gathered = [call.kwargs["output_tensor"] for call in gather.call_args_list]
            matrices = sum(weight.numel() for weight in run.method.parameters() if is_sharded(weight))
            run.method.student.head(torch.ones(2, 12))  # as a method's loss may call it
            run.method.student.forward_patches([torch.ones(1, 2, 3, 8, 8)])
            state = run.optimizer.state_dict()
            gradients = {name: gather_whole(state[name]) for name in state if name.startswith("momentum_buffer")}
        return loss, gradients, [(each.dtype, each.numel()) for each in gathered], matrices

    all_gather = _fsdp_collectives.DefaultAllGather.__call__
    (expected_loss, expected, *_), _ = ranks(2).run(take_step)
    (loss, gradients, gathered, matrices), _ = ranks(2).run(take_step, SHARD, RECOMPUTE)
    assert [dtype for dtype, _ in gathered] == [torch.bfloat16] * 2 * (
        2 + 2
    )  # two networks: blocks, the rest, the head
    assert sum(count for _, count in gathered) == matrices
    assert loss == expected_loss
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).norm() <= 0.02 * gradient.norm(), name


def test_a_matrix_that_autocast_would_not_convert_is_not_gathered_in_bf16(ranks, data, tmp_path):
    def take_step(*options):
        options += "train.precision=bf16", "method._target_=custom_parts.WeightNormSwAV"
        with open_run(data, tmp_path, *options) as run:
            return Trainer(run).train_step(0, next(run.batches.from_step(0)))

    assert ranks(2).run(take_step, SHARD) == ranks(2).run(take_step)


def test_sharding_halves_the_state_and_recomputation_saves_activations(ranks, data, tmp_path):
    plain = ranks(2).run(bytes_after_a_step, data, tmp_path)
    lean = ranks(2).run(bytes_after_a_step, data, tmp_path, SHARD, RECOMPUTE)
    for (state, activations), (lean_state, lean_activations) in zip(plain, lean, strict=True):
        assert lean_state < 0.55 * state
        assert lean_activations < 0.4 * activations


@pytest.mark.parametrize("micro_batch", ["null", 7])
def test_recomputation_repeats_dropout_and_leaves_batch_norm_alone(data, tmp_path, micro_batch):
    encoder = ["encoder=vit_mini", "encoder.name=timm:test_resnet", "+encoder.drop_path_rate=0.5"]
    encoder += [f"~encoder.{key}" for key in ("img_size", "patch_size", "embed_dim", "depth", "num_heads")]
    for name, recomputes in [("plain", False), ("recomputed", True)]:
        overrides = small_overrides(data, tmp_path / name, "train.epochs=1", f"train.micro_batch_size={micro_batch}")
        overrides = [override for override in overrides if not override.startswith("encoder.")]
        train(compose_settings([*overrides, *encoder, f"train.activation_checkpointing={recomputes}"]))
    torch.testing.assert_close(last_state(tmp_path / "recomputed"), last_state(tmp_path / "plain"), atol=0, rtol=0)


def test_the_blocks_of_common_networks_are_found():
    with torch.device("meta"):
        expected = {
            torchvision.models.resnet18(): ["BasicBlock"] * 8,
            torchvision.models.efficientnet_b0(): ["MBConv"] * 16,
            timm.create_model("convnext_atto"): ["ConvNeXtBlock"] * 12,
            transformers.Dinov2Model(transformers.Dinov2Config(num_hidden_layers=2)): ["Dinov2Layer"] * 2,
        }
    for network, names in expected.items():
        assert [type(block).__name__ for block in find_blocks(network)] == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("parallel.spatial=2", "cannot be combined with parallel.spatial"),
        ("train.compile=true train.cuda_graphs=true", "cannot be combined with train.cuda_graphs"),
        ("optim._target_=torch.optim.RMSprop", "needs a built-in optimiser"),
    ],
)
def test_what_cannot_be_sharded_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        compose_settings([SHARD, *options.split()])
