"""The parts of a run, and how settings become them."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from equipart.clusters.embed import open_loader
from equipart.devices import Precision
from equipart.distributed import convert_batch_norm, new_group
from equipart.evaluation.health import HealthMonitor
from equipart.methods import Method, Setup
from equipart.models import Encoder, Network
from equipart.randomness import seed_torch
from equipart.spatial import convert_network, halo_exchanger, spatial_groups
from equipart.tensor_file import under_prefix, with_prefix
from equipart.training.checkpoints import Checkpoint
from equipart.training.feed import Feed
from equipart.training.fitting import count_clusters
from equipart.training.recipe import is_pretrained
from equipart.training.settings import Settings
from equipart.training.timeline import Timeline
from equipart.training.update import Updater
from equipart_data import MultiCrop, Source

_ENCODER_KEYS = "method.student.encoder.backbone."


class Run:
    """Use as a context manager, which stops the loaders' workers."""

    def __init__(
        self, settings: Settings, source: Source, device: torch.device, checkpoint: Checkpoint | None = None
    ) -> None:
        self.settings, self.source, self.device = settings, source, device
        train, images, size = settings.train, source.splits["train"].images, settings.views[0].size
        self.notes: list[str] = []  # warnings to show before the first step
        self.precision = Precision.choose(train.precision, device)
        self.timeline = Timeline(len(images), min(train.batch_size, len(images)), train.epochs, train.drop_last)
        clusters, self.clusters_rule = count_clusters(settings.clusters, source)
        self._strips, group = (
            spatial_groups(settings.parallel.spatial) if settings.parallel.spatial > 1 else (None, None)
        )
        works_alone = settings.eval.cluster_method != "kmeans" or is_pretrained(settings.config["encoder"])
        self.rank0_alone = new_group([0]) if works_alone else None  # for what rank 0 fits by itself
        self.setup = Setup(
            num_images=len(images),
            batch_size=self.timeline.batch_size,
            epochs=train.epochs,
            clusters=clusters,
            large_views=sum(crop.count for crop in settings.views if crop.role == "global"),
            seed=settings.seed,
            group=group,
        )
        self.method = self._make_method(size, images.channels, checkpoint)
        self.updater = Updater(self.method, settings.optim, self.timeline, self.precision)
        self.health = HealthMonitor(len(images), self.method.student.head.dim).to(device, self.precision.weights)
        colours = self.method.student.encoder.preprocessing
        self.views = MultiCrop(settings.views, colours.mean, colours.std)
        self.loaders = {
            name: open_loader(split.images, device, size, train.workers) for name, split in source.splits.items()
        }
        self.feed = Feed(
            self.loaders["train"],
            self.timeline,
            seed=settings.seed,
            piece_size=train.micro_batch_size,
            group=self.setup.group,
        )
        self._note_unreached_phases()
        if checkpoint is not None:
            self.load_state_dict(checkpoint.state)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        for loader in self.loaders.values():
            loader.close()

    def state_dict(self) -> dict[str, Tensor]:
        """With the step, all that a continuation needs. Schedules, data order and randomness follow from the step."""
        return {
            name: tensor
            for prefix, part in self._stateful()
            for name, tensor in with_prefix(prefix, part.state_dict()).items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for prefix, part in self._stateful():
            part.load_state_dict(under_prefix(prefix, state))

    def compiled_if(self, wanted: bool) -> AbstractContextManager[Any]:
        """A context in which compiled networks run eagerly unless `wanted`."""
        if not self.settings.train.compile:
            return nullcontext()
        torch.compiler.cudagraph_mark_step_begin()
        return torch.compiler.set_stance("default" if wanted else "force_eager")

    def _stateful(self) -> list[tuple[str, Method | Updater | HealthMonitor]]:
        return [("method.", self.method), ("optimizer.", self.updater), ("health.", self.health)]

    def _make_encoder(self, size: int, channels: int, checkpoint: Checkpoint | None) -> Encoder:
        """A resumed run needs no `encoder.weights`: its checkpoint has the weights, and says what they expect."""
        weights = self.settings.config["encoder"].get("weights")
        if weights is None or checkpoint is None:
            return self.settings.encoder(size=size, channels=channels)
        state = under_prefix(_ENCODER_KEYS, checkpoint.state)
        if checkpoint.encoder is not None:
            return Encoder.restore(checkpoint.encoder, state)
        if Path(weights).exists():
            return self.settings.encoder(size=size, channels=channels)
        self.notes.append(f"{weights} is gone, so images are normalised as is usual for this encoder")
        has_small_stem = "layer1.0.conv1.weight" in state and state["conv1.weight"].shape[-1] == 3
        return self.settings.encoder(
            size=size, channels=channels, weights=None, pretrained=False, small_stem=has_small_stem
        )

    def _make_method(self, size: int, channels: int, checkpoint: Checkpoint | None) -> Method:
        settings = self.settings
        seed_torch(self.device, settings.seed)
        encoder = self._make_encoder(size, channels, checkpoint)
        encoder.freeze(settings.optim.frozen_fraction)
        encoder.has_frozen_statistics = settings.optim.frozen_batch_norm
        encoder.preprocessing = replace(encoder.preprocessing, size=max(1, round(size * settings.eval.size_factor)))
        seed_torch(self.device, settings.seed, 0)  # The head's start must not depend on where the encoder's came from.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            method = settings.method(encoder, self.setup)
        self.notes += [str(warning.message) for warning in caught]
        method.to(self.device, self.precision.weights, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        torch.backends.cudnn.benchmark = True
        for network in [part for part in method.modules() if isinstance(part, Network)]:
            convert_batch_norm(network, self.setup.group)
            if self._strips is not None:
                convert_network(network.encoder.backbone, halo_exchanger(settings.parallel.exchanger, self._strips))
            if settings.train.compile:
                network.compile(dynamic=False, mode="reduce-overhead" if settings.train.cuda_graphs else None)
        return method

    def _note_unreached_phases(self) -> None:
        epochs, warmup = self.timeline.epochs, self.settings.optim.warmup_epochs
        phases = {"optim.warmup_epochs": warmup} | {f"method.{key}": epoch for key, epoch in self.method.phases.items()}
        for key, epoch in phases.items():
            if epoch >= epochs:
                never = "starts" if key.endswith("start_epoch") else "ends"
                self.notes.append(f"{key}={epoch:g} is not below train.epochs={epochs}, so that phase never {never}")
