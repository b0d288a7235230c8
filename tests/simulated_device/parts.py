"""A training step's operations and host time on the simulated device, by the part of the step that causes them."""

import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.training import compose_settings
from equipart.training.run import Run
from equipart.training.step import Trainer
from simulated_device.rules import Rules

_EAGER = ["train.compile=false", "train.cuda_graphs=false", "train.device=cuda", "train.batch_size=8"]
CASES = {
    "cifar10_fast": ["experiment=cifar10_fast", "method.scatter_start_epoch=0"],
    "muon": ["preset=small"],
    # Smaller crops take the same operations, and less of the CPU's time.
    "resnet50": ["experiment=imagenet_swav", "method.freeze_epochs=0", "views.large.size=32", "views.small.size=16"],
}


@dataclass
class Part:
    operations: Counter = field(default_factory=Counter)
    seconds: float = 0.0


def step_parts(overrides, folder, device, count):
    """{name: `Part`} for each of `count` steps. They follow a first one, which also makes the optimiser's state.

    The images are made up, and written to `folder`, which each rank needs for itself.
    """
    np.savez(folder / "train.npz", images=np.random.default_rng(0).integers(256, size=(256, 32, 32, 3), dtype=np.uint8))
    settings = compose_settings(["data=arrays", f"data.root={folder}", *_EAGER, *overrides])
    with Run(settings, settings.data(), torch.device("cuda", device.index)) as run, ExitStack() as stack:
        trainer = Trainer(run)
        batches = run.batches.from_step(0)
        trainer.train_step(0, next(batches))

        meter = _Meter(device)
        modules = list(run.method.modules())
        functions = [
            ("views", run, "views"),
            ("networks", run.method, "forward"),
            *(("batch norm", layer, "forward") for layer in modules if isinstance(layer, _BatchNorm)),
            ("loss", run.method, "loss"),
            ("optimiser", run.optimizer, "step"),
            ("EMA, banks", run.method, "after_step"),
            ("logging", run.health, "observe"),
            ("logging", run.method, "log"),
        ]
        for name, owner, attribute in functions:
            stack.enter_context(mock.patch.object(owner, attribute, meter.within(name, getattr(owner, attribute))))
        stack.enter_context(
            mock.patch.object(Rules, "__torch_dispatch__", meter.off_the_clock(Rules.__torch_dispatch__))
        )

        steps = []
        for step in range(1, count + 1):
            micro_batches = next(batches)
            meter.restart()
            trainer.train_step(step, micro_batches)
            meter.book()
            steps.append(dict(meter.parts))
        return steps


class _Meter:
    """Work belongs to the innermost named function. In the backward pass, it belongs where its node was made."""

    def __init__(self, device):
        self.device = device
        self.restart()

    def restart(self):
        self.parts = defaultdict(Part)
        self.names = ["other"]
        self.makers = {}  # the part that made each autograd node, by the node's number
        self.next_node = torch.autograd._get_sequence_nr()
        self.is_in_operation = False
        self.device.reset()
        self.clock = time.thread_time()

    def book(self):
        """Give the current part all that has happened since the last call."""
        seconds = time.thread_time() - self.clock
        name = self.names[-1]
        if node := torch._C._current_autograd_node():
            name = self.makers.get(node._sequence_nr(), name)
        else:
            first, self.next_node = self.next_node, torch.autograd._get_sequence_nr()
            self.makers |= dict.fromkeys(range(first, self.next_node), name)
        self.parts[name].seconds += 0 if self.is_in_operation else seconds
        self.parts[name].operations += self.device.operations
        self.device.reset()
        self.clock = time.thread_time()

    def within(self, name, function):
        def named(*args, **kwargs):
            self.book()
            self.names.append(name)
            result = function(*args, **kwargs)
            self.book()
            self.names.pop()
            return result

        return named

    def off_the_clock(self, dispatch):
        def untimed(*args, **kwargs):
            if self.is_in_operation:
                return dispatch(*args, **kwargs)
            self.book()
            self.is_in_operation = True
            result = dispatch(*args, **kwargs)
            self.book()
            self.is_in_operation = False
            return result

        return untimed
