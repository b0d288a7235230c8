"""Which networks `cluster` embeds with, and how it reads files: as the flags say, or else as its folder did before."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torchvision

from equipart.clusters.inputs import Inputs
from equipart.clusters.model import ClusterModel, reading_options, unfitted_model
from equipart.clusters.normalisation import check_bands, normalise_from_data
from equipart.clusters.output_folder import holds_clusters
from equipart.common.console import say
from equipart.common.run_files import MODEL_FILE, read_summary
from equipart.common.staging import settle
from equipart.common.tensor_file import load_tensors
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.models import Encoder, build_encoder, load_encoder
from equipart.models.encoder import join_encoders
from equipart.models.joined import is_joined, joined_name
from equipart_data import Images
from equipart_data.loading.decoding import Decoder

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

    def build(self, images: Images, *, is_read_as_before: bool = False) -> Encoder:
        """Collective."""
        if self.stored is not None and self.stored.encoder is not None:
            check_bands(self.stored.encoder, images)
            own_size = self.stored.encoder.preprocessing.size
            if self.size not in (None, own_size):
                raise InputError(f"--size is for published encoders; {self.spec} works at {own_size} pixels")
            return self.stored.encoder

        options: dict[str, Any] = {"pooling": self.pooling} if self.spec.startswith("hf:") else {}
        encoder = build_encoder(self.spec, size=self.size, channels=images.channels, pretrained=True, **options)
        # No centre crop: the subject may be near the edge.
        encoder.preprocessing = replace(encoder.preprocessing, crop_fraction=1.0)
        # Measuring again would make the stored embeddings useless as soon as one file is added.
        if is_read_as_before and "mean" in self.earlier and not encoder.has_own_normalisation:
            encoder.preprocessing = replace(encoder.preprocessing, mean=self.earlier["mean"], std=self.earlier["std"])
        else:
            normalise_from_data(encoder, images)
        return encoder


@dataclass(frozen=True)
class EncoderChoice:
    encoders: list[NamedEncoder]  # Several are joined.
    reading: dict[str, Any]  # options of `open_source`
    earlier_reading: dict[str, Any] | None = None  # in the output folder

    @classmethod
    def of(cls, spec: str, size: int | None = None, pooling: str = "pooler") -> "EncoderChoice":
        """The choice where there is no output folder to take settings from."""
        stored = _load_stored_model(spec)
        return cls([NamedEncoder(spec, size, stored, pooling)], stored.reading if stored else {})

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
            is_resized = sizes not in ([], [previous.size]) and previous.name.startswith(_HUB_PREFIXES)
            specs = [previous.name if is_resized else str(out)]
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
        return cls(encoders, inherited | kept | given, None if fresh else previous.reading)

    def build(self, inputs: Inputs, *, use_head: bool) -> ClusterModel:
        """The networks to embed `inputs` with, without centroids yet. Only a lone run keeps its head. Collective."""
        if inputs.matrix is not None:
            return unfitted_model(None, None)
        images = inputs.images["train"]
        reading = reading_options(images)
        encoders = [each.build(images, is_read_as_before=reading == self.earlier_reading) for each in self.encoders]
        stored = self.encoders[0].stored if use_head and len(encoders) == 1 else None
        model = unfitted_model(join_encoders(encoders), stored.head if stored else None)
        model.reading = reading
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
