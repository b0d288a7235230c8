"""The commands `train` and `eval`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from equipart.common.allocator import keep_freed_memory, lasting_imports
from equipart.errors import InputError, memory_advice, one_line_errors


def train(context: typer.Context) -> None:
    """Train an encoder and cluster its images. Takes the overrides of train.py; --help lists them."""
    sys.argv[1:] = context.args
    train_main()


def evaluate(
    run_dir: Annotated[
        str,
        typer.Argument(
            metavar="RUN_OR_ENCODER",
            help="A run, finished or not; a sweep, or any folder of runs; or with --data, an encoder as for cluster.",
        ),
    ],
    data_root: Annotated[str | None, typer.Option(help="Where the run's data is, if it has moved.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    data: Annotated[str | None, typer.Option(help="Labelled images to score on, in place of the run's own.")] = None,
    split: Annotated[str | None, typer.Option(help="train, val or test. By default test, if there is one.")] = None,
    out: Annotated[Path | None, typer.Option(help="The JSON file to write. By default, named for the data.")] = None,
    size: Annotated[int | None, typer.Option(min=1, max=8192, help="The image size for a published encoder.")] = None,
) -> None:
    """Score a run, a sweep or an encoder against labels: matched accuracy, NMI, AMI, ARI, kNN and a linear probe."""
    with lasting_imports():
        from equipart.distributed import destroy_process_group
        from equipart.launch.sweep.evaluate import evaluate_sweep, holds_runs
        from equipart.training.evaluate import evaluate as evaluate_run

    # A stored run's settings cannot be changed here, so advice on them would not help.
    with memory_advice("use more ranks under torchrun, or leave a small GPU out with --device cpu", overrule=True):
        if not holds_runs(folder := Path(run_dir).expanduser()):
            evaluate_run(run_dir, data=data, split=split, out=out, size=size, data_root=data_root, device=device)
        elif out is not None or size is not None:
            raise InputError(
                f"--out and --size are not for a sweep; `equipart status {run_dir} --csv` prints its scores"
            )
        else:
            evaluate_sweep(folder, data=data, split=split, data_root=data_root, device=device)
    destroy_process_group()


def train_main() -> None:
    """The entry point of `train.py`."""
    with lasting_imports():
        from equipart.launch.sagemaker import start_sagemaker_ranks

    with one_line_errors():
        start_sagemaker_ranks()
    keep_freed_memory()
    with lasting_imports():
        from equipart.cli.hydra_main import main as hydra_main

    hydra_main()
