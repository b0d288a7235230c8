"""What a run says before its first step, and after its last."""

import re
import shlex
from pathlib import Path
from typing import Any

import torch.distributed as dist

from equipart.distributed import get_world_size
from equipart.terminal import format_scores, format_seconds, say, warn
from equipart.training.run import Run
from equipart_data import Crop

_SCORES = ("acc", "nmi", "ami", "ari", "knn", "linear")
_GEOMETRY = ("flip", "vflip", "rot90", "rotation", "shear", "shift", "elastic")
_COLOUR = ("jitter", "grey", "blur", "solarize")


def introduce(run: Run, run_dir: Path, start: int) -> None:
    timeline, encoder = run.timeline, run.method.student.encoder
    parameters = sum(weight.numel() for weight in encoder.parameters())
    splits = [f"{name} {len(split.images):,}" for name, split in run.source.splits.items()]
    classes = f"{len(run.source.classes)} classes, used only for scores" if run.source.classes else "no labels"
    prototypes = run.settings.config["method"].get("prototypes")
    backend = f"backend {dist.get_backend()}" if dist.is_initialized() else "no distributed backend"

    say(f"{type(run.method).__name__} with {encoder.name} ({parameters / 1e6:.2f}M parameters)")
    say(f"  splits:    {', '.join(splits)} images; {classes}")
    for number, crop in enumerate(run.settings.views):
        say(f"  {'' if number else 'views:':10} {_describe_view(crop)}")
    say(f"  steps:     {timeline.epochs} epochs of {timeline.steps_per_epoch} steps, batch {timeline.batch_size}")
    say(f"  optimiser: {_describe_optimizer(run)}")
    say(f"  hardware:  {get_world_size()} x {run.device.type}, precision {run.precision.name}, {backend}")
    say(f"  clusters:  {run.setup.clusters} ({run.clusters_rule})")
    if prototypes:
        say(f"             learning with {prototypes} prototypes")
    if start:
        say(f"continuing {run_dir} from step {start}")
    else:
        say(f"writing to {run_dir}" + ("" if run.settings.run_dir else f"; {_how_to_continue(run_dir)}"))
    for note in run.notes:
        warn(note)


def conclude(summary: dict[str, Any], run_dir: Path, seconds: float, *, named: bool) -> None:
    reason = f" by {summary['stopped_by']}" if summary["status"] == "stopped" else ""
    health = f"; health: {summary['health']['verdict']}" if "health" in summary else ""
    say(f"{summary['status']}{reason} at step {summary['step']}, after {format_seconds(seconds)}{health}")
    if scores := {name: summary[name] for name in _SCORES if name in summary}:
        say(f"{summary['split']} split:  {format_scores(scores)}")
    if gain := summary.get("gain"):
        if gain["outcome"] in ("worse", "drifted"):
            warn(f"{gain['words']}. {summary['health']['advice']}")
        else:
            say(gain["words"])
    if "clusters" in summary:
        say(f"clusters: {run_dir / 'clusters.csv'}")
        say(f"report: {run_dir / 'report.html'}")
    say(f"curves: tensorboard --logdir {shlex.quote(str(run_dir))}")
    if summary["status"] == "stopped":
        say("to continue it, repeat the command" if named else _how_to_continue(run_dir))


def run_dir_override(path: str) -> str:
    """As it is typed in a shell."""
    if not re.fullmatch(r"[\w./-]+", path, re.ASCII):  # Hydra has a grammar of its own inside the shell's.
        path = '"' + path.replace('"', '\\"') + '"'
    return shlex.quote(f"run_dir={path}")


def _how_to_continue(run_dir: Path) -> str:
    return f"to continue it, repeat the command with {run_dir_override(str(run_dir))}"


def _describe_view(crop: Crop) -> str:
    least, most = crop.scale
    area = "the whole area" if least == 1 else f"{least:g} to {most:g} of the area"
    used = [f"{name} {getattr(crop, name):g}" for name in _GEOMETRY + _COLOUR if getattr(crop, name)]
    return ", ".join([f"{crop.count} {crop.role} of {crop.size} px", area, *used])


def _describe_optimizer(run: Run) -> str:
    optim, peak = run.settings.optim, run.updater.peak_rate
    parts = [optim.name, f"peak rate {peak:.3g}"]
    if optim.encoder_lr_factor != 1:
        parts.append(f"for the encoder {peak * optim.encoder_lr_factor:.3g}")
    if optim.frozen_fraction:
        parts.append(f"its first {optim.frozen_fraction:.0%} of blocks frozen")
    if optim.frozen_batch_norm and run.method.student.encoder.has_batch_norm:
        parts.append("its batch norm frozen")
    decay = f"weight decay {optim.weight_decay:g}"
    if optim.final_weight_decay is not None:
        decay += f" to {optim.final_weight_decay:g}"
    return ", ".join([*parts, f"warm-up {optim.warmup_epochs:g} epochs", decay])
