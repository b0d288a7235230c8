"""Whose files a run's folder holds, and whether a finished run still has its results."""

from pathlib import Path
from typing import Any

from equipart.clusters.writer import RESULT_FILES, STAGED_FILES
from equipart.common.console import say, warn
from equipart.common.ownership import adopt, is_own, was_written
from equipart.common.run_files import (
    BASELINE_FILE,
    CONFIG_FILE,
    MODEL_FILE,
    SUMMARY_FILE,
    has_checkpoint,
    lost_results,
    read_summary,
)
from equipart.common.staging import check_staging_is_ours
from equipart.common.tensor_file import load_tensors, stored_kind
from equipart.errors import InputError
from equipart.models.encoder import ENCODER_FILE
from equipart.training.checkpoints import Checkpoints
from equipart.training.image_record import RECORD_FILE
from equipart.training.log_files import METRICS_FILE, TENSORBOARD_FOLDER, warn_of_lost_lines

_KINDS = {MODEL_FILE: "cluster model", ENCODER_FILE: "encoder", BASELINE_FILE: "baseline"}
_RUN_FILES = (
    CONFIG_FILE,
    METRICS_FILE,
    RECORD_FILE,
    *RESULT_FILES,
    *_KINDS,
    f"{TENSORBOARD_FOLDER}/projector_config.pbtxt",
)


def check_staging(run_dir: Path) -> None:
    check_staging_is_ours(run_dir, STAGED_FILES)


def check_new_run(run_dir: Path, summary: dict[str, Any]) -> None:
    """Refuse to start from step 0 where that would lose something. `summary` is that of an earlier attempt."""
    has_begun = bool(summary) or is_own(run_dir / CONFIG_FILE)
    found = [name for name in _RUN_FILES if (run_dir / name).exists()]
    if found and not has_begun:
        raise InputError(f"{run_dir} holds files that a run would overwrite: {', '.join(found)}; use another run_dir")
    step = summary.get("step")
    if step and summary.get("status") in ("stopped", "collapsed"):
        raise InputError(f"{run_dir} has lost its checkpoint of step {step}; restore it, or use a new run_dir")
    if not summary and (run_dir / ENCODER_FILE).exists():
        raise InputError(f"{run_dir} holds a trained encoder, but no {SUMMARY_FILE} or checkpoint; use a new run_dir")
    if step:
        warn(f"{run_dir} ended at step {step} with no checkpoint, so it starts again")


def adopt_early_files(run_dir: Path) -> None:
    """A run may have no record of its files. These show whose they are, while a table may have been edited."""
    if was_written(run_dir / SUMMARY_FILE):
        return
    adopt(run_dir / CONFIG_FILE)
    for name, kind in _KINDS.items():
        if stored_kind(run_dir / name) == kind:
            adopt(run_dir / name)
    if read_summary(run_dir, strict=False):
        adopt(run_dir / SUMMARY_FILE)


def has_whole_results(run_dir: Path) -> bool:
    """False if a finished run has lost some of its results, and can make them again."""
    lost = lost_results(run_dir)
    lost += [name for name in (MODEL_FILE, ENCODER_FILE) if name not in lost and _is_damaged(run_dir / name)]
    if not lost:
        warn_of_lost_lines(run_dir / METRICS_FILE, Checkpoints(run_dir).newest_header().get("metrics_lines", 0))
        for path in (run_dir / name for name in RESULT_FILES):
            if was_written(path) and not is_own(path):
                say(f"{path} has changed since the run wrote it; to have it made again, move it away")
        return True
    if not has_checkpoint(run_dir):
        warn(f"{run_dir} has lost {', '.join(lost)}, and has no checkpoint to make its results again from")
        return True
    warn(f"{run_dir} has lost {', '.join(lost)}, so its results are made again from the checkpoint")
    return False


def _is_damaged(path: Path) -> bool:
    try:
        load_tensors(path, _KINDS[path.name])
    except InputError:
        return True
    return False
