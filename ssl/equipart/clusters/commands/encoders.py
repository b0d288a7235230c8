"""Which networks `cluster` embeds with, and how it reads files: as the flags say, or else as its folder did before."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torchvision

from equipart.clusters.commands.options import ClusterOptions
from equipart.clusters.folder.output import holds_clusters
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import ClusterModel, describe_reading, reading_for_model, unfitted_model
from equipart.clusters.normalisation import BandStatistics, check_bands, measure_bands, normalise_from_data
from equipart.common.console import say
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.models import Encoder, build_encoder, load_encoder
from equipart.models.encoder import is_export, join_encoders, not_an_encoder
from equipart.models.factory import identify_weights
from equipart.models.joined import Joined, is_joined, joined_name
from equipart.models.weight_file import WeightFile, describe_export, find_file, hub_name, trace_origin
from equipart.storage.records import CONFIG_FILE, MODEL_FILE, read_summary
from equipart.storage.result_folder import ResultFolder
from equipart.storage.tensor_file import is_others_file, load_tensors
from equipart_data import Images
from equipart_data.decoding.decoder import Decoder
from equipart_data.decoding.levels import mark_as_earlier

DEFAULT_ENCODER = "hf:facebook/dinov2-small"
DEFAULT_POOLING = "two_depths"
_HUB_PREFIXES = ("hf:", "timm:")
_PIXEL_FLAGS = ("background", "value_range", "max_pixels", "bands")  # kept only as long as the encoder is


@dataclass(frozen=True)
class NamedEncoder:
    """One --encoder."""

    spec: str
    size: int | None
    stored: ClusterModel | None  # None for published or others' weights, which are built only once they are needed
    pooling: str = "pooler"  # for a published one of transformers
    earlier: dict[str, Any] = field(default_factory=dict)  # its preprocessing in the output folder
    weights: Path | None = None  # a state dict for the architecture `spec`, in place of its published weights

    @classmethod
    def of(cls, spec: str) -> "NamedEncoder":
        stored = _load_stored_model(spec)
        path = Path(spec).expanduser()
        if stored is not None or spec.startswith(_HUB_PREFIXES) or not path.exists():
            return cls(spec, None, stored)
        if name := hub_name(path):
            return cls(name, None, None)
        if name := identify_weights(WeightFile.read(path)):
            return cls(name, None, None, weights=path)
        raise not_an_encoder(path)

    @property
    def name(self) -> str:
        return self.stored.encoder.name if self.stored and self.stored.encoder else self.spec

    def build(self, images: Images, *, fresh: bool = False) -> Encoder:
        """With `fresh`, published weights keep no earlier crop, mean or std. Collective."""
        if self.stored is None or self.stored.encoder is None:
            return self._build_published(images, fresh)
        encoder = self.stored.encoder
        check_bands(encoder, images)
        own = encoder.preprocessing
        measured = measure_bands(encoder, images)  # None for grey or RGB
        is_resized = self.size not in (None, own.size)
        is_misfit = measured is not None and not measured.fits(own.mean, own.std)
        is_renewed = fresh and (measured is not None or own.crop_fraction is not None)
        if not (is_resized or is_misfit or is_renewed):
            return encoder

        # Published weights have learnt neither the size nor the normalisation that they were stored with.
        parts = encoder.backbone.encoders if isinstance(encoder.backbone, Joined) else [encoder]
        if on_rank0(lambda: all(map(_has_published_weights, parts))):
            rebuilt = []
            for part in parts:
                size = self.size if is_resized else part.preprocessing.size
                published = NamedEncoder(part.name, size, None, part.pooling, asdict(part.preprocessing))
                # The size decides how far large files are reduced, and so the statistics.
                rebuilt.append(published._build_published(images, fresh, measured if size == own.size else None))
            return join_encoders(rebuilt)
        if is_resized:
            raise InputError(f"only a published encoder takes another size; {self.spec} works at {own.size} pixels")
        return encoder

    def _build_published(self, images: Images, fresh: bool, measured: BandStatistics | None = None) -> Encoder:
        encoder = _load_published(self.spec, self.size, images.channels, self.pooling, self.weights)
        if not fresh and self.earlier.get("size") == encoder.preprocessing.size:  # Its embeddings need their crop.
            encoder.preprocessing = replace(encoder.preprocessing, crop_fraction=self.earlier.get("crop_fraction"))
        normalise_from_data(encoder, images, earlier=None if fresh else self.earlier, measured=measured)
        return encoder


@dataclass(frozen=True)
class EncoderChoice:
    encoders: list[NamedEncoder]  # Several are joined.
    reading: dict[str, Any]  # options of `open_source`
    fresh: bool = False  # whether to distrust what was measured for the output folder

    @classmethod
    def of(cls, spec: str, size: int | None = None, pooling: str = "pooler") -> "EncoderChoice":
        """The choice where there is no output folder to take settings from."""
        encoder = replace(NamedEncoder.of(spec), size=size, pooling=pooling)
        return cls([encoder], reading_for_model(encoder.stored.reading) if encoder.stored else {})

    @classmethod
    def resolve(cls, options: ClusterOptions) -> "EncoderChoice":
        """Fill in the flags that are left out from the clusters in the output folder. Collective."""
        earlier = on_rank0(_EarlierSettings.read, options.out)
        encoders = _choose_encoders(options, earlier)
        return cls(encoders, _choose_reading(options, earlier, encoders), options.fresh)

    def build(self, inputs: Inputs, *, use_head: bool) -> ClusterModel:
        """The networks to embed `inputs` with, without centroids yet. Only a lone run keeps its head. Collective."""
        if inputs.matrix is not None:
            return unfitted_model(None, None)
        images = inputs.images["train"]
        encoders = [each.build(images, fresh=self.fresh) for each in self.encoders]
        stored = self.encoders[0].stored if use_head and len(encoders) == 1 else None
        model = unfitted_model(join_encoders(encoders), stored.head if stored else None)
        model.reading = describe_reading(images, self.reading)
        return model.eval()


@dataclass(frozen=True)
class _EarlierSettings:
    """How an output folder's images were embedded. Empty for a folder that holds no clusters of images."""

    name: str | None = None  # of the encoder
    size: int | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    damage: str | None = None  # why the stored model cannot be loaded
    parts: list[dict[str, Any]] = field(default_factory=list)  # the description of each --encoder

    @classmethod
    def read(cls, out: Path) -> "_EarlierSettings":
        ResultFolder(out).finish_move()
        if not holds_clusters(out):
            return cls()
        try:
            _, header = load_tensors(out / MODEL_FILE, "cluster model")
        except InputError as error:
            summary = read_summary(out, strict=False)
            if not summary.get("encoder"):
                return cls()
            return cls(summary["encoder"], summary.get("size"), summary.get("reading", {}), str(error))
        if not header["architecture"]:
            return cls()
        name = header["architecture"]["name"]
        parts = header["architecture"]["options"]["parts"] if is_joined(name) else [header]
        return cls(name, header["preprocessing"]["size"], header["reading"], parts=parts)

    def of_encoder(self, position: int, spec: str) -> tuple[str, dict[str, Any]]:
        """The pooling for `spec` as --encoder number `position`, and what is known of the preprocessing that it had."""
        if position < len(self.parts) and self.parts[position]["architecture"]["name"] == spec:
            had_two_depths = self.parts[position]["architecture"]["options"].get("pooling") == DEFAULT_POOLING
            return DEFAULT_POOLING if had_two_depths else "pooler", self.parts[position]["preprocessing"]
        return DEFAULT_POOLING, {"size": self.size} if spec == self.name else {}


def _choose_encoders(options: ClusterOptions, earlier: _EarlierSettings) -> list[NamedEncoder]:
    if earlier.damage and not options.encoders:
        raise InputError(f"{earlier.damage}. It held the encoder, {earlier.name}, so give --encoder again")
    specs = options.encoders or [DEFAULT_ENCODER if earlier.name is None else str(options.out)]
    sizes = options.sizes
    if len(sizes) not in (0, 1, len(specs)):
        raise InputError(f"give --size once, or once for each of the {len(specs)} --encoder; not {len(sizes)} times")
    encoders = []
    for position, spec in enumerate(specs):
        encoder = NamedEncoder.of(spec)
        pooling, preprocessing = earlier.of_encoder(position, encoder.spec)
        size = sizes[position % len(sizes)] if sizes else preprocessing.get("size")
        encoders.append(replace(encoder, size=size, pooling=pooling, earlier=preprocessing))
    return encoders


def _choose_reading(options: ClusterOptions, earlier: _EarlierSettings, encoders: list[NamedEncoder]) -> dict[str, Any]:
    """The options of `open_source`: as typed, or else as the folder had them, or else as a stored encoder did."""
    inherited = next((dict(each.stored.reading) for each in encoders if each.stored), {})
    inherited.pop("suffixes", None)  # They chose the images of another source.
    is_same_encoder = joined_name([each.name for each in encoders]) == earlier.name
    keys = [*(_PIXEL_FLAGS if is_same_encoder else ()), "suffixes", "image_column"]
    kept = {key: earlier.reading[key] for key in keys if key in earlier.reading and key not in options.reading}
    for key, value in kept.items():
        is_measured = key == "value_range" and (value == "source" or isinstance(value, dict))  # The source prints it.
        if key == "suffixes":
            say(f"keeping the earlier --suffixes {','.join(value)}; --suffixes all takes every image")
        elif value != getattr(Decoder(), key, None) and not is_measured:
            say(f"keeping the earlier --{key.replace('_', '-')} {value}")

    reading = inherited | kept
    if isinstance(reading.get("value_range"), dict):
        reading["value_range"] = "source" if options.fresh else mark_as_earlier(reading["value_range"])
    reading |= options.reading
    if list(reading.get("suffixes", ())) in ([], ["all"]):
        reading.pop("suffixes", None)
    return reading


def _load_published(name: str, size: int | None, channels: int, pooling: str, weights: Path | None = None) -> Encoder:
    options: dict[str, Any] = {"pooling": pooling} if name.startswith("hf:") else {}
    return build_encoder(name, size=size, channels=channels, pretrained=True, weights=weights, **options)


def _has_published_weights(encoder: Encoder) -> bool:
    """The name does not tell, since a run may have trained a network of that name."""
    is_named = encoder.name.startswith(_HUB_PREFIXES) or encoder.name in torchvision.models.list_models()
    if not is_named or encoder.origin.endswith("random"):
        return False
    expected = encoder.preprocessing
    try:
        published = _load_published(encoder.name, expected.size, len(expected.mean), encoder.pooling)
    except InputError:  # There are none to be had.
        return False
    theirs = published.backbone.state_dict()
    ours = encoder.backbone.state_dict()
    used = theirs.keys() - set(published.unused_parameters)  # The others may be drawn at random.
    return all(name in ours and torch.equal(ours[name].cpu(), theirs[name]) for name in used)


def _load_stored_model(spec: str) -> ClusterModel | None:
    """The model that equipart stored or exported at `spec`. None for a published encoder, or for others' weights."""
    if spec.startswith(_HUB_PREFIXES):
        return None
    path = Path(spec).expanduser()
    if not path.exists() and spec in torchvision.models.list_models():
        return None
    if not path.exists():
        raise InputError(f"the encoder {spec} is not a folder that exists, timm:NAME, hf:NAME or a torchvision model")
    is_exported = is_export(path)
    if not is_exported and is_others_file(find_file(path)):
        return None
    model = unfitted_model(load_encoder(path), None) if path.is_file() or is_exported else ClusterModel.load(path)
    if model.encoder is None:
        raise InputError(f"{path} was made from embeddings, and has no encoder")
    if is_exported:
        model.reading = describe_export(path if path.is_dir() else path.parent)["reading"]
    if path.is_file() or is_exported or (path / CONFIG_FILE).exists():  # Its origin is from before it was trained.
        parts = model.encoder.backbone.encoders if isinstance(model.encoder.backbone, Joined) else [model.encoder]
        for part in parts:
            part.origin = trace_origin(path if path.is_file() else path / MODEL_FILE, part.describe())
        model.encoder = join_encoders(parts)
    return model
