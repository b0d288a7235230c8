"""One step: views -> embeddings -> gather -> loss -> backward -> update."""

import inspect
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from equipart.common.precision import upload
from equipart.common.seeding import derive_seed, seed_torch
from equipart.distributed import all_gather_with_grad, all_reduce, get_rank, get_world_size, share
from equipart.distributed.batch_norm.counters import count_on_host, counting_layers
from equipart.distributed.shards import is_sharded
from equipart.distributed.stop import Interrupted, progress
from equipart.evaluation.health import START_IMAGES, compared_views
from equipart.methods import Batch, Method, Views
from equipart.models.drop_path import KEY_LIMIT, draws
from equipart.training.batches import MicroBatch
from equipart.training.memory import statistics_kept
from equipart.training.run import Run
from equipart_data import Preprocessing
from equipart_data.loading.batch import ImageBatch
from equipart_data.randomness import METHOD_STREAM, sample_keys

Outputs = dict[str, Tensor]  # each [V, B, D], or [N, ...] if it stays on its rank
Model = Callable[[Views], Outputs]


class Trainer:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.method = run.method
        self.group = run.setup.group
        self.statistics = RunningStatistics(run.method)
        self.counting = [] if run.settings.train.compile else counting_layers(run.method)  # The compiler fuses them.
        self.caches_gradients = run.batches.micro_batch_size < run.schedule.batch_size
        groups = groupby(run.settings.views, key=lambda crop: (crop.size, crop.role))  # as `MultiCrop` stacks them
        self.roles = [str(role) for (_, role), _ in groups]
        self.model: Model = run.sharded or run.method
        self._weights_kept = partial(run.sharded.keeping_weights, self.caches_gradients) if run.sharded else nullcontext
        self.ddp: Model | None = None
        if get_world_size() > 1 and not self.caches_gradients and run.sharded is None:
            # A user's optimiser may keep a gradient, which the next step would overwrite in DDP's bucket.
            self.ddp = _data_parallel(run.method, gradient_as_bucket_view=run.settings.optim._target_ is None)

    @torch.no_grad()
    def start_epoch(self, epoch: int) -> None:
        """If it is `Interrupted`, the state to be saved is left as it was, since the resumed run calls it again."""
        if type(self.method).start_epoch is not Method.start_epoch:
            before = _copy_for_saving(self.method) if epoch > 0 else {}  # Step 0 is never saved.
            try:
                self.method.start_epoch(epoch, self._whole_data(epoch))
            except Interrupted:
                self.method.load_state_dict(before, strict=False)
                raise
        if epoch == 0:
            self._measure_start()

    def _measure_start(self) -> None:
        """What the health check compares with. The first steps would not do: a faulty loss sinks them, and recovers."""
        run = self.run
        steps = min(math.ceil(START_IMAGES / run.schedule.batch_size), run.schedule.steps // 4)
        if steps == 0:
            return
        with statistics_kept(self.method):
            for step, micro_batches in enumerate(run.batches.preview(steps)):
                if len(_indices(micro_batches)) >= 2:
                    run.health.matching.observe_start(compared_views(self._embed_aside(step, micro_batches).outputs))
        run.batches.waiting.reset()
        run.first_step_began = time.perf_counter()

    def train_step(self, step: int, micro_batches: list[MicroBatch]) -> Tensor:
        """Take zero-based `step`, and return this rank's loss, a scalar."""
        indices = _indices(micro_batches)
        if len(indices) < 2:  # There is nothing to balance or to normalise over.
            return torch.full((), torch.nan, device=self.run.device)

        statistics = self.statistics.save()
        # Compiled code is for full batches; a rare short one is not worth a compilation.
        with self.run.compiled_if(len(indices) == self.run.schedule.batch_size), self._weights_kept():
            if self.caches_gradients:
                batch, loss = self._forward_backward_cached(step, micro_batches)
            else:
                batch, loss = self._forward_backward(step, micro_batches)
        if self.ddp is None:
            _average_gradients(self.method.parameters())

        with torch.no_grad(), record_function("equipart: update"):
            for weight in self.method.frozen(batch.epoch):
                weight.grad = None
            is_finite = self.run.optimizer.step(step)
            if (self.run.settings.parallel.batch_norm_ranks or math.inf) < get_world_size():
                self.statistics.average_change(statistics)
            # A skipped step must leave no trace in batch norm either.
            self.statistics.restore_unless(is_finite, statistics)
            self.method.after_step(batch)
            self.run.health.observe(indices, compared_views(batch.outputs))
        return loss.detach()

    def _forward_backward(self, step: int, micro_batches: list[MicroBatch]) -> tuple[Batch, Tensor]:
        batch = self._gather(step, micro_batches, self._forward_all(self.ddp or self.model, step, micro_batches))
        return batch, self._backward(batch)

    def _forward_backward_cached(self, step: int, micro_batches: list[MicroBatch]) -> tuple[Batch, Tensor]:
        """Gradient caching (Gao et al. 2021).

        Embed without a graph, differentiate the whole batch's loss by the outputs, and then embed each micro-batch
        again to back-propagate its part of that gradient.
        """
        statistics = self.statistics.save()
        with torch.no_grad():
            first_pass = self._forward_all(self.model, step, micro_batches)
        self.statistics.load(statistics)

        cached = [{name: _as_leaf(tensor) for name, tensor in outputs.items()} for outputs in first_pass]
        batch = self._gather(step, micro_batches, cached)
        loss = self._backward(batch)

        for number, (micro_batch, leaves) in enumerate(zip(micro_batches, cached, strict=True)):
            outputs = self._forward(self.model, step, number, micro_batch)
            names = [name for name in outputs if outputs[name].requires_grad and leaves[name].grad is not None]
            with self._recomputing():
                torch.autograd.backward([outputs[name] for name in names], [leaves[name].grad for name in names])
        return batch, loss

    def _forward_all(self, model: Model, step: int, micro_batches: list[MicroBatch]) -> list[Outputs]:
        return [self._forward(model, step, number, micro_batch) for number, micro_batch in enumerate(micro_batches)]

    def _forward(self, model: Model, step: int, number: int, micro_batch: MicroBatch) -> Outputs:
        """This rank's shard of a micro-batch. The same arguments give the same views and the same dropout."""
        run = self.run
        seed = run.settings.seed
        seed_torch(run.device, seed, step, get_rank(self.group), number)
        with record_function("equipart: views"), run.batches.waiting.running():
            epoch = step // run.schedule.steps_per_epoch
            tensors = run.views(micro_batch.images, seed=seed, epoch=epoch, dtype=run.precision.compute)
        true_step = step % run.schedule.steps  # `_embed_aside` counts from the run's end.
        views = Views(
            tensors,
            roles=self.roles,
            indices=micro_batch.images.indices,
            step=true_step,
            epoch=run.schedule.epoch(true_step),
            seed=derive_seed(seed, step),
            renderer=partial(self._render, micro_batch.images, epoch),
        )
        keys = self._keys(views)
        with (
            record_function("equipart: forward"),
            run.precision.autocast(),
            draws.using(keys),
            count_on_host(self.counting),
        ):
            return model(views)

    def _render(self, images: ImageBatch, epoch: int, preprocessing: Preprocessing, whole: bool) -> Tensor:
        """`Views.render`."""
        run = self.run
        with torch.autocast(run.device.type, enabled=False):
            if whole:
                return preprocessing(images, dtype=run.precision.compute)[None]
            views = run.views.global_views_for(preprocessing)
            return views(images, seed=run.settings.seed, epoch=epoch, dtype=run.precision.compute)[0]

    def _keys(self, views: Views) -> Tensor | None:
        """[B_local], for drop-path and dropout. They are independent of `Views.uniform`."""
        if not (self.run.has_dropping_layers and len(views.indices)):
            return None
        keys = sample_keys(METHOD_STREAM, views.seed, 1, views.indices) % KEY_LIMIT
        return upload(keys.astype(np.int64), self.run.device)

    def _backward(self, batch: Batch) -> Tensor:
        seed_torch(self.run.device, self.run.settings.seed, batch.step)  # All ranks draw alike for the gathered batch.
        with record_function("equipart: loss"):
            loss = self.method.loss(batch)
        with record_function("equipart: backward"), self._recomputing():
            self.run.optimizer.scaler.scale(loss).backward()
        return loss

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """For a backward pass, so that the blocks which run again in it leave nothing behind."""
        recomputes = self.run.settings.train.activation_checkpointing
        with draws.using(None), statistics_kept(self.method.student.encoder) if recomputes else nullcontext():
            yield

    def _gather(self, step: int, micro_batches: list[MicroBatch], rank_outputs: list[Outputs]) -> Batch:
        """The global batch, from this rank's outputs for each micro-batch."""
        gathered = {}
        local = {}
        for name in rank_outputs[0]:
            if name in self.method.local_outputs:
                local[name] = torch.cat([outputs[name] for outputs in rank_outputs])
                continue
            parts = []
            for outputs, micro_batch in zip(rank_outputs, micro_batches, strict=True):
                batch_first = outputs[name].transpose(0, 1)
                parts.append(all_gather_with_grad(batch_first, self.group, micro_batch.sizes).transpose(0, 1))
            gathered[name] = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

        indices = upload(_indices(micro_batches), self.run.device)
        world_size = get_world_size(self.group)
        shard = share(len(indices), get_rank(self.group), world_size)
        return Batch(gathered, indices, shard, world_size, step, self.run.schedule.epoch(step), local)

    def _whole_data(self, epoch: int) -> Iterator[Batch]:
        step = epoch * self.run.schedule.steps_per_epoch
        batches = self.run.batches.whole_data()
        total = self.run.schedule.num_images // self.run.schedule.batch_size
        for micro_batches in progress(batches, "embedding images: batch", total, group=self.group, obeys_deadline=True):
            if len(_indices(micro_batches)) >= 2:
                yield self._embed_aside(step, micro_batches)

    def _embed_aside(self, step: int, micro_batches: list[MicroBatch]) -> Batch:
        """A forward pass that is no part of a step, and leaves the running statistics alone."""
        statistics = self.statistics.save()
        with self.run.compiled_if(False), self._weights_kept():
            # A step beyond the run's end, so that these are not the views that training is about to see.
            outputs = self._forward_all(self.model, self.run.schedule.steps + step, micro_batches)
        self.statistics.load(statistics)
        return self._gather(step, micro_batches, outputs)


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
            # Through `.data`, since autograd would refuse buffers that changed before a pending backward pass.
            torch._foreach_copy_([buffer.data for buffer in self.buffers], values.split(self.sizes))

    def average_change(self, saved: Tensor) -> None:
        """Make the ranks equal again, after groups of them have each updated the `saved` statistics."""
        if self.buffers:
            change = self.save() - saved
            all_reduce(change)
            self.load(saved + change / get_world_size())

    def restore_unless(self, condition: Tensor, saved: Tensor) -> None:
        """`condition` is a bool scalar, which stays on the device."""
        if self.buffers:
            self.load(torch.where(condition, self.save(), saved))


def _copy_for_saving(method: Method) -> dict[str, Tensor]:
    """What a checkpoint would take from this rank. Whole tensors come from rank 0, and need no room on its device."""
    state = method.state_dict()
    shards = {name: tensor.clone() for name, tensor in state.items() if is_sharded(tensor)}
    wholes = {name: state[name].to("cpu", copy=True) for name in state if get_rank() == 0 and name not in shards}
    return shards | wholes


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.clone().requires_grad_(tensor.is_floating_point())


def _indices(micro_batches: list[MicroBatch]) -> np.ndarray:
    if not micro_batches:
        return np.empty(0, np.int64)
    return np.concatenate([micro_batch.indices for micro_batch in micro_batches])


def _data_parallel(module: nn.Module, **options: Any) -> DistributedDataParallel:
    """Without syncing buffers, which are equal on all ranks by construction."""
    has_newer_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # after torch 2.11
    options["forward_sync_buffers" if has_newer_name else "broadcast_buffers"] = False
    return DistributedDataParallel(module, **options)


def _average_gradients(parameters: Iterable[nn.Parameter]) -> None:
    """FSDP2 has averaged those of sharded weights itself."""
    world_size = get_world_size()
    if world_size == 1:
        return
    gradients = [weight.grad for weight in parameters if weight.grad is not None and not is_sharded(weight)]
    if not gradients:
        return
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    all_reduce(flat)
    totals = flat.split([gradient.numel() for gradient in gradients])
    for gradient, total in zip(gradients, totals, strict=True):
        gradient.copy_(total.view(gradient.shape) / world_size)
