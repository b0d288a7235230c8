"""What is to be clustered: the images of all splits end to end, or the rows of a matrix of embeddings."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from equipart.common.console import say
from equipart.distributed import on_rank0
from equipart.distributed.sources import load_source
from equipart.errors import InputError
from equipart.models.layers import RGB_OR_GREY
from equipart_data import DataError, FileImages, Images, Source, open_source
from equipart_data.decoding.decoder import Decoder
from equipart_data.ids import ChainedIds, printable
from equipart_data.labels import number_labels, split_name
from equipart_data.sources.embeddings import TABLE_SUFFIXES, Embeddings, find_pictures, names_images, read_embeddings
from equipart_data.sources.locations import locate
from equipart_data.sources.python import as_source, files_source, images_and_labels, is_array, is_frame, to_numpy
from equipart_data.sources.subset import SubsetTable, read_subset, take_images

Failures = list[tuple[int, str]]  # (row, reason)
BAD_EMBEDDING = "its embedding"  # begins the reason of a row that was read, but whose features are of no use
SourceArgument = str | Path | np.ndarray | torch.Tensor | Iterable[str | Path]


@dataclass(frozen=True, eq=False)
class Inputs:
    """A *row* numbers an image among those of all splits. The train split comes first."""

    ids: Sequence[str]
    splits: dict[str, range]  # of rows
    labels: np.ndarray  # [N], with -1 for none
    classes: list[str] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # (id, reason) of files that have no row
    images: dict[str, Images] = field(default_factory=dict)  # by split
    matrix: np.ndarray | None = None  # [N, D]; with it, any images serve only as pictures
    chosen_split: str | None = None  # to score
    selected: np.ndarray | None = None  # bool [N]: the rows to cluster, if not all

    @classmethod
    def from_source(cls, source: Source) -> "Inputs":
        splits = {}
        labels = []
        start = 0
        for name, split in source.splits.items():
            splits[name] = range(start, start + len(split.images))
            start = splits[name].stop
            labels.append(np.full(len(split.images), -1) if split.labels is None else split.labels)
        images = {name: split.images for name, split in source.splits.items()}
        ids = ChainedIds([each.ids for each in images.values()])
        all_labels = np.concatenate(labels) if len(labels) > 1 else labels[0]
        return cls(ids, splits, all_labels, source.classes, source.skipped, images)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_wanted(self) -> np.ndarray:
        """[N]: whether each row is to be clustered."""
        return np.ones(len(self), bool) if self.selected is None else self.selected

    @property
    def root(self) -> str | None:
        """The folder that the ids are relative to, if they name files."""
        train = self.images.get("train")
        return str(train.root) if isinstance(train, FileImages) else None

    @property
    def noun(self) -> str:
        return "images" if self.matrix is None else "embeddings"

    @property
    def scored_split(self) -> str:
        """Unless one is chosen, the test split if it has labels, then the validation split, then the train split."""
        return self.chosen_split or next(filter(self.has_labels, ["test", "val"]), "train")

    def has_labels(self, split: str) -> bool:
        rows = self.splits.get(split, range(0))
        return bool((self.labels[rows.start : rows.stop] >= 0).any())

    def list_skipped(self, failures: Failures) -> list[tuple[str, str]]:
        """The (id, reason) of the files that have no row, and of the rows that failed."""
        return self.skipped + [(self.ids[row], reason) for row, reason in failures]

    def split_slice(self, rows: np.ndarray, split: str) -> slice:
        """The part of the ascending `rows` [N] that belongs to `split`."""
        start, stop = np.searchsorted(rows, [self.splits[split].start, self.splits[split].stop])
        return slice(int(start), int(stop))

    def by_split(self, rows: np.ndarray) -> Iterator[tuple[Images, int, slice]]:
        """For each split that has some of the ascending `rows` [N]: its images, its first row, and its part of them."""
        for split, images in self.images.items():
            part = self.split_slice(rows, split)
            if part.stop > part.start:
                yield images, self.splits[split].start, part


@dataclass(frozen=True, eq=False)
class InMemory:
    """A source that a program holds."""

    content: Any  # embeddings [N, D], or images in any form that `as_source` takes
    are_named_files: bool = False  # whether `content` is a list of paths, to serve as the ids
    defaults: dict[str, Any] = field(default_factory=dict)  # for the options of `open_source`

    def __str__(self) -> str:
        return "the list of paths" if self.are_named_files else "the array"


def resolve_source(source: SourceArgument) -> str | Path | InMemory:
    """Check the argument of `cluster` or `predict`, and return a URL, a path, or the data itself."""
    if isinstance(source, str | os.PathLike):
        return locate(source)
    if isinstance(source, Image.Image):
        return InMemory(source)
    if isinstance(source, Mapping):
        raise InputError("the source must be one set of images or embeddings, not a dict; pass one of its values")
    content: Any = _content_of_frame(source) if is_frame(source) else source
    if isinstance(content, Iterable) and getattr(content, "ndim", 1) == 1:
        items = list(content)
        if items and all(isinstance(item, str | os.PathLike) for item in items):
            paths = dict.fromkeys(str(Path(item).expanduser()) for item in items)  # As in a table, each counts once.
            return InMemory(list(paths), are_named_files=True)
        # Stacking takes one shape, and would lose the white of each type.
        kinds = {(item.shape, item.dtype) for item in items if is_array(item) and item.ndim > 1}
        if len(kinds) > 1 or any(isinstance(item, Image.Image) for item in items):
            # Items are read like files, which show three bands. But arrays keep all of theirs, as they do when stacked.
            has_bands = any(len(shape) == 3 and {shape[0], shape[2]}.isdisjoint(RGB_OR_GREY) for shape, _ in kinds)
            return InMemory(items, defaults={"bands": "all"} if has_bands else {})
        content = [item[..., None] if is_array(item) and item.ndim == 2 else item for item in items]

    wanted = "the source must be a path, a list of paths, embeddings [rows, 2 or more dimensions] or an array of images"
    try:
        array = to_numpy(content)
    except ValueError:
        raise InputError(f"{wanted}; its items differ in shape") from None
    if array.size == 0:
        raise InputError(f"{wanted}; it is empty")
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or array.shape[1:] == (1,):
        raise InputError(f"{wanted}, not {array.dtype} {list(array.shape)}")
    return InMemory(array)


def open_inputs(
    origin: str | Path | InMemory, options: Mapping[str, Any], *, table_dim: int | None = None, can_embed: bool = True
) -> Inputs:
    """Open embeddings, or images with the `options` of `open_source`. Collective.

    A table may hold both file names and vectors. With `table_dim`, its vectors are used only if they have that size,
    and else its images. Unless the caller `can_embed`, they are always used.
    """
    if isinstance(origin, InMemory):
        if isinstance(origin.content, np.ndarray) and origin.content.ndim == 2:
            return _from_embeddings(Path(str(origin)), Embeddings(origin.content), options)
        open_images = files_source if origin.are_named_files else as_source
        return Inputs.from_source(load_source(lambda: open_images(origin.content, **{**origin.defaults, **options})))
    if isinstance(origin, Path):
        try:
            path, reading = origin, options
            if subset := read_subset(origin):
                whole = subset.origin.moved_to(options.get("image_root"))
                path, reading = Path(whole.subset_of), {**options, "image_root": whole.root}
            embeddings = read_embeddings(path)
            if embeddings is not None and not (can_embed and _lists_images(origin, embeddings, reading, table_dim)):
                inputs = _from_embeddings(path, embeddings, reading)
                return _take_embeddings(inputs, subset) if subset else inputs
        except DataError as error:
            raise InputError(str(error)) from None
    return Inputs.from_source(load_source(lambda: open_source(origin, **options)))


def choose_scored_split(inputs: Inputs, wanted: str | None, setting: str) -> Inputs:
    """Choose the split to score: one by its name, "auto" to prefer the validation split, or None for the test split.

    `setting` is the key or flag after which the user typed `wanted`.
    """
    if wanted is None:
        return inputs
    if wanted == "auto":
        return replace(inputs, chosen_split="val" if inputs.has_labels("val") else None)
    name = wanted if wanted in inputs.splits else split_name(wanted) or wanted
    if name == "val" and _is_renamed_validation(inputs):
        name = "test"
    if not inputs.has_labels(name):
        labelled = ", ".join(filter(inputs.has_labels, inputs.splits)) or "none"
        raise InputError(f"{setting}{wanted}: the data has no such split with labels; it has {labelled}")
    return replace(inputs, chosen_split=name)


def _is_renamed_validation(inputs: Inputs) -> bool:
    """In a source without a test split, the validation split is called "test". Its ids still tell."""
    if "val" in inputs.splits or "test" not in inputs.splits:
        return False
    first_id = inputs.ids[inputs.splits["test"].start]
    return split_name(first_id.split("/")[0]) == "val"


class UnusableFeatures(InputError):
    """The encoder fails on most images. The argument is the symptom, to which a run adds a cause of its own."""

    def __str__(self) -> str:
        causes = "its weights are damaged, or its training diverged"
        return f"{self.args[0]}: {causes}; use another encoder, or other embeddings"


def check_mostly_readable(ids: Sequence[str], failures: Failures, tried: int) -> None:
    """A few bad files are normal. A majority means a wrong folder, a failing disk or a broken encoder."""
    if 2 * len(failures) <= tried:
        return
    unread = [(row, reason) for row, reason in failures if not reason.startswith(BAD_EMBEDDING)]
    if 2 * len(unread) >= len(failures):
        row, reason = unread[0]
        raise InputError(f"{len(unread)} of {tried} images cannot be read; the first is {ids[row]}: {reason}")
    count = len(failures) - len(unread)
    raise UnusableFeatures(f"the encoder gave NaN, infinity or only zeros for {count} of {tried} images")


def _content_of_frame(frame: Any) -> Any:
    """Embeddings if all of a DataFrame's columns are numbers, and else its images."""
    kinds = [dtype.kind for dtype in frame.dtypes]
    if set(kinds) <= set("biuf"):
        has_gaps = frame.isna().any(axis=None) or not all(isinstance(dtype, np.dtype) for dtype in frame.dtypes)
        return frame.to_numpy(float, na_value=np.nan) if has_gaps or "b" in kinds else frame.to_numpy()
    if kinds.count("f") > 1:
        raise InputError(
            "a DataFrame holds both numbers and other columns; "
            "pass frame['NAME'] for its paths, or frame.select_dtypes('float') for its embeddings"
        )
    try:
        return images_and_labels(frame)[0]
    except DataError as error:
        raise InputError(str(error)) from None


def _lists_images(path: Path, embeddings: Embeddings, options: Mapping[str, Any], table_dim: int | None) -> bool:
    """Whether to embed the images that a table names, and leave out its numbers. Collective."""
    names = embeddings.names
    if path.suffix.lower() not in TABLE_SUFFIXES or names is None:
        return False
    if table_dim == embeddings.matrix.shape[1]:
        return False
    if table_dim is not None:
        say(f"the vectors in {path} are left out, and the images that it names are embedded")
        return True
    if embeddings.doubtful_title is None or not on_rank0(names_images, path, names, _image_root(options)):
        return False
    say(
        f"the images that {path} names are embedded; if {embeddings.doubtful_title} and the like are embeddings, "
        "title them embedding_0, embedding_1 and so on"
    )
    return True


def _image_root(options: Mapping[str, Any]) -> Path | None:
    return Path(options["image_root"]).expanduser() if options.get("image_root") else None


def _from_embeddings(path: Path, embeddings: Embeddings, options: Mapping[str, Any]) -> Inputs:
    """With the files that the rows name as their pictures, if those are found. Collective."""
    count = len(embeddings.matrix)
    names = embeddings.names or [""] * count
    ids = [printable(name) or f"train/{row}" for row, name in enumerate(names)]
    labels = np.full(count, -1)
    classes: list[str] = []
    if embeddings.labels is not None and options.get("labels") is not False:
        labels, classes = number_labels(embeddings.labels)

    root = _image_root(options)
    pictures = None
    if embeddings.names is not None:
        pictures = on_rank0(find_pictures, path, names, root, Decoder.from_options(options))
        if pictures is None:
            say(f"{ids[0]} and the other names are not found as files; for pictures, say where they are with --root")
    elif root is not None:
        raise InputError(f"{path} has no file names, so there is nothing to look for in --root")
    images: dict[str, Images] = {} if pictures is None else {"train": pictures}
    return Inputs(ids, {"train": range(count)}, labels, classes, embeddings.skipped, images, embeddings.matrix)


def _take_embeddings(inputs: Inputs, subset: SubsetTable) -> Inputs:
    assert inputs.matrix is not None
    rows, skipped = subset.find(inputs.ids, inputs.matrix)
    ids = [inputs.ids[row] for row in rows.tolist()]
    images = {split: take_images(pictures, rows) for split, pictures in inputs.images.items()}
    return Inputs(
        ids, {"train": range(len(rows))}, inputs.labels[rows], inputs.classes, skipped, images, inputs.matrix[rows]
    )
