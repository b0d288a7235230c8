"""The training loop: load, step, save, deliver."""

import re
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from equipart.distributed import get_world_size, initialize, watch_ranks
from equipart.rank0 import load_source
from equipart.terminal import ProgressDisplay, format_scores, format_seconds, say, warn
from equipart.training.assess import assess
from equipart.training.deliver import deliver
from equipart.training.monitor import Monitor
from equipart.training.profiling import profiled
from equipart.training.records import Records
from equipart.training.run import Run
from equipart.training.settings import Settings
from equipart.training.signals import Interrupted, Requests
from equipart.training.step import Stepper

_SECONDS_TO_NAME_A_RANK = 30  # A collective that timed out first could not say whom it waited for.
_SCORES: tuple[str, ...] = "acc", "nmi", "ami", "ari", "knn", "linear"


def train(settings: Settings) -> dict[str, Any]:
    """Start or continue a run, on all ranks together, and return what its `summary.json` holds."""
    began, options = time.monotonic(), settings.train
    requests = Requests(options.max_minutes, options.checkpoint_minutes)
    timeout = 60 * options.timeout_minutes
    device = initialize(device=options.device, timeout=timeout + _SECONDS_TO_NAME_A_RANK)
    with requests, Records(settings) as records, watch_ranks(timeout=timeout, on_failure=records.fail) as announce:
        if records.summary().get("status") == "done":
            say(f"{records.path} is already finished; there is nothing to do")
            return records.summary()
        with Run(settings, load_source(settings.data), device) as run:
            requests.hold_signals()
            start = records.restore(run)
            _introduce(run, records, start)
            step, stopped_by = _take_steps(run, records, requests, start, announce)
            records.save(run, step, wait=True)
            results: dict[str, Any] = {}
            if stopped_by in (None, "train.max_steps"):
                announce("the final clustering")
                try:
                    assessment = assess(run, requests.raise_if_stopping, linear_probe=settings.eval.linear_probe)
                    results = deliver(run, assessment, records, step)
                except Interrupted:
                    stopped_by = requests.stop
            status = {None: "done", "train.collapse_patience": "collapsed"}.get(stopped_by, "stopped")
            records.update(status=status, step=step, stopped_by=stopped_by, **results)
        summary = records.summary()
        _conclude(summary, records, time.monotonic() - began, named=bool(settings.run_dir))
        return summary


def _take_steps(
    run: Run, records: Records, requests: Requests, start: int, announce: Callable[[str], None]
) -> tuple[int, str | None]:
    """Return the number of steps taken in all, and what stopped the run, or None if it reached its end."""
    options, timeline, stepper = run.settings.train, run.timeline, Stepper(run)
    step, last = start, min(timeline.steps, options.max_steps or timeline.steps)
    with (
        ProgressDisplay(start, last) as display,
        profiled(records.path, run.device, last - start, enabled=options.profile) as mark_step,
        suppress(Interrupted),
    ):
        monitor = Monitor(run, records, display, start, requests.raise_if_stopping)
        batches = run.feed.steps(start)
        while step < last and not requests.stop:
            announce(f"step {step + 1}")
            if step % timeline.steps_per_epoch == 0:
                if step > start:  # A signal may have come during an evaluation's k-means.
                    requests.raise_if_stopping()
                stepper.start_epoch(step // timeline.steps_per_epoch, requests.raise_if_stopping)
            loss = stepper.take(step, next(batches))
            step += 1
            requests.poll()
            monitor.after_step(step, loss, is_last=step == last or bool(requests.stop))
            if monitor.has_collapsed:
                return step, "train.collapse_patience"
            if requests.save or (options.checkpoint_every and step % options.checkpoint_every == 0):
                records.save(run, step)
                requests.saved()
            mark_step()
    return step, requests.stop or ("train.max_steps" if step < timeline.steps else None)


def _introduce(run: Run, records: Records, start: int) -> None:
    timeline, encoder = run.timeline, run.method.student.encoder
    network = f"{encoder.name} ({sum(weight.numel() for weight in encoder.parameters()) / 1e6:.2f}M parameters)"
    hardware = f"{get_world_size()} x {run.device.type}, {str(run.precision.compute).removeprefix('torch.')}"
    say(f"{type(run.method).__name__} with {network} on {timeline.num_images:,} images")
    say(f"{timeline.epochs} epochs of {timeline.steps_per_epoch} steps, batch {timeline.batch_size}, {hardware}")
    say(f"{run.setup.clusters} clusters ({run.clusters_rule})")
    if start:
        say(f"continuing {records.path} from step {start}")
    else:
        say(f"writing to {records.path}" + ("" if run.settings.run_dir else f"; {_how_to_continue(records)}"))
    for note in run.notes:
        warn(note)


def _conclude(summary: dict[str, Any], records: Records, seconds: float, *, named: bool) -> None:
    reason = f" by {summary['stopped_by']}" if summary["status"] == "stopped" else ""
    health = f"; health: {summary['health']['verdict']}" if "health" in summary else ""
    say(f"{summary['status']}{reason} at step {summary['step']}, after {format_seconds(seconds)}{health}")
    if scores := {name: summary[name] for name in _SCORES if name in summary}:
        say(f"{summary['split']} split:  {format_scores(scores)}")
    if "clusters" in summary:
        say(f"clusters: {records.path / 'clusters.csv'}")
        say(f"report: {records.path / 'report.html'}")
    say(f"curves: tensorboard --logdir {shlex.quote(str(records.path))}")
    if summary["status"] == "stopped":
        say("to continue it, repeat the command" if named else _how_to_continue(records))


def _how_to_continue(records: Records) -> str:
    return f"to continue it, repeat the command with {run_dir_override(str(records.path))}"


def run_dir_override(path: str) -> str:
    """As it is typed in a shell."""
    if not re.fullmatch(r"[\w./-]+", path, re.ASCII):  # Hydra has a grammar of its own inside the shell's.
        path = '"' + path.replace('"', '\\"') + '"'
    return shlex.quote(f"run_dir={path}")
