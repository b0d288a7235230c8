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
from equipart.models import build_encoder, load_encoder
from equipart_data.loading.decoding import Decoder

DEFAULT_ENCODER = "hf:facebook/dinov2-small"
_HUB_PREFIXES = ("hf:", "timm:")
_READING_FLAGS = ("background", "value_range", "max_pixels", "bands")


@dataclass(frozen=True)
class EncoderChoice:
    spec: str  # as for --encoder
    size: int | None
    stored: ClusterModel | None  # None for a published encoder, which is built only once it is needed
    reading: dict[str, Any]  # options of `open_source`
    previous: "_PreviousSettings" = field(default_factory=lambda: _PreviousSettings())

    @classmethod
    def of(cls, spec: str, size: int | None) -> "EncoderChoice":
        """The choice where there is no output folder to take settings from."""
        stored = _load_stored_model(spec)
        return cls(spec, size, stored, stored.reading if stored else {})

    @classmethod
    def resolve(
        cls, encoder: str | Path | None, size: int | None, reading: dict[str, Any], out: Path
    ) -> "EncoderChoice":
        """Fill in the flags that are None from the clusters in `out`. Collective."""
        previous = on_rank0(lambda: _PreviousSettings.read(out))
        if previous.damage and encoder is None:
            raise InputError(f"{previous.damage}. It held the encoder, {previous.name}, so give --encoder again")
        if previous.name is not None and encoder is None:
            is_resized = size not in (None, previous.size) and previous.name.startswith(_HUB_PREFIXES)
            encoder = previous.name if is_resized else out
        elif size is None and encoder == previous.name:
            size = previous.size

        spec = str(encoder or DEFAULT_ENCODER)
        stored = _load_stored_model(spec)
        given = {key: value for key, value in reading.items() if value is not None}
        name = stored.encoder.name if stored and stored.encoder else spec
        kept = previous.reading_without(given) if name == previous.name else {}
        inherited = stored.reading if stored else {}
        return cls(spec, size, stored, inherited | kept | given, previous)

    def build(self, inputs: Inputs, *, use_head: bool) -> ClusterModel:
        """The networks to embed `inputs` with, without centroids yet. Collective."""
        if inputs.matrix is not None:
            return unfitted_model(None, None)
        images = inputs.images["train"]
        reading = reading_options(images)
        head = None
        if self.stored is None or self.stored.encoder is None:
            encoder = build_encoder(self.spec, size=self.size, channels=images.channels, pretrained=True)
            # No centre crop: the subject may be near the edge.
            encoder.preprocessing = replace(encoder.preprocessing, crop_fraction=1.0)
            # Measuring again would make the stored embeddings useless as soon as one file is added.
            is_repeat = (self.previous.name, self.previous.reading) == (encoder.name, reading)
            if is_repeat and self.previous.normalisation and not encoder.has_own_normalisation:
                encoder.preprocessing = replace(encoder.preprocessing, **self.previous.normalisation)
            else:
                normalise_from_data(encoder, images)
        else:
            encoder = self.stored.encoder
            head = self.stored.head if use_head else None
            check_bands(encoder, images)
            own_size = encoder.preprocessing.size
            if self.size not in (None, own_size):
                raise InputError(f"--size is for published encoders; {self.spec} works at {own_size} pixels")
        model = unfitted_model(encoder, head)
        model.reading = reading
        return model.eval()


@dataclass(frozen=True)
class _PreviousSettings:
    """How an output folder's images were embedded. Empty for a folder that holds no clusters of images."""

    name: str | None = None  # of the encoder
    size: int | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    damage: str | None = None  # why the stored model cannot be loaded
    normalisation: dict[str, Any] = field(default_factory=dict)  # the mean and std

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
        preprocessing = header["preprocessing"]
        normalisation = {key: preprocessing[key] for key in ("mean", "std")}
        return cls(name, preprocessing["size"], header.get("reading") or {}, normalisation=normalisation)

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
