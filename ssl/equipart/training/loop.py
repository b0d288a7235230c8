"""The training loop: open the folder and the data, build the run, take its steps, and cluster at the end."""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from equipart.common.console import say
from equipart.distributed import initialize, on_rank0, watch_ranks
from equipart.distributed.sources import load_source
from equipart.distributed.stop import Interrupted, Stop
from equipart.distributed.watchdog import WATCHDOG_LEAD_SECONDS
from equipart.errors import InputError
from equipart.training.checkpoints import Checkpoints
from equipart.training.config.fit_to_data import fit_to_data
from equipart.training.config.settings import Settings
from equipart.training.final import finish_run
from equipart.training.logging.logger import MetricsLogger, make_tracker
from equipart.training.logging.messages import print_outcome, print_setup
from equipart.training.logging.monitor import Monitor
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder
from equipart.training.run_images import (
    check_finished,
    check_images,
    delete_run_cache,
    write_image_record,
)
from equipart.training.step import Trainer
from equipart_data.manifest import Manifest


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
    """`train`, which also returns the run's folder."""
    began = time.monotonic()
    stop = Stop(settings.train.max_minutes)
    timeout = 60 * settings.train.timeout_minutes
    device = initialize(device=settings.train.device, timeout=timeout + WATCHDOG_LEAD_SECONDS)

    with (
        stop,
        RunFolder(settings) as folder,
        watch_ranks(timeout=timeout, on_failure=folder.fail, idle_timeout=2 * timeout) as mark_phase,
    ):
        settings = settings.with_request(folder.request)
        if folder.is_finished:
            check_finished(folder.path, folder.summary, settings)
            say(f"{folder.path} is already finished; there is nothing to do")
            return folder.path, folder.summary
        tracker = make_tracker(settings.logger)  # Before the data, which may take long to open.

        source, manifest = load_source(settings.data), None
        if folder.is_resumed:
            source, manifest = check_images(folder.path, folder.summary, source)
        manifest = manifest or on_rank0(Manifest.of_sample, source.splits["train"].images)

        checkpoints = Checkpoints(folder.path, settings.train.keep_checkpoints)
        checkpoint = checkpoints.load_newest()
        start, logged_lines = (checkpoint.step, checkpoint.metrics_lines) if checkpoint else (0, 0)
        settings = fit_to_data(settings, source, device, is_resumed=checkpoint is not None)

        with Run(settings, source, device, checkpoint, folder.path) as run, closing(checkpoints):
            del checkpoint  # It holds its file open.
            if folder.extended_from:
                _continue_extension(run, folder, start)
            stop.catch_signals(run.setup.group)
            data = {"images": manifest.count, "fingerprint": manifest.fingerprint}
            folder.begin(settings.config, step=start, steps=run.schedule.steps, data=data)
            on_rank0(write_image_record, folder.files, manifest)

            with MetricsLogger(folder, settings.config, tracker, start=start, expected_lines=logged_lines) as logger:
                print_setup(run, folder.path, start)
                step, stopped_by = _train_steps(run, folder, logger, checkpoints, stop, start, mark_phase)

                results: dict[str, Any] = {}
                if stopped_by in (None, "train.max_steps"):
                    mark_phase("the final clustering")
                    try:
                        with stop.interruptible():
                            results = finish_run(run, folder, logger, step)
                    except Interrupted:
                        stopped_by = stop.reason
                status = {None: "done", "train.collapse_patience": "collapsed"}.get(stopped_by, "stopped")
                folder.update(status=status, step=step, stopped_by=stopped_by, **results)
                if results:
                    on_rank0(delete_run_cache, folder.path)

        print_outcome(folder.summary, folder.path, time.monotonic() - began, named=bool(settings.run_dir))
        return folder.path, folder.summary


def _continue_extension(run: Run, folder: RunFolder, start: int) -> None:
    epochs = folder.extended_from[-1]
    if start < (end := epochs * run.schedule.steps_per_epoch):  # The steps before it had another schedule.
        raise InputError(f"{folder.path} has lost its checkpoint of step {end}, where it finished; restore it to go on")
    run.optimizer.extend_from(epochs)


def _train_steps(
    run: Run,
    folder: RunFolder,
    logger: MetricsLogger,
    checkpoints: Checkpoints,
    stop: Stop,
    start: int,
    mark_phase: Callable[[str], None],
) -> tuple[int, str | None]:
    """Train from step `start`, and save. Return the step reached, and what stopped the run before its end, if any."""
    options = run.settings.train
    schedule = run.schedule
    last = min(schedule.steps, options.max_steps or schedule.steps)
    trainer = Trainer(run)
    batches = run.batches.from_step(start, stop.start_poll)  # It starts each step's poll.
    step = saved_step = start
    seconds_between_saves = 60 * (options.checkpoint_minutes or math.inf)
    stop.save_time = time.monotonic() + seconds_between_saves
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

    if folder.finished_epochs:
        save()  # The checkpoint's copies of the config and the summary must be those of the longer run.
    with suppress(Interrupted), Monitor(run, folder, logger, stop, range(start, last)) as monitor:
        while step < last and not stop.reason:
            mark_phase(f"step {step + 1}")
            epoch, step_in_epoch = divmod(step, schedule.steps_per_epoch)
            if step_in_epoch == 0:
                if step > start:  # A signal may have come at the end of an evaluation.
                    stop.start_poll()
                    stop.finish_poll()
                    if stop.reason:
                        break
                with stop.interruptible():
                    trainer.start_epoch(epoch)
            loss = trainer.train_step(step, next(batches))
            step += 1

            is_time_to_save = stop.finish_poll()
            monitor.after_step(step, loss, is_last=step == last or bool(stop.reason))
            if monitor.has_collapsed:
                stopped_by = "train.collapse_patience"
                break
            if is_time_to_save or (options.checkpoint_every and step % options.checkpoint_every == 0):
                save()
                saved_step, stop.save_time = step, time.monotonic() + seconds_between_saves

    if step != saved_step:
        save()
    on_rank0(checkpoints.wait)
    return step, stopped_by or stop.reason or ("train.max_steps" if step < schedule.steps else None)
