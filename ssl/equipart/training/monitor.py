"""Watching a run: what is measured when, and where it is shown. The only place where training waits for the device."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import Tensor

from equipart.distributed import on_rank0, reduce_dict
from equipart.errors import InputError
from equipart.evaluation.health import ADVICE, Health
from equipart.terminal import ProgressDisplay, format_scores, format_seconds, say, warn
from equipart.training.assess import Assessment, assess, scored_split
from equipart.training.baseline import save_baseline
from equipart.training.folder import RunFolder
from equipart.training.recipe import is_pretrained
from equipart.training.records import Records
from equipart.training.run import Run
from equipart.training.signals import Interrupted

_MOST_SKIPS_IN_A_ROW = 25  # fp16 may need 16 to find its loss scale.
_DEFAULT_EVALUATIONS = 5
_SHOWN_IMAGES = 12
_SECONDS_TO_ESTIMATE = 2
_SECONDS_BETWEEN_SUMMARIES = 10


class Monitor:
    """Making one, and each of its methods, is collective."""

    def __init__(
        self, run: Run, records: Records, display: ProgressDisplay, start: int, poll: Callable[[], None]
    ) -> None:
        self.run, self.folder, self.board, self.display, self.poll = run, records.folder, records.board, display, poll
        self.health: Health | None = None
        self._skipped = int(run.updater.skipped[0])
        self._has_labels = run.source.splits[scored_split(run)].labels is not None
        self._last_summary = -math.inf
        self._first_step: tuple[int, float] | None = None  # its number, and when it ended
        self._has_estimated = False
        if start == 0:
            self._begin(records.path)
        self._restart_clock(start)

    def _begin(self, run_dir: Path) -> None:
        """Show the settings and some views, and score weights that were trained elsewhere."""
        run, encoder = self.run, self.run.settings.config["encoder"]
        if self.board is not None:
            self.board.hyperparameters(run.settings.config)
            self.board.text(0, "config", yaml.safe_dump(run.settings.config, sort_keys=False))
            spaced = np.unique(np.linspace(0, run.setup.num_images - 1, _SHOWN_IMAGES).astype(np.int64))
            (images,) = run.loaders["train"].load([spaced])
            if len(images):
                views = run.views(images, seed=run.settings.seed, epoch=0, dtype=torch.float32)
                self.board.views(0, views, run.method.student.encoder.preprocessing)
        if not is_pretrained(encoder):
            return
        save_baseline(run, run_dir, self.poll)
        if self._has_labels:
            initial = assess(run, self.poll, use_head=False)  # The head is still random.
            self._announce("before training", initial)
            if self.board is not None and self.folder is not None:
                self.board.plot(0, initial.named_scores)
                self.folder.update(initial=initial.scores)

    def after_step(self, step: int, loss: Tensor, *, is_last: bool) -> None:
        """`step` steps have been taken; `loss` is this rank's."""
        run, epoch = self.run, self.run.timeline.epoch(step)
        self.display.advance(step)
        self._estimate_once(step)
        if not (is_last or epoch.is_integer() or step % run.settings.train.log_every == 0):
            return
        values = self._measure(step, loss, is_last)
        if is_last or epoch.is_integer():
            values |= self._check_health(step, epoch)
        if not is_last and self._evaluation_due(epoch):
            with suppress(Interrupted):  # The loop sees the request too.
                assessment = assess(run, self.poll)
                self._announce(f"epoch {epoch:.0f}", assessment)
                values |= assessment.named_scores
            self._restart_clock(step)
        if self.board is not None and self.folder is not None:
            self.board.log(step, values)
            self._summarize(self.folder, step, values["loss"], always=is_last)

    @property
    def has_collapsed(self) -> bool:
        patience = self.run.settings.train.collapse_patience
        return patience is not None and self.health is not None and self.health.collapsed_epochs >= patience

    def _estimate_once(self, step: int) -> None:
        """From the host's clock, with no wait. The first step is slower, and counts only if it is long."""
        if self._has_estimated:
            return
        now = time.perf_counter()
        if self._first_step is None:
            self._first_step = step, now
            seconds, steps = now - self._clock, 1
        else:
            seconds, steps = now - self._first_step[1], step - self._first_step[0]
        if seconds >= _SECONDS_TO_ESTIMATE:
            self._has_estimated = step > self._first_step[0]
            left = format_seconds((self.display.total - step) * seconds / steps)
            speed = f"at {steps * self.run.timeline.batch_size / seconds:,.0f} images/s"
            basis = speed if self._has_estimated else "by the first step alone"
            say(f"estimated time left: {left}, {basis}")

    def _measure(self, step: int, loss: Tensor, is_last: bool) -> dict[str, float]:
        run, updater = self.run, self.run.updater
        mean_loss = float(reduce_dict({"loss": loss})["loss"])
        self._check_skips(step, *updater.skipped.tolist())
        seconds, steps = time.perf_counter() - self._clock, step - self._clock_step
        speed = steps * run.timeline.batch_size / seconds
        values = {
            "loss": mean_loss,
            "epoch": run.timeline.epoch(step),
            "lr": updater.rate(step - 1),
            "gradient_norm": float(updater.gradient_norm),
            "speed/images_per_second": speed,
            "speed/share_waiting_for_data": run.feed.seconds_waited / seconds,
        }
        self._restart_clock(step)
        left = format_seconds((self.display.total - step) * seconds / steps)
        text = f"epoch {values['epoch']:.1f}  loss {mean_loss:.4f}  {speed:,.0f} images/s  {left} left"
        self.display.show(step, text, always=is_last)
        return values

    def _check_skips(self, step: int, in_all: int, in_a_row: int) -> None:
        if in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise InputError(
                f"the gradient was not finite in the {in_a_row} steps up to step {step}; "
                "try a lower optim.lr, optim.grad_clip, or another train.precision"
            )
        if in_all > self._skipped and not self.run.updater.scaler.is_enabled():  # In fp16 some skips are routine.
            warn(f"skipped {in_all - self._skipped} step(s) up to step {step}, whose gradient was not finite")
        self._skipped = in_all

    def _check_health(self, step: int, epoch: float) -> dict[str, float]:
        run = self.run
        health = on_rank0(lambda: run.health.check(run.method.logits, epoch, run.settings.optim.warmup_epochs))
        if health is None:
            return {}
        if self.board is not None and (self.health is None or health.verdict != self.health.verdict):
            words = f"{health.verdict}. {ADVICE[health.verdict]}".strip()
            self.board.text(step, "health/verdict", words)
            if health.verdict != "learning":
                warn(f"at epoch {epoch:.3g} the run has {words}")
            elif self.health is not None:
                say(f"at epoch {epoch:.3g} the run is learning again")
        if self.board is not None and health.usage is not None:
            self.board.usage(step, health.usage)
        self.health = health
        return {f"health/{name}": figure for name, figure in health.figures.items()}

    def _evaluation_due(self, epoch: float) -> bool:
        every = self.run.settings.eval.every
        every = math.ceil(self.run.timeline.epochs / _DEFAULT_EVALUATIONS) if every is None else every
        return self._has_labels and every > 0 and epoch % every == 0

    def _announce(self, when: str, assessment: Assessment) -> None:
        say(f"{when}, {assessment.scored_split} split:  {format_scores(assessment.scores)}")

    def _summarize(self, folder: RunFolder, step: int, loss: float, *, always: bool) -> None:
        folder.summary |= {"step": step, "loss": loss if math.isfinite(loss) else None, "skipped_steps": self._skipped}
        if self.health is not None:
            verdict = self.health.verdict
            folder.summary["health"] = {"verdict": verdict, "advice": ADVICE[verdict], **self.health.figures}
        if always or time.monotonic() > self._last_summary + _SECONDS_BETWEEN_SUMMARIES:
            self._last_summary = time.monotonic()
            folder.update()

    def _restart_clock(self, step: int) -> None:
        self._clock, self._clock_step, self.run.feed.seconds_waited = time.perf_counter(), step, 0.0
