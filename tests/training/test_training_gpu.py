import pytest
import torch

from equipart.training import compose_settings
from equipart.training.run import Run
from equipart.training.step import Trainer
from small_runs import METHODS, logged, small_overrides, small_run, write_patterns

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", METHODS)
def test_the_gpu_takes_the_steps_of_the_cpu(tmp_path, method):
    data = write_patterns(tmp_path)
    for device in ("cpu", "cuda"):
        small_run(data, tmp_path / device, "train.precision=fp64", f"train.device={device}", method=method)
    assert logged(tmp_path / "cuda") == pytest.approx(logged(tmp_path / "cpu"), abs=1e-6)


@pytest.mark.parametrize("optimizer", ["lars", "adamw"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns_and_continues(tmp_path, precision, optimizer):
    data, options = write_patterns(tmp_path), [f"train.precision={precision}", "train.device=cuda", "train.epochs=12"]
    options += [f"optim.name={optimizer}", "optim.trust=0.02", *["optim.lr=10"] * (optimizer == "lars")]
    small_run(data, tmp_path / "run", *options, "train.max_steps=22")
    summary = small_run(data, tmp_path / "run", *options)
    losses = logged(tmp_path / "run")
    assert summary["status"] == "done"
    assert sum(losses[-10:]) < sum(losses[:10])


@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_gpu(tmp_path, method):
    options = ["train.device=cuda", "optim.name=lars", "optim.grad_clip=1", "train.precision=fp16"]
    settings = compose_settings(small_overrides(write_patterns(tmp_path), tmp_path, *options, method=method))
    with Run(settings, settings.data(), torch.device("cuda", 0)) as run:
        trainer, batches = Trainer(run), run.batches.from_step(0)
        trainer.start_epoch(0)
        for step in range(10):  # into the epochs that use the queue
            trainer.train_step(step, next(batches))
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = trainer.train_step(10, next(batches))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
