"""Watching a run: what is measured when, and where it is shown. The only place where training waits for the device."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from equipart.common.console import ProgressDisplay, format_scores, format_seconds, say, warn
from equipart.distributed import get_rank, get_world_size, on_rank0, reduce_dict
from equipart.distributed.stop import Interrupted, Stop
from equipart.errors import InputError
from equipart.evaluation.health import ADVICE, ALARMS, Health
from equipart.methods.base import take_logged
from equipart.training.baseline import measure_baseline
from equipart.training.final import diverged
from equipart.training.logging.logger import MetricsLogger
from equipart.training.logging.profiling import profile_steps
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder

_MAX_SKIPS_IN_A_ROW = 25
_SKIPS_TO_FIND_LOSS_SCALE = 16  # in fp16
_DEFAULT_EVALUATIONS = 5
_SECONDS_TO_ESTIMATE = 2
_SECONDS_BETWEEN_SUMMARIES = 10


class Monitor:
    """A context around the steps, with their bar and the profiler. Its entry and methods are collective.

    `steps` are the zero-based steps that this attempt is to take. Before the first step of a run it measures the
    baseline, which may raise `Interrupted`.
    """

    def __init__(self, run: Run, folder: RunFolder, logger: MetricsLogger, stop: Stop, steps: range) -> None:
        self.run = run
        self.folder = folder
        self.logger = logger
        self.stop = stop
        self.steps = steps
        self._bar = ProgressDisplay("step", steps.stop, steps.start, delay=0)
        self._contexts = ExitStack()
        self.health: Health | None = None
        self._skipped = int(run.optimizer.skipped[0])
        self._reported_unreadable = len(run.batches.failures.indices)
        self._last_summary_time = -math.inf
        self._clock = 0.0
        self._first_step_ended = 0.0
        self._has_estimated = False
        self._after_profiled_step = lambda: None

    def __enter__(self) -> Self:
        with ExitStack() as contexts:
            contexts.enter_context(self._bar)
            if self.steps.start == 0:
                self._before_first_step()
            if self.run.settings.train.profile:
                profiler = profile_steps(self.folder.path, self.run.device, len(self.steps))
                self._after_profiled_step = contexts.enter_context(profiler)
            self._contexts = contexts.pop_all()
        self._restart_clock(self.steps.start)
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.close()

    @property
    def has_collapsed(self) -> bool:
        patience = self.run.settings.train.collapse_patience
        return patience is not None and self.health is not None and self.health.collapsed_epochs >= patience

    def after_step(self, step: int, loss: Tensor, *, is_last: bool) -> None:
        """`step` steps have been taken, and `loss` is this rank's in the last of them."""
        self._after_profiled_step()
        epoch = self.run.schedule.epoch(step)
        self._clock = max(self._clock, self.run.first_step_began)
        self._bar.update(step)
        if not self._has_estimated:
            self._estimate_time_left(step)
        if not (is_last or epoch.is_integer() or step % self.run.settings.train.log_every == 0):
            return

        values = self._measure(step, loss, is_last)
        if is_last or epoch.is_integer():
            values |= self._check_health(step, epoch)
        if not is_last and self._is_evaluation_due(epoch):
            values |= self._evaluate(epoch)
            self._restart_clock(step)
        self.logger.log_metrics(step, values | self._method_figures(taken={"step", *values}))
        self._update_summary(step, values["loss"], force=is_last)

    def _before_first_step(self) -> None:
        self.logger.log_start(self.run)
        if not self.run.has_baseline:
            return
        with self.stop.interruptible():
            scores = measure_baseline(self.run, self.folder)
        if scores:
            self._print_scores("before training", scores)
            self.logger.log_metrics(0, self.run.scorer.tag(scores), only_plot=True)
            self.folder.summary["initial"] = scores
            self.folder.try_to_write_summary()

    def _estimate_time_left(self, step: int) -> None:
        """From the host's clock, with no wait. The first step is slower, so it gives only a rough estimate."""
        now = time.perf_counter()
        later_steps = step - self.steps.start - 1
        if later_steps == 0:
            self._first_step_ended = now
            seconds = now - self._clock
            if seconds >= _SECONDS_TO_ESTIMATE:
                say(f"estimated time left: {self._time_left(step, seconds)}, by the first step alone")
        elif now - self._first_step_ended >= _SECONDS_TO_ESTIMATE:
            seconds = (now - self._first_step_ended) / later_steps
            speed = self.run.schedule.batch_size / seconds
            say(f"estimated time left: {self._time_left(step, seconds)}, at {speed:,.0f} images/s")
            self._has_estimated = True

    def _time_left(self, step: int, seconds_per_step: float) -> str:
        return format_seconds((self.steps.stop - step) * seconds_per_step)

    def _measure(self, step: int, loss: Tensor, is_last: bool) -> dict[str, float]:
        run = self.run
        self._check_skips(step, *run.optimizer.skipped.tolist())
        waited = torch.zeros(get_world_size())  # by rank, since the slowest holds up all
        waited[get_rank()] = run.batches.waiting.seconds
        totals = reduce_dict({"loss": loss, "waited": waited}, reduction="sum")
        mean_loss = float(totals["loss"]) / len(waited)
        seconds = time.perf_counter() - self._clock
        seconds_per_step = seconds / (step - self._clock_step)
        speed = run.schedule.batch_size / seconds_per_step
        values = {
            "loss": mean_loss,
            "epoch": run.schedule.epoch(step),
            "lr": run.optimizer.lr(step - 1),
            "gradient_norm": float(run.optimizer.gradient_norm),
            "speed/images_per_second": speed,
            "speed/share_waiting_for_data": min(float(totals["waited"].max()) / seconds, 1),
        }
        values["skipped_steps"] = self._skipped
        values |= self._check_unreadable(step)
        is_first = self._clock_step == self.steps.start
        self._restart_clock(step)
        left = self._time_left(step, seconds_per_step)
        text = f"epoch {values['epoch']:.1f}  loss {mean_loss:.4f}  {speed:,.0f} images/s  {left} left"
        self._bar.update(step, text, force=is_first or is_last)
        return values

    def _method_figures(self, taken: set[str]) -> dict[str, float]:
        figures = reduce_dict(take_logged(self.run.method))
        if clashes := sorted(taken & figures.keys()):
            raise InputError(f"the run itself logs {clashes[0]}; give Method.log another name")
        return {name: float(value) for name, value in figures.items()}

    def _check_skips(self, step: int, total: int, in_a_row: int) -> None:
        if in_a_row >= _MAX_SKIPS_IN_A_ROW:
            symptom = f"the gradient was not finite in the {in_a_row} steps up to step {step}"
            raise diverged(self.run, self.folder, step, symptom)
        if total > self._skipped and not self.run.optimizer.scaler.is_enabled():  # In fp16 some skips are routine.
            warn(f"skipped {total - self._skipped} step(s) up to step {step}, whose gradient was not finite")
        self._skipped = total

    def _check_unreadable(self, step: int) -> dict[str, float]:
        """Warns at the first unreadable file, and whenever their number has doubled."""
        if not self.run.loader.images.can_fail:
            return {}
        failures = self.run.batches.failures
        count = len(failures.indices)
        if count > 0 and count >= 2 * self._reported_unreadable:
            self._reported_unreadable = count
            example = failures.describe_latest()
            warn(f"up to step {step}, {count:,} files could not be read and were left out, such as {example}")
        return {"data/unreadable_files": count, "data/failed_reads": failures.failed_reads}

    def _check_health(self, step: int, epoch: float) -> dict[str, float]:
        run = self.run
        health = on_rank0(run.health.check, run.method.logits, epoch, run.settings.optim.warmup_epochs)
        if health is None:
            return {}
        routine_skips = _SKIPS_TO_FIND_LOSS_SCALE if run.optimizer.scaler.is_enabled() else 1
        if routine_skips < run.optimizer.skipped[1] < step:  # The sample keeps the last finite embeddings.
            health = replace(health, verdict="diverged")
        if self.health is None or health.verdict != self.health.verdict:
            words = f"{health.verdict}. {ADVICE[health.verdict]}".strip()
            self.logger.log_text(step, "health/verdict", words)
            if health.verdict in ALARMS:
                warn(f"at epoch {epoch:.3g} the run has {words}")
            elif self.health is not None and self.health.verdict in ALARMS:
                say(f"at epoch {epoch:.3g} the verdict is no longer {self.health.verdict}, but {health.verdict}")
        if health.usage is not None:
            self.logger.log_usage(step, health.usage)
        self.health = health
        return {f"health/{name}": figure for name, figure in health.figures.items()}

    def _is_evaluation_due(self, epoch: float) -> bool:
        every = self.run.settings.eval.every
        if every is None:
            every = math.ceil(self.run.schedule.epochs / _DEFAULT_EVALUATIONS)
        inputs = self.run.inputs
        return every > 0 and epoch % every == 0 and inputs.has_labels(inputs.scored_split)

    def _evaluate(self, epoch: float) -> dict[str, float]:
        try:
            with self.stop.interruptible():
                scores = self.run.score()
        except Interrupted:  # The loop sees the request too.
            return {}
        except InputError as error:
            warn(f"epoch {epoch:.0f} was not scored: {error}")
            return {}
        self._print_scores(f"epoch {epoch:.0f}", scores)
        return self.run.scorer.tag(scores)

    def _print_scores(self, when: str, scores: dict[str, float]) -> None:
        say(f"{when}, {self.run.inputs.scored_split} split:  {format_scores(scores)}")

    def _update_summary(self, step: int, loss: float, *, force: bool) -> None:
        summary = self.folder.summary
        summary |= {"step": step, "loss": loss if math.isfinite(loss) else None, "skipped_steps": self._skipped}
        summary.pop("unreadable", None)  # It may count steps that were lost, and have been taken again.
        if self.run.batches.failures.indices:
            summary["unreadable"] = self.run.batches.failures.summary()
        if self.health is not None:
            verdict = self.health.verdict
            summary["health"] = {"verdict": verdict, "advice": ADVICE[verdict], **self.health.figures}
        if force or time.monotonic() > self._last_summary_time + _SECONDS_BETWEEN_SUMMARIES:
            self._last_summary_time = time.monotonic()
            self.folder.try_to_write_summary()

    def _restart_clock(self, step: int) -> None:
        self._clock = time.perf_counter()
        self._clock_step = step
        self.run.batches.waiting.reset()
