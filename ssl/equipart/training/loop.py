"""The training loop: load, step, save, and cluster at the end."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from equipart.clusters.inputs import load_source
from equipart.common.console import ProgressDisplay, say, warn
from equipart.common.precision import fastest_precision
from equipart.distributed import initialize, on_rank0, watch_ranks
from equipart.errors import InputError
from equipart.training.batches import delete_run_cache, resolve_shuffle, with_run_cache
from equipart.training.checkpoints import Checkpoints
from equipart.training.config.compose import with_config
from equipart.training.config.fit_to_data import fitted_config
from equipart.training.config.merge import stored_precision
from equipart.training.config.settings import Settings
from equipart.training.final import finish_run
from equipart.training.logging.logger import Logger, make_tracker, open_logger, tracking
from equipart.training.logging.messages import print_outcome, print_setup
from equipart.training.logging.monitor import Monitor
from equipart.training.logging.profiling import profiled
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder
from equipart.training.run_images import resumed_source, scored_fingerprint
from equipart.training.step import Trainer
from equipart.training.stop_signals import Interrupted, StopSignals
from equipart_data import DataError, Source

_WATCHDOG_LEAD_SECONDS = 30  # The watchdog must time out before the collectives do, as only it can name the late rank.


def train(settings: Settings) -> dict[str, Any]:
    """Start or resume a run. Under torchrun, every rank must call it.

    Args:
        settings: From `compose_settings`.

    Returns:
        The content of the run's `summary.json`.
    """
    _, summary = train_in_folder(settings)
    return summary


def train_in_folder(settings: Settings) -> tuple[Path, dict[str, Any]]:
    """Like `train`, and also return the run's folder."""
    began = time.monotonic()
    options = settings.train
    signals = StopSignals(options.max_minutes, options.checkpoint_minutes)
    timeout = 60 * options.timeout_minutes
    device = initialize(device=options.device, timeout=timeout + _WATCHDOG_LEAD_SECONDS)

    with (
        signals,
        RunFolder(settings) as folder,
        watch_ranks(timeout=timeout, on_failure=folder.fail, idle_timeout=2 * timeout) as mark_phase,
    ):
        settings = with_config(settings, folder.config)
        if folder.is_finished:
            _check_finished(folder, settings)
            say(f"{folder.path} is already finished; there is nothing to do")
            return folder.path, folder.summary

        tracker = make_tracker(settings.logger)
        source = folder.check_data(load_source(settings.data))
        checkpoints = Checkpoints(folder.path, options.keep_checkpoints)
        checkpoint = on_rank0(checkpoints.load_newest)
        start = checkpoint.step if checkpoint else 0
        metrics_lines = checkpoint.metrics_lines if checkpoint else 0
        config = on_rank0(partial(_resolve_config, settings, source, device, is_resumed=checkpoint is not None))
        settings = with_config(settings, config)
        if settings.train.cache_images:
            source = with_run_cache(source, folder.path, settings.views[0].size)

        with Run(settings, source, device, checkpoint) as run:
            del checkpoint  # It is as large as the run.
            signals.defer(run.stop_request)
            folder.begin(settings.config, step=start, steps=run.schedule.steps)
            with (
                tracking(tracker, folder, settings.config) as background,
                closing(open_logger(folder.path, start, metrics_lines, background)) as logger,
                closing(checkpoints),
            ):
                print_setup(run, folder.path, start)
                step, stopped_by = _train_steps(run, folder, logger, checkpoints, signals, start, mark_phase)
                results: dict[str, Any] = {}
                if stopped_by in (None, "train.max_steps"):
                    mark_phase("the final clustering")
                    try:
                        with run.stop_request.honoured():
                            results = finish_run(run, folder, logger, step, signals.raise_if_stopping)
                        results["scored_data"] = on_rank0(lambda: scored_fingerprint(source))
                    except Interrupted:
                        stopped_by = signals.stop_reason
                folder.update(status=_final_status(stopped_by), step=step, stopped_by=stopped_by, **results)
                if results:
                    on_rank0(partial(delete_run_cache, folder.path))

        print_outcome(folder.summary, folder.path, time.monotonic() - began, named=bool(settings.run_dir))
        return folder.path, folder.summary


def _check_finished(folder: RunFolder, settings: Settings) -> None:
    """Its results must not pass for those of other images. They stay good if the images are gone."""
    try:
        source = load_source(settings.data)
    except (DataError, InputError) as error:
        warn(f"the run's images cannot be checked: {error}")
        return
    try:
        source, _ = resumed_source(folder.path, folder.summary, source, allow_new=True)
    except InputError as error:
        raise InputError(
            f"{error}. It is finished: `equipart predict {folder.path} SOURCE` assigns other images"
        ) from None
    if folder.summary.get("scored_data") not in (None, on_rank0(lambda: scored_fingerprint(source))):
        warn(
            "the labels or the other splits have changed; its results are of the earlier ones, and `eval` scores these"
        )


def _train_steps(
    run: Run,
    folder: RunFolder,
    logger: Logger,
    checkpoints: Checkpoints,
    signals: StopSignals,
    start: int,
    mark_phase: Callable[[str], None],
) -> tuple[int, str | None]:
    """Train from step `start`, and save. Return the step reached, and what stopped the run before its end, if any."""
    options = run.settings.train
    schedule = run.schedule
    last = min(schedule.steps, options.max_steps or schedule.steps)
    trainer = Trainer(run)
    step = start
    saved_step = start
    stopped_by = None

    def save() -> None:
        logger.flush()  # A resumed run cannot log these steps again.
        checkpoints.save(
            step,
            run.state_dict(),
            encoder=run.method.student.encoder.describe(),
            config=folder.config_text,
            summary=folder.summary,
            metrics_lines=logger.line_count,
        )

    with (
        ProgressDisplay("step", last, start) as progress,
        profiled(folder.path, run.device, last - start, enabled=options.profile) as profiler_step,
        suppress(Interrupted),
    ):
        monitor = Monitor(run, folder, logger, progress, range(start, last), signals.raise_if_stopping)
        batches = run.batches.from_step(start)
        while step < last and not signals.stop_reason:
            mark_phase(f"step {step + 1}")
            if step % schedule.steps_per_epoch == 0:
                if step > start:  # A signal may have come during an evaluation's k-means.
                    signals.raise_if_stopping()
                trainer.start_epoch(step // schedule.steps_per_epoch, signals.raise_if_stopping)
            loss = trainer.train_step(step, next(batches))
            step += 1

            signals.poll()
            monitor.after_step(step, loss, is_last=step == last or bool(signals.stop_reason))
            if monitor.has_collapsed:
                stopped_by = "train.collapse_patience"
                break
            if signals.is_checkpoint_due or (options.checkpoint_every and step % options.checkpoint_every == 0):
                save()
                saved_step = step
                signals.restart_checkpoint_timer()
            profiler_step()

    if step != saved_step:
        save()
    on_rank0(checkpoints.wait)
    stopped_by = stopped_by or signals.stop_reason
    if stopped_by is None and step < schedule.steps:
        stopped_by = "train.max_steps"
    return step, stopped_by


def _resolve_config(settings: Settings, source: Source, device: torch.device, *, is_resumed: bool) -> dict[str, Any]:
    """The config to store, with all that follows from the data or the hardware."""
    config = fitted_config(settings, source)
    if is_resumed:
        config["train"]["precision"] = stored_precision(settings.train.precision, device)
    elif settings.train.precision == "auto":
        config["train"]["precision"] = fastest_precision(device)
    resolve_shuffle(config["train"], source.splits["train"].images, is_resumed=is_resumed)
    return config


def _final_status(stopped_by: str | None) -> str:
    if stopped_by is None:
        return "done"
    return "collapsed" if stopped_by == "train.collapse_patience" else "stopped"
