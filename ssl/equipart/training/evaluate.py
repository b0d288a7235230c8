"""`equipart eval`: scoring a stored run."""

from pathlib import Path
from typing import Any

from equipart.distributed import initialize, on_rank0
from equipart.errors import InputError
from equipart.files import write_json
from equipart.rank0 import load_source
from equipart.run_files import FORMAT_VERSION, read_config, read_summary
from equipart.terminal import format_scores, say
from equipart.training.assess import assess, scored_split
from equipart.training.checkpoints import Checkpoints
from equipart.training.config import to_settings
from equipart.training.run import Run
from equipart.training.stored import completed, stored_precision


def evaluate(run_dir: Path, *, data_root: Path | None = None, device: str = "auto") -> dict[str, Any]:
    """Score the run's newest checkpoint, on all ranks together, and store the result as `eval.json`."""
    config = completed(read_config(run_dir))
    config["run_dir"] = str(run_dir)
    read_summary(run_dir)  # Refuses a newer format.
    if data_root is not None:
        config["data"]["root"] = str(data_root)
    chosen = initialize(device=device)
    config["train"]["precision"] = stored_precision(config["train"]["precision"], chosen)
    if not (checkpoint := on_rank0(Checkpoints(run_dir).load_newest)):
        raise InputError(f"{run_dir} has no checkpoint to evaluate")
    settings, step = to_settings(config), checkpoint.step
    with Run(settings, load_source(settings.data), chosen, checkpoint) as run:
        if run.source.splits[scored_split(run)].labels is None:
            raise InputError(f"the data of {run_dir} has no labels to score against; summary.json has its health")
        assessment = assess(run, linear_probe=True)
    result = {"version": FORMAT_VERSION, "step": step, "split": assessment.scored_split, **assessment.scores}
    say(f"step {step}, {assessment.scored_split} split:  {format_scores(assessment.scores)}")
    if assessment.scored_split == "train":
        say("There is no test split, so kNN is leave-one-out, and the probe is scored on a held-out fifth.")
    on_rank0(lambda: write_json(run_dir / "eval.json", result))
    return result
