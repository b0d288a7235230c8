"""All that is needed to give a new image its cluster."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from equipart.assign import nearest_centroid
from equipart.assign.features import unit_rows
from equipart.errors import InputError
from equipart.models import Encoder, Head
from equipart.tensor_file import load_tensors, save_tensors, under_prefix, with_prefix
from equipart_data import FileImages, Images

MODEL_FILE = "model.safetensors"


class ClusterModel(nn.Module):
    """images -> `encoder` -> features -> `head` -> `projection` -> embeddings -> the nearest of `centroids`.

    Any of the three networks may be None. `centroids` is [clusters, dim]. `reading` holds the options of
    `open_source` that decide which pixels a file stands for.
    """

    centroids: Tensor

    def __init__(
        self,
        encoder: Encoder | None,
        head: Head | None,
        centroids: Tensor,
        *,
        projection: Head | None = None,
        reading: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.projection, self.reading = encoder, head, projection, reading or {}
        self.register_buffer("centroids", centroids)

    @property
    def feature_dim(self) -> int:
        first = self.head or self.projection
        return int(first.options["dims"][0] if first else self.centroids.shape[1])

    def embed(self, features: Tensor) -> Tensor:
        """[rows, feature_dim] -> unit rows [rows, dim]"""
        embeddings = self.head(features) if self.head else unit_rows(features)
        return self.projection(embeddings) if self.projection else embeddings

    @torch.no_grad()
    def assign(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, feature_dim] -> each row's cluster and its cosine to that centroid, both [rows]."""
        return nearest_centroid(self.embed(features), self.centroids)

    def save(self, folder: str | Path) -> None:
        tensors = {"centroids": self.centroids}
        header: dict[str, Any] = {"architecture": None, "reading": self.reading}
        if self.encoder is not None:
            tensors |= with_prefix("encoder.", self.encoder.backbone.state_dict())
            header |= self.encoder.describe()
        for name, part in (("head", self.head), ("projection", self.projection)):
            tensors |= with_prefix(f"{name}.", part.state_dict() if part else {})
            header[name] = part.options if part else None
        save_tensors(Path(folder) / MODEL_FILE, "cluster model", tensors, header)

    @classmethod
    def load(cls, folder: str | Path) -> "ClusterModel":
        """Open the model of a run, or of `cluster`'s output, in float32 and evaluation mode."""
        folder = Path(folder).expanduser()
        if not folder.exists():
            raise InputError(f"{folder} does not exist")
        if not (folder / MODEL_FILE).is_file():
            raise InputError(f"{folder} is not a finished run or the output of `cluster`: it has no {MODEL_FILE}")
        tensors, header = load_tensors(folder / MODEL_FILE, "cluster model")
        encoder = Encoder.restore(header, under_prefix("encoder.", tensors)) if header["architecture"] else None
        parts = {name: Head(**header[name]) for name in ("head", "projection") if header.get(name)}
        for name, part in parts.items():
            part.load_state_dict(under_prefix(f"{name}.", tensors))
        centroids, reading = tensors["centroids"].float(), header.get("reading")
        return cls(encoder, parts.get("head"), centroids, projection=parts.get("projection"), reading=reading).eval()


def reading_of(images: Images) -> dict[str, Any]:
    """The options with which new files give pixels of the same kind as `images`."""
    return asdict(images.decoder) if isinstance(images, FileImages) else {"channels": images.channels}
