"""All that is needed to give a new image its cluster: how to read it, the networks, and the centroids."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.assign import nearest_centroid
from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.embed import chunk_rows
from equipart.clusters.outliers import OutlierModel
from equipart.errors import InputError
from equipart.models import Encoder, Head
from equipart.models.encoder import not_an_encoder
from equipart.models.layers import RGB_OR_GREY
from equipart.storage.files import atomic
from equipart.storage.records import MODEL_FILE
from equipart.storage.result_folder import ResultFolder
from equipart.storage.tensor_file import is_others_file, load_tensors, save_tensors, under_prefix, with_prefix
from equipart_data import Images
from equipart_data.images import DecodedImages

_CAP_ANGLE = 0.25  # in radians, at which a typical centre lies from the cap's pole


class Blend(nn.Module):
    """Of features [N, `dim`] that hold several spaces, picks the `spans` of columns, and joins them with equal weight.

    Each span is given unit length before and after `mean` is subtracted and `scale` applied.
    """

    mean: Tensor  # [dim]
    scale: Tensor  # [dim]

    def __init__(self, dim: int, spans: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.dim = dim
        self.spans = [slice(start, stop) for start, stop in spans]
        self.options: dict[str, Any] = {"dim": dim, "spans": [list(span) for span in spans]}
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))

    def forward(self, features: Tensor) -> Tensor:
        """[N, dim] -> unit vectors [N, the spans' widths]"""
        return unit_rows(torch.cat(self.spaces(features), dim=1))

    def spaces(self, features: Tensor) -> list[Tensor]:
        """Unit vectors [N, width] for each span."""
        return [unit_rows((unit_rows(features[:, span]) - self.mean[span]) * self.scale[span]) for span in self.spans]


class PointCentres(nn.Module):
    """Clusters by Euclidean distance, for points of few dimensions such as UMAP's, whose directions mean nothing.

    `centres` is [K, D], and `spread` [] is the points' root mean square distance from them.
    """

    centres: Tensor
    spread: Tensor

    def __init__(self, centres: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("centres", centres)
        self.register_buffer("spread", spread)

    def distances(self, points: Tensor) -> Tensor:
        """[N, D] -> float64 [N, K]"""
        # A matrix product would lose the small distances between points that are far from the origin.
        return torch.cdist(points.double(), self.centres.double(), compute_mode="donot_use_mm_for_euclid_dist")

    def nearest(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each of `points`' [N, D] nearest centre [N], and its score [N]."""
        clusters = torch.cat([self.distances(chunk).argmin(1) for chunk in points.split(chunk_rows(len(self.centres)))])
        return clusters, self.score(points, clusters)

    def score(self, points: Tensor, clusters: Tensor) -> Tensor:
        """[N] for `points` [N, D] in `clusters` [N]: 1 at the centre, and 0.5 at `spread`."""
        distances = (points.double() - self.centres.double()[clusters]).norm(dim=1)
        ratios = distances / self.spread.clamp(min=torch.finfo(torch.float32).tiny)
        return (1 / (1 + ratios.square())).float()

    def lift(self, points: Tensor) -> Tensor:
        """`points` [N, D] as unit vectors [N, D + 1] on a nearly flat cap, where angles stand for distances.

        The report and the choice of K compare directions, and get these.
        """
        centres = self.centres.double()
        middle = centres.median(0).values
        radius = (centres - middle).norm(dim=1).median() + self.spread
        offsets = (points - middle) * _CAP_ANGLE / torch.where(radius > 0, radius, 1)
        return unit_rows(F.pad(offsets, (0, 1), value=1)).float()


class Pins(nn.Module):
    """The user's labels, where the centroids would overrule them. Each holds its image, and copies of it, in place.

    An embedding takes the `clusters` [P] of the nearest of `embeddings` [P, E], if it lies within `radii` [P].
    """

    embeddings: Tensor
    clusters: Tensor
    radii: Tensor

    def __init__(self, embeddings: Tensor, clusters: Tensor, radii: Tensor) -> None:
        super().__init__()
        self.register_buffer("embeddings", embeddings)
        self.register_buffer("clusters", clusters)
        self.register_buffer("radii", radii)

    def forward(self, embeddings: Tensor, clusters: Tensor) -> Tensor:
        """The clusters [N] of unit `embeddings` [N, E] that would otherwise be in `clusters` [N]."""
        nearest = (embeddings @ self.embeddings.T).argmax(1)
        distances = (embeddings - self.embeddings[nearest]).norm(dim=1)
        return torch.where(distances < self.radii[nearest], self.clusters[nearest], clusters)


class ClusterModel(nn.Module):
    """images -> `encoder` -> features -> `head` or `blend` -> `projection` -> embeddings -> the nearest of `centroids`.

    Args:
        encoder: None for a model that was fitted to embeddings.
        head: A run's head, or None to cluster the features themselves.
        centroids: Unit vectors [K, E].
        projection: The linear map of the method "neighbours", or None.
        reading: The options of `open_source` that decide which pixels a file stands for.
        points: For points that are clustered by distance, the centres that decide in place of the centroids.
        blend: For features that hold several spaces, those that are clustered.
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
        points: PointCentres | None = None,
        blend: Blend | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.blend = blend
        self.projection = projection
        self.reading = reading or {}
        self.points = points
        self.pins: Pins | None = None
        self.outliers: OutlierModel | None = None  # fitted last, when the results are written
        self.fitted: dict[str, Any] = {}  # by `cluster`: its settings, and the features' `checksum`
        self.register_buffer("centroids", centroids)

    @property
    def feature_dim(self) -> int:
        """D, the size of the features that `embed` and `assign` take."""
        if self.points is not None:
            return self.points.centres.shape[1]
        if self.blend is not None:
            return self.blend.dim
        first = self.head or self.projection
        return int(first.options["dims"][0] if first else self.centroids.shape[1])

    def embed(self, features: Tensor) -> Tensor:
        """Map the encoder's `features` [N, D] to unit embeddings [N, E] in the space of the centroids."""
        if self.points is not None:
            return self.points.lift(features)
        embeddings = (self.head or self.blend or unit_rows)(features)
        return self.projection(embeddings) if self.projection else embeddings

    @torch.no_grad()
    def assign(self, features: Tensor, embeddings: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the cluster [N] of each of the encoder's `features` [N, D], and its score [N], which is at most 1.

        Pass their `embeddings` [N, E] if they are at hand.
        """
        embeddings = self.embed(features) if embeddings is None else embeddings
        points = self.points
        clusters, scores = points.nearest(features) if points else nearest_centroid(embeddings, self.centroids)
        if self.pins is None:
            return clusters, scores
        embeddings, size = unit_rows(embeddings), chunk_rows(len(self.pins.radii))
        held = torch.cat(list(map(self.pins, embeddings.split(size), clusters.split(size))))
        held_scores = points.score(features, held) if points else (embeddings * self.centroids[held]).sum(1)
        return held, scores.where(held == clusters, held_scores)

    @torch.no_grad()
    def distances(self, features: Tensor) -> Tensor:
        """From `features` [N, D] to all clusters, [N, K]: Euclidean for points, and else one minus the cosine."""
        if self.points is not None:
            return self.points.distances(features)
        return (1 - self.embed(features).double() @ self.centroids.double().T).clamp(min=0)

    def renumber(self, order: Tensor) -> None:
        """Make cluster `order[i]` the new cluster i, for a permutation `order` [K]."""
        order = order.to(self.centroids.device)
        self.centroids = self.centroids[order]
        if self.points is not None:
            self.points.centres = self.points.centres[order]
        if self.pins is not None:
            self.pins.clusters = order.argsort()[self.pins.clusters]

    def save(self, folder: str | Path) -> None:
        """Write `model.safetensors` into the existing `folder`."""
        tensors = {"centroids": self.centroids}
        header: dict[str, Any] = {"architecture": None, "reading": self.reading, "fitted": self.fitted}
        for name, buffers in (("points", self.points), ("pins", self.pins)):
            tensors |= with_prefix(f"{name}.", buffers.state_dict() if buffers else {})
        if self.outliers is not None:
            own_tensors, own_header = self.outliers.stored()
            tensors |= own_tensors
            header |= own_header
        if self.encoder is not None:
            tensors |= with_prefix("encoder.", self.encoder.saved_weights())
            header |= self.encoder.describe()
        for name, part in (("head", self.head), ("blend", self.blend), ("projection", self.projection)):
            tensors |= with_prefix(f"{name}.", part.state_dict() if part else {})
            header[name] = part.options if part else None
        with atomic(Path(folder) / MODEL_FILE) as partial:
            save_tensors(partial, "cluster model", tensors, header)

    @classmethod
    def load(cls, folder: str | Path) -> "ClusterModel":
        """Open the model in `folder`, a run or the output of `cluster`, in float32 and evaluation mode."""
        folder = Path(folder).expanduser()
        if not folder.exists():
            raise InputError(f"{folder} does not exist")
        ResultFolder(folder).finish_move()
        if not (folder / MODEL_FILE).is_file():
            raise InputError(f"{folder} is not a finished run or the output of `cluster`: it has no {MODEL_FILE}")
        if is_others_file(folder / MODEL_FILE):  # an export, or a hub's model
            raise not_an_encoder(folder)
        tensors, header = load_tensors(folder / MODEL_FILE, "cluster model")

        encoder = None
        if header["architecture"]:
            encoder = Encoder.restore(header, under_prefix("encoder.", tensors), folder=folder)
        model = cls._restore(encoder, tensors, header)
        model.outliers = OutlierModel.restore(tensors, header)
        return model

    @classmethod
    def _restore(cls, encoder: Encoder | None, tensors: dict[str, Tensor], header: dict[str, Any]) -> "ClusterModel":
        points, pins = under_prefix("points.", tensors), under_prefix("pins.", tensors)
        classes = {"head": Head, "blend": Blend, "projection": Head}
        parts = {name: make(**header[name]) for name, make in classes.items() if header[name]}
        for name, part in parts.items():
            part.load_state_dict(under_prefix(f"{name}.", tensors))
        model = cls(
            encoder,
            parts.get("head"),
            tensors["centroids"].float(),
            projection=parts.get("projection"),
            reading=header["reading"],
            points=PointCentres(**points) if points else None,
            blend=parts.get("blend"),
        )
        model.pins = Pins(**pins) if pins else None
        model.fitted = header["fitted"]
        return model.eval()


def load_without_encoder(folder: Path) -> ClusterModel:
    """The model in `folder`, for features alone. It marks no outliers."""
    tensors, header = load_tensors(folder / MODEL_FILE, "cluster model")
    return ClusterModel._restore(None, tensors, header)


def unfitted_model(
    encoder: Encoder | None, head: Head | None, projection: Head | None = None, blend: Blend | None = None
) -> ClusterModel:
    """A model that can embed, and has no centroids yet."""
    return ClusterModel(encoder, head, torch.empty(0, 0), projection=projection, blend=blend)


def describe_reading(images: Images, options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A model's `reading`: the options of `open_source` under which new files give pixels of the kind of `images`.

    Of the `options` that `images` were opened with, it keeps those that choose among files and columns.
    """
    reading: dict[str, Any] = {"channels": images.channels}
    if isinstance(images, DecodedImages):
        reading = images.decoder.options()
    elif images.channels not in RGB_OR_GREY:
        reading = {"bands": list(range(images.channels))}
    if options and options.get("suffixes"):
        reading["suffixes"] = list(options["suffixes"])
    if options and options.get("image_column") is not None:
        reading["image_column"] = options["image_column"]
    return reading


def reading_for_model(reading: Mapping[str, Any]) -> dict[str, Any]:
    """A stored `reading`, to open new images with. One without a measured range knows only 8-bit pictures: `{}`."""
    return {**reading, "value_range": {}} if reading.get("value_range", "source") == "source" else dict(reading)
