"""The training loop: load, step, save, deliver."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from equipart.devices import fastest_precision
from equipart.distributed import initialize, on_rank0, watch_ranks
from equipart.rank0 import load_source
from equipart.terminal import ProgressDisplay, say
from equipart.training.announcements import conclude, introduce
from equipart.training.assess import assess
from equipart.training.baseline import compare_with_start
from equipart.training.config import with_config
from equipart.training.deliver import deliver
from equipart.training.fitting import fitted_config
from equipart.training.monitor import Monitor
from equipart.training.profiling import profiled
from equipart.training.records import Records
from equipart.training.run import Run
from equipart.training.settings import Settings
from equipart.training.signals import Interrupted, Requests
from equipart.training.step import Stepper
from equipart.training.stored import stored_precision
from equipart_data import Source

_SECONDS_TO_NAME_A_RANK = 30  # A collective that timed out first could not say whom it waited for.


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
        settings = with_config(settings, records.config)
        source = load_source(settings.data)
        checkpoint = records.newest_checkpoint(source)
        settings = with_config(settings, on_rank0(partial(_resolved, settings, source, device, bool(checkpoint))))
        with Run(settings, source, device, checkpoint) as run:
            start = checkpoint.step if checkpoint else 0
            del checkpoint  # It is as large as the run.
            requests.hold_signals()
            records.begin(run, start)
            introduce(run, records.path, start)
            step, stopped_by = _take_steps(run, records, requests, start, announce)
            records.save(run, step, wait=True)
            results: dict[str, Any] = {}
            if stopped_by in (None, "train.max_steps"):
                announce("the final clustering")
                try:
                    assessment = assess(run, requests.raise_if_stopping, linear_probe=settings.eval.linear_probe)
                    scored = records.summary() | assessment.scores
                    comparison = compare_with_start(run, records.path, scored, requests.raise_if_stopping)
                    results = deliver(run, assessment, records, step) | comparison
                except Interrupted:
                    stopped_by = requests.stop
            status = {None: "done", "train.collapse_patience": "collapsed"}.get(stopped_by, "stopped")
            records.update(status=status, step=step, stopped_by=stopped_by, **results)
        summary = records.summary()
        conclude(summary, records.path, time.monotonic() - began, named=bool(settings.run_dir))
        return summary


def _resolved(settings: Settings, source: Source, device: torch.device, is_resumed: bool) -> dict[str, Any]:
    """The config to store, with all that follows from the data or the hardware."""
    config = fitted_config(settings, source)
    if is_resumed:
        config["train"]["precision"] = stored_precision(settings.train.precision, device)
    elif settings.train.precision == "auto":
        config["train"]["precision"] = fastest_precision(device)
    return config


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
