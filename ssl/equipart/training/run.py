"""A run in memory: the parts that are built from its settings, and their state."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from equipart.clusters.commands.encoders import DEFAULT_POOLING, EncoderChoice
from equipart.clusters.embed import Features
from equipart.clusters.inputs import Inputs, choose_scored_split
from equipart.clusters.normalisation import normalise_from_data
from equipart.common.precision import Precision
from equipart.common.seeding import seed_torch
from equipart.distributed import convert_batch_norm, get_world_size
from equipart.distributed.batch_norm.layers import batch_norm_group
from equipart.errors import InputError, add_memory_advice, memory_advice
from equipart.evaluation.health import HealthMonitor
from equipart.methods import FrozenTeacher, Method, Setup
from equipart.models import Encoder, Head, Network
from equipart.models.drop_path import draw_per_image
from equipart.models.layers import RGB_OR_GREY
from equipart.models.tiny import use_batch_last
from equipart.spatial import convert_network, halo_exchanger, spatial_groups
from equipart.storage.tensor_file import under_prefix, with_prefix
from equipart.training.batches import BatchIterator, ReadFailures, shuffled_blocks
from equipart.training.checkpoints import (
    Checkpoint,
    Checkpoints,
    state_to_load,
    state_to_store,
)
from equipart.training.config.fit_to_data import accepts_size, count_clusters
from equipart.training.config.limits import advice_for_embedding, advice_for_encoder, advice_for_method, advice_for_step
from equipart.training.config.recipe import is_pretrained
from equipart.training.config.settings import Settings
from equipart.training.memory import ShardedMethod, recompute_blocks
from equipart.training.optim.optimizer import ScheduledOptimizer
from equipart.training.optim.schedules import Schedule
from equipart.training.run_images import with_run_cache
from equipart.training.scoring import Scorer, choose_networks, scoring_precision
from equipart_data import Images, MultiCrop, Source
from equipart_data.augment.views import Augmentation
from equipart_data.loading.loader import open_loader


class Run:
    """The networks, optimiser, batches and scorer of one attempt. Building one is collective.

    As a context, it frees its CUDA graphs and stops the loader's workers. With a `checkpoint`, it has that state.
    Only with a `run_dir` can it cache images.
    """

    def __init__(
        self,
        settings: Settings,
        source: Source,
        device: torch.device,
        checkpoint: Checkpoint | None = None,
        run_dir: Path | None = None,
    ) -> None:
        self.settings = settings
        self.source = source
        self.device = device
        self.inputs = choose_scored_split(Inputs.from_source(source), settings.eval.split, "eval.split=")
        self.warnings: list[str] = []  # to show before the first step
        self.first_step_began = 0.0  # by `time.perf_counter`, if the start was measured before it

        options = settings.train
        images = source.splits["train"].images
        self.precision = Precision.choose(options.precision, device)
        self._spatial_group = None
        data_group = None
        if settings.parallel.spatial > 1:
            self._spatial_group, data_group = spatial_groups(settings.parallel.spatial)
        clusters, self.clusters_rule = count_clusters(settings.clusters, source)
        self.setup = make_setup(settings, images, len(images), clusters, data_group)
        self.schedule = Schedule(len(images), self.setup.batch_size, options.epochs, options.drop_last)

        # The frozen encoder is needed only at the end, but a missing one must not cost the training before that.
        self.frozen = build_frozen_encoder(settings, self.inputs)
        self.has_baseline = is_pretrained(settings.config["encoder"]) and self.frozen is None
        with memory_advice(advice_for_method(settings.config)):
            self.method = self._make_method(checkpoint)
            self.teachers = FrozenTeachers(self.method)
            embedding_dim = _embedding_dim(self.method.student, device, self.precision.weights)
            self.has_dropping_layers = draw_per_image(self.method)
            is_sharded = settings.parallel.shard and get_world_size() > 1
            self.sharded = ShardedMethod(self.method, self.precision) if is_sharded else None
            self.optimizer = ScheduledOptimizer(self.method, settings.optim, self.schedule, self.precision)
        self.health = HealthMonitor(len(images), embedding_dim).to(device, self.precision.weights)

        preprocessing = self.method.student.encoder.preprocessing
        is_whole = preprocessing.crop_fraction is None
        augment = self._make_augmentation()
        self.views = MultiCrop(settings.views, preprocessing.mean, preprocessing.std, augment, squash=is_whole)
        view_size = settings.views[0].size
        size = max([view_size, *(teacher.encoder.preprocessing.size for teacher in self.teachers.values())])
        if options.cache_images and run_dir is not None:
            self.source = with_run_cache(source, run_dir, view_size, size)
            images = self.source.splits["train"].images
            self.inputs = replace(self.inputs, images=self.inputs.images | {"train": images})
        self.loader = open_loader(images, device, size, options.workers, shuffled_blocks(options, images))
        self.batches = BatchIterator(
            self.loader, self.schedule, seed=settings.seed, micro_batch_size=options.micro_batch_size, group=data_group
        )
        self.scorer = self._make_scorer()
        self._warn_of_unreached_phases()
        if checkpoint is not None:
            self.load_state_dict(checkpoint.state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        add_memory_advice(error, advice_for_step(self.settings.config))
        if self.settings.train.cuda_graphs:  # NCCL cannot end a process group while a graph holds its calls.
            torch.compiler.reset()
        self.loader.close()

    def state_dict(self) -> dict[str, Tensor]:
        """With the step, all that resuming needs. Schedules, data order and randomness follow from the step.

        With `parallel.shard`, some of the tensors are DTensors.
        """
        state: dict[str, Tensor] = {}
        for prefix, part in self._stateful().items():
            state |= with_prefix(prefix, part.state_dict())
        return state_to_store(self.method, state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """`state` has whole tensors, even with `parallel.shard`. Collective."""
        state = state_to_load(self.method, state)
        for prefix, part in self._stateful().items():
            part.load_state_dict(under_prefix(prefix, state))

    def result(self) -> Network:
        """The network to evaluate and save, with all of its weights on this rank. Collective."""
        return self.method.result if self.sharded is None else self.sharded.whole_result()

    def embed(self, encoder: Encoder, rows: np.ndarray | None = None, *, may_use_cache: bool = False) -> Features:
        """`Scorer.embed`, with advice on the run's settings if memory runs out."""
        with memory_advice(advice_for_embedding(self.settings.config)):
            return self.scorer.embed(encoder, rows, may_use_cache=may_use_cache)

    def score(self) -> dict[str, float]:
        """Score the networks as they are now, cheaply: from the cache, and with no frozen encoder. Collective."""
        encoder, head = choose_networks(self.result(), self.settings.eval, frozen=None)
        with self.eval_mode():
            features = self.embed(encoder, may_use_cache=True)
            return self.scorer.score(features, self.scorer.cluster(features, head))

    @contextmanager
    def compiled_if(self, wanted: bool) -> Iterator[None]:
        """A block in which compiled networks run eagerly unless `wanted`."""
        options = self.settings.train
        with ExitStack() as contexts:
            if options.compile:
                torch.compiler.cudagraph_mark_step_begin()
                contexts.enter_context(torch.compiler.set_stance("default" if wanted else "force_eager"))
            if options.cuda_graphs:
                # torch cuts a graph at DDP's buckets, to send gradients early. Here fewer launches matter more.
                contexts.enter_context(torch._dynamo.config.patch(optimize_ddp=False))
            yield

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        frozen = _in_eval_mode(self.method)
        self.method.eval()
        try:
            yield
        finally:
            _train_except(self.method, frozen)

    def _stateful(self) -> dict[str, "FrozenTeachers | Method | ScheduledOptimizer | HealthMonitor | ReadFailures"]:
        """By the prefix of their keys in a checkpoint."""
        return {
            "teachers.": self.teachers,
            "method.": self.method,
            "optimizer.": self.optimizer,
            "health.": self.health,
            "unreadable.": self.batches.failures,
        }

    def _make_scorer(self) -> Scorer:
        settings, setup = self.settings, self.setup
        precision = scoring_precision(self.precision, settings.eval)
        max_batch_size = math.inf
        if self.device.type == "cuda":  # No more than training has shown to fit.
            max_batch_size = math.ceil(self.batches.micro_batch_size * setup.large_views / get_world_size(setup.group))
        workers = settings.train.workers
        return Scorer(
            self.inputs, setup.clusters, settings.eval, settings.seed, precision, setup.group, workers, max_batch_size
        )

    def _make_augmentation(self) -> Augmentation | None:
        if self.settings.augment is None:
            return None
        augment = self.settings.augment()
        if not callable(augment):
            raise InputError("augment._target_ must be a class, or return a function, that takes (views, draws)")
        return augment.to(self.device, self.precision.weights) if isinstance(augment, nn.Module) else augment

    def _make_method(self, checkpoint: Checkpoint | None) -> Method:
        settings = self.settings
        initial = None
        if settings.init_from and checkpoint is None:
            initial = Checkpoints(Path(settings.init_from)).load_initial()
        seed_torch(self.device, settings.seed)
        encoder = build_run_encoder(settings, self.inputs.images["train"], checkpoint, initial)
        seed_torch(self.device, settings.seed, 0)  # The head's initial weights must not depend on the encoder's.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            method = settings.method(encoder.train(), self.setup)
        self.warnings += [str(warning.message) for warning in caught]
        method.to(self.device, self.precision.weights, memory_format=torch.channels_last)  # type: ignore[call-overload]
        _train_except(method, _in_eval_mode(method))
        if initial is not None:
            initial.copy_networks(method)
        self._convert_networks(method)
        return method

    def _convert_networks(self, method: Method) -> None:
        """In place, for the hardware: recomputation, batch norm over ranks, spatial sharding and compilation."""
        options, parallel = self.settings.train, self.settings.parallel
        if not options.compile and self._spatial_group is None:
            use_batch_last(method, self.device, self.precision.compute)
        if options.activation_checkpointing:
            recompute_blocks(method.student.encoder.backbone)
            # Drop-path counts its draws inside a block, which would otherwise keep the block from being compiled.
            torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        torch.backends.cudnn.benchmark = True
        group_size = parallel.batch_norm_ranks
        statistics_group = self.setup.group if group_size is None else batch_norm_group(group_size)
        for network in [part for part in method.modules() if isinstance(part, Network)]:
            convert_batch_norm(network, statistics_group)
            if self._spatial_group is not None:
                convert_network(network.encoder.backbone, halo_exchanger(parallel.exchanger, self._spatial_group))
            if options.compile:
                mode = "reduce-overhead" if options.cuda_graphs else None
                network.compile(dynamic=False, mode=mode)
                network.forward_patches = torch.compile(network.forward_patches, dynamic=False, mode=mode)  # type: ignore[method-assign]

    def _warn_of_unreached_phases(self) -> None:
        epochs = self.schedule.epochs
        phases = {"optim.warmup_epochs": self.settings.optim.warmup_epochs}
        phases |= {f"method.{key}": epoch for key, epoch in self.method.phases.items()}
        for key, epoch in phases.items():
            if epoch >= epochs:
                verb = "starts" if key.endswith("start_epoch") else "ends"
                self.warnings.append(f"{key}={epoch:g} is not below train.epochs={epochs}, so that phase never {verb}")


class FrozenTeachers(dict[str, FrozenTeacher]):
    """A method's frozen teachers, by their names in it. Their state is their checksums."""

    def __init__(self, method: Method) -> None:
        super().__init__({name: part for name, part in method.named_modules() if isinstance(part, FrozenTeacher)})

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(teacher.checksum) for name, teacher in self.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, teacher in self.items():
            if name in state and int(state[name]) != teacher.checksum:
                raise InputError(
                    f"the teacher {teacher.encoder.name} ({teacher.encoder.origin}) has other weights than this run "
                    "has learnt from. Give it the earlier ones, or start a new run from this one with init_from="
                )


def make_setup(settings: Settings, images: Images, num_images: int, clusters: int, group: ProcessGroup | None) -> Setup:
    """What a method is told of its run. Its teachers are opened for the bands of `images`."""

    def open_encoder(name: str, size: int | None = None) -> Encoder:
        with torch.random.fork_rng(devices=[]):  # The ranks may draw differently, and the heads are made next.
            try:
                return EncoderChoice.of(name, size).encoders[0].build(images)
            except InputError as error:
                raise InputError(f"the method cannot open its teacher (method.teacher): {error}") from error

    return Setup(
        num_images=num_images,
        batch_size=min(settings.train.batch_size, num_images),
        epochs=settings.train.epochs,
        clusters=clusters,
        large_views=sum(crop.count for crop in settings.views if crop.role == "global"),
        seed=settings.seed,
        group=group,
        open_encoder=open_encoder,
    )


def build_run_encoder(
    settings: Settings, images: Images, checkpoint: Checkpoint | None, initial: Checkpoint | None = None
) -> Encoder:
    """A new encoder, or one for the run's own `checkpoint` or the `initial` one of `init_from`. Collective."""
    node = settings.config["encoder"]
    size = settings.views[0].size
    stored = initial or checkpoint
    build = partial(settings.encoder, size=size, channels=images.channels)
    with memory_advice(advice_for_encoder(settings.config)):
        encoder = build() if stored is None else stored.build_encoder(build, node)
    if stored is None or stored.encoder is None:
        normalise_from_data(encoder, images, settings.train.workers)
    elif initial is not None and images.channels not in RGB_OR_GREY and not {"pixel_mean", "pixel_std"} & node.keys():
        encoder.has_own_normalisation = False  # It goes on learning from other bands, and keeps its values if they fit.
        normalise_from_data(encoder, images, settings.train.workers, earlier=asdict(encoder.preprocessing))
    if initial is not None:  # Only a resumed run keeps its checkpoint's crop.
        encoder.preprocessing = replace(encoder.preprocessing, crop_fraction=node.get("crop_fraction"))
    encoder.preprocessing = replace(encoder.preprocessing, size=max(1, round(size * settings.eval.size_factor)))
    encoder.freeze(settings.optim.frozen_fraction)
    encoder.has_frozen_statistics = settings.optim.frozen_batch_norm
    if checkpoint is None:
        _check_view_sizes(encoder, settings)
    return encoder


def build_frozen_encoder(settings: Settings, inputs: Inputs) -> Encoder | None:
    """`eval.frozen_encoder`, as `equipart cluster` would build it. Collective."""
    spec = settings.eval.frozen_encoder
    if spec is None:
        return None
    return EncoderChoice.of(spec, pooling=DEFAULT_POOLING).build(inputs, use_head=False).encoder


@torch.no_grad()
def _embedding_dim(network: Network, device: torch.device, dtype: torch.dtype) -> int:
    """A head may be any module, so only its output tells."""
    if isinstance(network.head, Head):
        return network.head.dim
    frozen = _in_eval_mode(network)
    embeddings = network.head.eval()(torch.zeros(2, network.encoder.dim, device=device, dtype=dtype))
    _train_except(network, frozen)
    return int(embeddings.shape[-1])


def _in_eval_mode(method: nn.Module) -> list[nn.Module]:
    return [module for module in method.modules() if not module.training]


def _train_except(method: nn.Module, frozen: list[nn.Module]) -> None:
    """What a method has put in evaluation mode stays there, so that a frozen network keeps its statistics."""
    method.train()
    for module in frozen:
        module.training = False


def _check_view_sizes(encoder: Encoder, settings: Settings) -> None:
    """Building the encoder has tried only the global views' size."""
    built_for = settings.views[0].size
    remedies = {encoder.preprocessing.size: ["eval.size_factor=1"]}
    for name, crop in settings.config["views"].items():
        if crop.get("count", 1):
            remedies.setdefault(crop["size"], []).append(f"views.{name}.count=0")
    remedies.pop(built_for, None)
    refused = [size for size in remedies if not accepts_size(encoder, size)]
    if refused:
        remedy = " ".join(override for size in refused for override in remedies[size])
        sizes = " or ".join(map(str, refused))
        raise InputError(
            f"the encoder {encoder.name} takes images of {built_for} pixels, but not {sizes}; add {remedy}"
        )
