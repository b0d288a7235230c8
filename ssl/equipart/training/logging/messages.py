"""What a run says before its first step, and after its last."""

import re
import shlex
from pathlib import Path
from typing import Any

import torch.distributed as dist

from equipart.common.console import format_scores, format_seconds, say, warn
from equipart.distributed import get_world_size
from equipart.storage.scores import SCORES
from equipart.training.run import Run
from equipart_data import Crop, Preprocessing

_GEOMETRY = ("flip", "vflip", "rot90", "rotation", "shear", "shift", "elastic")
_COLOUR = ("jitter", "grey", "blur", "solarize")
_MIN_IMAGES_FROM_SCRATCH = 1000


def print_setup(run: Run, run_dir: Path, start: int) -> None:
    schedule = run.schedule
    encoder = run.method.student.encoder
    parameters = sum(weight.numel() for weight in encoder.parameters())
    splits = [f"{name} {len(split.images):,}" for name, split in run.source.splits.items()]
    classes = f"{len(run.source.classes)} classes, used only for scores" if run.source.classes else "no labels"
    prototypes = run.settings.config["method"].get("prototypes")
    backend = f"backend {dist.get_backend()}" if dist.is_initialized() else "no distributed backend"

    say(f"{type(run.method).__name__} with {encoder.name} ({parameters / 1e6:.2f}M parameters)")
    say(f"  weights:   {encoder.origin}" + (f", trained for {start:,} step(s) so far" if start else ""))
    if encoder.unused_parameters:
        say(f"  frozen:    {_list_layers(encoder.unused_parameters)}, on which the features do not depend")
    for teacher in run.teachers.values():
        frozen = teacher.encoder
        say(f"  teacher:   {frozen.name} at {frozen.preprocessing.size} px; weights: {frozen.origin}")
    say(f"  splits:    {', '.join(splits)} images; {classes}")
    for number, crop in enumerate(run.settings.views):
        heading = "views:" if number == 0 else ""
        say(f"  {heading:10} {_describe_view(crop)}")
    say(f"             normalised with {_describe_normalisation(encoder.preprocessing)}")
    say(f"  steps:     {schedule.epochs} epochs of {schedule.steps_per_epoch} steps, batch {schedule.batch_size}")
    if blocks := run.loader.blocks:
        mixed = min(blocks.window, len(blocks))
        say(f"  order:     {len(blocks):,} blocks are shuffled, and the images of {mixed:,} at a time are mixed")
    say(f"  optimiser: {_describe_optimizer(run)}")
    say(f"  hardware:  {get_world_size()} x {run.device.type}, precision {run.precision.name}, {backend}")
    say(f"  clusters:  {run.setup.clusters} ({run.clusters_rule})")
    if prototypes:
        say(f"             learning with {prototypes} prototypes")
    if run.frozen is not None:
        say(f"             from the frozen {run.frozen.name}, joined by the trained features if the data backs them")
        say(f"             its weights: {run.frozen.origin}")
    if run.settings.init_from and not start:
        say(f"starting from the networks of {run.settings.init_from}")
    if start:
        say(f"resuming {run_dir} from step {start}")
    elif run.settings.run_dir:
        say(f"writing to {run_dir}")
    else:
        say(f"writing to {run_dir}; {_how_to_resume(run_dir)}")
    if advice := _better_command(run):
        say(advice)
    for warning in run.warnings:
        warn(warning)


def print_outcome(summary: dict[str, Any], run_dir: Path, seconds: float, *, named: bool) -> None:
    reason = f" by {summary['stopped_by']}" if summary["status"] == "stopped" else ""
    health = f"; health: {summary['health']['verdict']}" if "health" in summary else ""
    say(f"{summary['status']}{reason} at step {summary['step']}, after {format_seconds(seconds)}{health}")
    scores = {name: summary[name] for name in SCORES if name in summary}
    if scores:
        say(f"{summary['split']} split:  {format_scores(scores)}")
    if gain := summary.get("gain"):
        if gain["outcome"] in ("worse", "drifted"):
            warn(f"{gain['words']}. {summary['health']['advice']}")
        else:
            say(gain["words"])
    if unreadable := summary.get("unreadable"):
        counts = f"{unreadable['files']:,} files could not be read, {unreadable['failed_reads']:,} times in all"
        warn(f"during training, {counts}; summary.json names them")
    if summary.get("skipped_steps"):
        say(f"{summary['skipped_steps']:,} steps were skipped, as their gradient was not finite")
    if "clusters" in summary:
        say(f"clusters: {run_dir / 'clusters.csv'}")
        say(f"report: {run_dir / 'report.html'}")
    say(f"curves: tensorboard --logdir {shlex.quote(str(run_dir))}")
    if summary["status"] == "stopped":
        say("to resume it, repeat the command" if named else _how_to_resume(run_dir))


def run_dir_override(path: str) -> str:
    """As it is typed in a shell."""
    if not re.fullmatch(r"[\w./-]+", path, re.ASCII):  # Hydra has a grammar of its own inside the shell's.
        path = '"' + path.replace('"', '\\"') + '"'
    return shlex.quote(f"run_dir={path}")


def _better_command(run: Run) -> str | None:
    """For a run from random weights that has too few images, or too little hardware."""
    if run.has_baseline or run.frozen is not None or run.teachers or run.settings.init_from:
        return None
    if run.setup.num_images < _MIN_IMAGES_FROM_SCRATCH:
        return (
            f"note: {run.setup.num_images} images are too few to learn from scratch; "
            "`equipart cluster` or experiment=finetune will give better clusters"
        )
    if run.device.type == "cpu" and run.settings.request.choices.get("preset") in ("small", "large"):
        return "note: this recipe is for a GPU; on a CPU, use `equipart cluster`, experiment=finetune or experiment=cpu"
    return None


def _how_to_resume(run_dir: Path) -> str:
    return f"to resume it, repeat the command with {run_dir_override(str(run_dir))}"


def _list_layers(parameters: list[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in parameters))


def _describe_normalisation(preprocessing: Preprocessing) -> str:
    mean, std = (" ".join(f"{value:.3g}" for value in values) for values in (preprocessing.mean, preprocessing.std))
    return f"mean {mean} and std {std}"


def _describe_view(crop: Crop) -> str:
    low, high = crop.scale
    area = "the whole area" if low == 1 else f"{low:g} to {high:g} of the area"
    used = [f"{name} {getattr(crop, name):g}" for name in _GEOMETRY + _COLOUR if getattr(crop, name)]
    return ", ".join([f"{crop.count} {crop.role} of {crop.size} px", area, *used])


def _describe_optimizer(run: Run) -> str:
    optim = run.settings.optim
    peak = run.optimizer.peak_lr
    parts = [optim._target_ or optim.name, f"peak rate {peak:.3g}"]
    if optim.encoder_lr_factor != 1:
        parts.append(f"for the encoder {peak * optim.encoder_lr_factor:.3g}")
    if optim.layer_decay != 1:
        parts.append(f"layer decay {optim.layer_decay:g}")
    if optim.frozen_fraction:
        parts.append(f"its first {optim.frozen_fraction:.0%} of blocks frozen")
    if optim.frozen_batch_norm and run.method.student.encoder.has_batch_norm:
        parts.append("its batch norm frozen")
    decay = f"weight decay {optim.weight_decay:g}"
    if optim.final_weight_decay is not None:
        decay += f" to {optim.final_weight_decay:g}"
    return ", ".join([*parts, f"warm-up {optim.warmup_epochs:g} epochs", f"then {optim.schedule}", decay])
