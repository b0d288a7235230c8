"""Which networks `cluster` embeds with, and how it reads files: as the flags say, or else as its folder did before."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torchvision

from equipart.clusters.folder.output import holds_clusters
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import ClusterModel, reading_options, unfitted_model
from equipart.clusters.normalisation import check_bands, normalisation_fits, normalise_from_data
from equipart.clusters.stored_levels import reading_for_model
from equipart.common.console import say
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.models import Encoder, build_encoder, load_encoder
from equipart.models.encoder import join_encoders
from equipart.models.joined import Joined, is_joined, joined_name
from equipart.models.layers import RGB_OR_GREY
from equipart.storage.records import MODEL_FILE, read_summary
from equipart.storage.staging import settle
from equipart.storage.tensor_file import load_tensors
from equipart_data import Images
from equipart_data.decoding.decoder import Decoder
from equipart_data.decoding.levels import to_check

DEFAULT_ENCODER = "hf:facebook/dinov2-small"
DEFAULT_POOLING = "two_depths"
_HUB_PREFIXES = ("hf:", "timm:")
_READING_FLAGS = ("background", "value_range", "max_pixels", "bands")


@dataclass(frozen=True)
class NamedEncoder:
    """One --encoder."""

    spec: str
    size: int | None
    stored: ClusterModel | None  # None for a published encoder, which is built only once it is needed
    pooling: str = "pooler"  # for a published one of transformers
    earlier: dict[str, Any] = field(default_factory=dict)  # its preprocessing in the output folder

    @property
    def name(self) -> str:
        return self.stored.encoder.name if self.stored and self.stored.encoder else self.spec

    def build(self, images: Images, *, fresh: bool = False) -> Encoder:
        """With `fresh`, published weights keep no earlier crop, mean or std. Collective."""
        if self.stored is None or self.stored.encoder is None:
            return self._build_published(images, fresh)
        encoder = self.stored.encoder
        check_bands(encoder, images)
        is_resized = self.size not in (None, encoder.preprocessing.size)
        is_inherited = images.channels not in RGB_OR_GREY or encoder.preprocessing.crop_fraction is not None
        if is_resized or (fresh and is_inherited) or not normalisation_fits(encoder, images):
            # Published weights have learnt neither the size nor the normalisation that they were stored with.
            parts = encoder.backbone.encoders if isinstance(encoder.backbone, Joined) else [encoder]
            if on_rank0(lambda: all(map(_has_published_weights, parts))):
                return join_encoders([self._like(part, is_resized).build(images, fresh=fresh) for part in parts])
        if is_resized:
            own_size = encoder.preprocessing.size
            raise InputError(f"--size is for published encoders; {self.spec} works at {own_size} pixels")
        return encoder

    def _like(self, encoder: Encoder, is_resized: bool) -> "NamedEncoder":
        size = self.size if is_resized else encoder.preprocessing.size
        return NamedEncoder(encoder.name, size, None, encoder.pooling, encoder.describe()["preprocessing"])

    def _build_published(self, images: Images, fresh: bool) -> Encoder:
        encoder = _published(self.spec, self.size, images.channels, self.pooling)
        if not fresh and self.earlier.get("size") == encoder.preprocessing.size:  # Its embeddings need their crop.
            encoder.preprocessing = replace(encoder.preprocessing, crop_fraction=self.earlier.get("crop_fraction"))
        normalise_from_data(encoder, images, earlier=None if fresh else self.earlier)
        return encoder


@dataclass(frozen=True)
class EncoderChoice:
    encoders: list[NamedEncoder]  # Several are joined.
    reading: dict[str, Any]  # options of `open_source`
    fresh: bool = False  # whether to distrust what was measured for the output folder

    @classmethod
    def of(cls, spec: str, size: int | None = None, pooling: str = "pooler") -> "EncoderChoice":
        """The choice where there is no output folder to take settings from."""
        stored = _load_stored_model(spec)
        return cls([NamedEncoder(spec, size, stored, pooling)], reading_for_model(stored.reading) if stored else {})

    @classmethod
    def resolve(
        cls, specs: list[str], sizes: list[int], reading: dict[str, Any], out: Path, *, fresh: bool = False
    ) -> "EncoderChoice":
        """Fill in the flags that are empty or None from the clusters in `out`. Collective.

        With `fresh`, what was measured for those clusters is measured again.
        """
        previous = on_rank0(lambda: _PreviousSettings.read(out))
        if previous.damage and not specs:
            raise InputError(f"{previous.damage}. It held the encoder, {previous.name}, so give --encoder again")
        if previous.name is not None and not specs:
            specs = [str(out)]
        specs = specs or [DEFAULT_ENCODER]
        if len(sizes) not in (0, 1, len(specs)):
            raise InputError(
                f"give --size once, or once for each of the {len(specs)} --encoder; not {len(sizes)} times"
            )

        encoders = []
        for position, spec in enumerate(specs):
            pooling, preprocessing = previous.of_encoder(position, spec)
            size = sizes[position % len(sizes)] if sizes else preprocessing.get("size")
            encoders.append(NamedEncoder(spec, size, _load_stored_model(spec), pooling, preprocessing))
        given = {key: value for key, value in reading.items() if value is not None}
        is_same = joined_name([each.name for each in encoders]) == previous.name
        kept = previous.reading_without(given) if is_same else {}
        inherited = next((each.stored.reading for each in encoders if each.stored), {})
        options = inherited | kept
        if isinstance(options.get("value_range"), dict):
            options["value_range"] = "source" if fresh else to_check(options["value_range"])
        # These choose the images, so they belong to the folder and not to an encoder.
        options["suffixes"] = previous.reading.get("suffixes")
        if options["suffixes"] and "suffixes" not in given:
            say(f"keeping the earlier --suffixes {','.join(options['suffixes'])}; --suffixes all takes every image")
        if "image_column" in previous.reading and "image_column" not in given:  # A stored encoder's comes second.
            options["image_column"] = previous.reading["image_column"]
            say(f"keeping the earlier --image-column {options['image_column']}")
        options |= given
        if not options["suffixes"] or list(options["suffixes"]) == ["all"]:
            del options["suffixes"]
        return cls(encoders, options, fresh)

    def build(self, inputs: Inputs, *, use_head: bool) -> ClusterModel:
        """The networks to embed `inputs` with, without centroids yet. Only a lone run keeps its head. Collective."""
        if inputs.matrix is not None:
            return unfitted_model(None, None)
        images = inputs.images["train"]
        encoders = [each.build(images, fresh=self.fresh) for each in self.encoders]
        stored = self.encoders[0].stored if use_head and len(encoders) == 1 else None
        model = unfitted_model(join_encoders(encoders), stored.head if stored else None)
        model.reading = reading_options(images)
        if "suffixes" in self.reading:
            model.reading["suffixes"] = list(self.reading["suffixes"])
        if "image_column" in self.reading:
            model.reading["image_column"] = self.reading["image_column"]
        return model.eval()


@dataclass(frozen=True)
class _PreviousSettings:
    """How an output folder's images were embedded. Empty for a folder that holds no clusters of images."""

    name: str | None = None  # of the encoder
    size: int | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    damage: str | None = None  # why the stored model cannot be loaded
    parts: list[dict[str, Any]] = field(default_factory=list)  # the description of each --encoder

    @classmethod
    def read(cls, out: Path) -> "_PreviousSettings":
        settle(out)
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
        return cls(name, header["preprocessing"]["size"], header.get("reading") or {}, parts=parts)

    def of_encoder(self, position: int, spec: str) -> tuple[str, dict[str, Any]]:
        """The pooling for `spec` as --encoder number `position`, and what is known of the preprocessing that it had."""
        if position < len(self.parts) and self.parts[position]["architecture"]["name"] == spec:
            had_two_depths = self.parts[position]["architecture"]["options"].get("pooling") == DEFAULT_POOLING
            return DEFAULT_POOLING if had_two_depths else "pooler", self.parts[position]["preprocessing"]
        return DEFAULT_POOLING, {"size": self.size} if spec == self.name else {}

    def reading_without(self, given: dict[str, Any]) -> dict[str, Any]:
        """The flags for reading files that are not `given`. Announces those that differ from the default."""
        kept = {key: self.reading[key] for key in _READING_FLAGS if key in self.reading and key not in given}
        for key, value in kept.items():
            is_source_wide = value == "source" or isinstance(value, dict)  # The source prints its ranges.
            if value != getattr(Decoder(), key) and not is_source_wide:
                say(f"keeping the earlier --{key.replace('_', '-')} {value}")
        return kept


def _published(name: str, size: int | None, channels: int, pooling: str) -> Encoder:
    options: dict[str, Any] = {"pooling": pooling} if name.startswith("hf:") else {}
    return build_encoder(name, size=size, channels=channels, pretrained=True, **options)


def _has_published_weights(encoder: Encoder) -> bool:
    """The name does not tell, since a run may have trained a network of that name."""
    is_named = encoder.name.startswith(_HUB_PREFIXES) or encoder.name in torchvision.models.list_models()
    if not is_named or encoder.origin == "random":
        return False
    expected = encoder.preprocessing
    try:
        published = _published(encoder.name, expected.size, len(expected.mean), encoder.pooling)
    except InputError:  # There are none to be had.
        return False
    theirs = published.backbone.state_dict()
    ours = encoder.backbone.state_dict()
    used = theirs.keys() - set(published.unused_parameters)  # The others may be drawn at random.
    return all(name in ours and torch.equal(ours[name].cpu(), theirs[name]) for name in used)


def _load_stored_model(spec: str) -> ClusterModel | None:
    """The model in a folder or an encoder.safetensors, or None for the name of a published encoder."""
    if spec.startswith(_HUB_PREFIXES):
        return None
    path = Path(spec).expanduser()
    if path.is_file():
        return unfitted_model(load_encoder(path), None)
    if not path.exists() and spec in torchvision.models.list_models():
        return None
    if not path.exists():
        raise InputError(f"the encoder {spec} is not a folder that exists, timm:NAME, hf:NAME or a torchvision model")
    model = ClusterModel.load(path)
    if model.encoder is None:
        raise InputError(f"{path} was made from embeddings, and has no encoder")
    return model
