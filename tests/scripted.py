"""SwAV, with mishaps on cue. Its weights are those of plain SwAV."""

import os
import signal
import time
from pathlib import Path

from equipart.distributed import get_rank
from equipart.methods import SwAV

ANNOUNCEMENT = "this is the module as it was submitted"


def scripted(cues):
    """The overrides for a run that takes its cues from the folder `cues`."""
    return ["method._target_=scripted.Scripted", f"+method.cues='{cues}'"]


def cue(cues, action, *, step, rank=0, seed=0):
    """Have a rank do `action` at the end of a step, once. Returns a file that appears when it begins to."""
    path = Path(cues, f"seed{seed}_rank{rank}_step{step}")
    path.parent.mkdir(exist_ok=True)
    path.write_text(action)
    return path.with_suffix(".taken")


class Scripted(SwAV):
    def __init__(self, encoder, setup, *, cues, **settings):
        super().__init__(encoder, setup, **settings)
        self.cues = Path(cues)
        print(ANNOUNCEMENT, flush=True)

    def after_step(self, batch):
        super().after_step(batch)
        path = self.cues / f"seed{self.setup.seed}_rank{get_rank()}_step{batch.step + 1}"
        try:
            actions = path.read_text().split()
        except FileNotFoundError:
            return
        if actions == ["await_signal"]:
            _await_signal(lambda: path.replace(path.with_suffix(".taken")))
            return
        path.replace(path.with_suffix(".taken"))
        for action in actions:
            if action == "raise":
                raise LookupError("no such batch")
            if action == "hang":
                time.sleep(600)
            signal.raise_signal(signal.Signals[action])


def _await_signal(ready):
    heard = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        earlier = signal.getsignal(number)
        signal.signal(number, lambda *arguments, earlier=earlier: heard.append(earlier(*arguments)))
    ready()
    deadline = time.monotonic() + 600
    while not heard:
        if time.monotonic() > deadline:
            os._exit(1)
        time.sleep(0.02)
