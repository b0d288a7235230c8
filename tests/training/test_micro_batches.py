import pytest
import torch

from equipart.training import compose_settings
from equipart.training.run import Run
from equipart.training.step import Trainer
from small_runs import last_state, logged, small_overrides, small_run, write_patterns

NO_BATCH_NORM = "+encoder._target_=custom_parts.Unnormalized", "method.head_batch_norm=false", "train.precision=fp64"
PLAIN = *NO_BATCH_NORM, "optim.name=sgd", "optim.lr=1", "train.max_steps=6"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A run of whole batches, with its data in the folder above."""
    data = write_patterns(tmp_path_factory.mktemp("data"))
    small_run(data, data / "whole", *PLAIN, method="dino")
    return data / "whole"


@pytest.mark.slow
@pytest.mark.parametrize(("size", "piece"), [(1, 4), (3, 2), (3, 5)])
def test_without_batch_norm_pieces_equal_the_whole_batch(ranks, whole, tmp_path, size, piece):
    ranks(size).run(small_run, whole.parent, tmp_path, *PLAIN, f"train.micro_batch_size={piece}", method="dino")
    assert logged(tmp_path) == pytest.approx(logged(whole), abs=1e-9)
    torch.testing.assert_close(last_state(tmp_path), last_state(whole), atol=1e-8, rtol=0)


def one_step(tmp_path, *options, prepare):
    """Two pieces and one size of view, so that the encoder runs twice in each pass."""
    options = "train.micro_batch_size=7", "views.small.count=0", *options
    settings = compose_settings(small_overrides(write_patterns(tmp_path), tmp_path, *options, method="dino"))
    with Run(settings, settings.data(), torch.device("cpu")) as run:
        prepare(run.method.student)
        Trainer(run).train_step(0, next(run.batches.from_step(0)))
    return run.method.student


def test_the_second_pass_replays_views_and_dropout(tmp_path):
    seen = []
    one_step(
        tmp_path,
        *NO_BATCH_NORM,
        "+encoder.dropout=0.5",
        prepare=lambda student: student.encoder.register_forward_hook(lambda *args: seen.append(args[2].detach())),
    )
    assert len(seen) == 4
    assert (seen[0] == 0).any()
    torch.testing.assert_close(seen[:2], seen[2:], atol=0, rtol=0)


def test_running_statistics_take_in_each_piece_once(tmp_path):
    means = []

    def watch(student):
        student.encoder.backbone[0].register_forward_hook(lambda *args: means.append(args[2].detach().mean((0, 2, 3))))

    layer = one_step(tmp_path, prepare=watch).encoder.backbone[1]
    torch.testing.assert_close(layer.running_mean, 0.9 * 0.1 * means[0] + 0.1 * means[1])
