"""One step: views -> embeddings -> gather -> loss -> backward -> update."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from equipart.devices import upload
from equipart.distributed import all_gather_with_grad, all_reduce, get_rank, get_world_size, share
from equipart.methods import Batch
from equipart.randomness import seed_torch
from equipart.training.feed import Piece
from equipart.training.run import Run

Outputs = dict[str, Tensor]  # each [views, rows, dim]


class Stepper:
    def __init__(self, run: Run) -> None:
        self.run, self.method, self.group = run, run.method, run.setup.group
        self.statistics = RunningStatistics(run.method)
        self.in_pieces = run.feed.piece_size < run.timeline.batch_size
        self.model: Callable[[Sequence[Tensor]], Outputs] = run.method
        if get_world_size() > 1 and not self.in_pieces:
            self.model = _data_parallel(run.method)

    @torch.no_grad()
    def start_epoch(self, epoch: int, after_batch: Callable[[], None]) -> None:
        self.method.start_epoch(epoch, self._whole_data(epoch, after_batch))

    def take(self, step: int, pieces: list[Piece]) -> Tensor:
        """Take the step that follows `step` steps, and return this rank's loss, a scalar."""
        indices = _indices(pieces)
        if len(indices) < 2:  # There is nothing to balance or to normalise over.
            return torch.full((), torch.nan, device=self.run.device)
        before = self.statistics.save()
        # Compiled code is for full batches; a rare short one is not worth a compilation.
        with self.run.compiled_if(len(indices) == self.run.timeline.batch_size):
            batch, loss = self._backward_in_pieces(step, pieces) if self.in_pieces else self._backward(step, pieces)
        with torch.no_grad(), record_function("equipart: update"):
            for weight in self.method.frozen(batch.epoch):
                weight.grad = None
            finite = self.run.updater.apply(step)
            self.statistics.load(torch.where(finite, self.statistics.save(), before))
            self.method.after_step(batch)
            self.run.health.observe(indices, batch.outputs["embeddings"])
        return loss.detach()

    def _backward(self, step: int, pieces: list[Piece]) -> tuple[Batch, Tensor]:
        batch = self._gather(step, pieces, [self._embed(self.model, step, 0, pieces[0])])
        return batch, self._backward_from_loss(batch)

    def _backward_in_pieces(self, step: int, pieces: list[Piece]) -> tuple[Batch, Tensor]:
        """Embed without a graph, differentiate the whole batch's loss, then embed each piece again to carry it on."""
        before = self.statistics.save()
        with torch.no_grad():
            first_pass = [self._embed(self.model, step, number, piece) for number, piece in enumerate(pieces)]
        self.statistics.load(before)
        leaves = [{name: tensor.clone().requires_grad_() for name, tensor in outputs.items()} for outputs in first_pass]
        batch = self._gather(step, pieces, leaves)
        loss = self._backward_from_loss(batch)
        for number, (piece, ends) in enumerate(zip(pieces, leaves, strict=True)):
            again = self._embed(self.model, step, number, piece)
            names = [name for name in again if again[name].requires_grad and ends[name].grad is not None]
            torch.autograd.backward([again[name] for name in names], [ends[name].grad for name in names])
        _average_gradients(self.method.parameters())
        return batch, loss

    def _backward_from_loss(self, batch: Batch) -> Tensor:
        with record_function("equipart: loss"):
            loss = self.method.loss(batch)
        with record_function("equipart: backward"):
            self.run.updater.scaler.scale(loss).backward()
        return loss

    def _embed(self, model: Callable[[Sequence[Tensor]], Outputs], step: int, number: int, piece: Piece) -> Outputs:
        """This rank's share of a piece. The same arguments give the same views and the same dropout."""
        run, seed = self.run, self.run.settings.seed
        seed_torch(run.device, seed, step, get_rank(self.group), number)
        with record_function("equipart: views"):
            epoch = step // run.timeline.steps_per_epoch
            views = run.views(piece.images, seed=seed, epoch=epoch, dtype=run.precision.compute)
        with record_function("equipart: forward"), run.precision.autocast():
            return model(views)

    def _gather(self, step: int, pieces: list[Piece], outputs: list[Outputs]) -> Batch:
        gathered = {
            name: _join_rows(
                [
                    all_gather_with_grad(mine[name].transpose(0, 1), self.group, piece.sizes).transpose(0, 1)
                    for mine, piece in zip(outputs, pieces, strict=True)
                ]
            )
            for name in outputs[0]
        }
        indices, ranks = upload(_indices(pieces), self.run.device), get_world_size(self.group)
        mine = share(len(indices), get_rank(self.group), ranks)
        return Batch(gathered, indices, mine, ranks, step, self.run.timeline.epoch(step))

    def _whole_data(self, epoch: int, after_batch: Callable[[], None]) -> Iterator[Batch]:
        timeline = self.run.timeline
        step = epoch * timeline.steps_per_epoch
        for pieces in self.run.feed.whole_data():
            if len(_indices(pieces)) >= 2:
                before = self.statistics.save()
                with self.run.compiled_if(False):
                    # A step beyond the run's end, so that these are not the views that training is about to see.
                    outputs = [self._embed(self.method, timeline.steps + step, *each) for each in enumerate(pieces)]
                self.statistics.load(before)
                yield self._gather(step, pieces, outputs)
            after_batch()


class RunningStatistics:
    """All running means and variances as one vector, so that a forward pass can be undone in a few kernels."""

    def __init__(self, module: nn.Module) -> None:
        layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
        self.buffers = [buffer for layer in layers for buffer in layer.buffers() if buffer.is_floating_point()]
        self.sizes = [len(buffer) for buffer in self.buffers]

    def save(self) -> Tensor:
        return torch.cat(self.buffers) if self.buffers else torch.zeros(())

    def load(self, values: Tensor) -> None:
        if self.buffers:
            # Through `.data`, since a pending backward pass would take a new version of the buffers for a fault.
            torch._foreach_copy_([buffer.data for buffer in self.buffers], values.split(self.sizes))


def _indices(pieces: list[Piece]) -> np.ndarray:
    return np.concatenate([piece.indices for piece in pieces]) if pieces else np.empty(0, np.int64)


def _join_rows(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _data_parallel(module: nn.Module) -> DistributedDataParallel:
    """Buffers are equal on all ranks by construction. torch 2.11 has only the older name for saying so."""
    known = inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {
        "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
    }
    return DistributedDataParallel(module, **options)


def _average_gradients(parameters: Iterable[nn.Parameter]) -> None:
    gradients = [weight.grad for weight in parameters if weight.grad is not None]
    if get_world_size() > 1:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        all_reduce(flat)
        for gradient, total in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(total.view(gradient.shape) / get_world_size())
