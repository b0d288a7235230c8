"""What is to be clustered: the images of all splits end to end, or the rows of a file of embeddings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from equipart.clusters.in_memory import InMemory, decoder_from
from equipart.common.console import ProgressDisplay, say
from equipart.distributed import broadcast_object, generalized_all_gather, on_rank0
from equipart.errors import InputError
from equipart_data import DataError, FileImages, Images, Source, open_source
from equipart_data.loading.fetching import FetchedImages
from equipart_data.loading.ids import ChainedIds
from equipart_data.loading.images import printable
from equipart_data.sources.class_names import number_labels
from equipart_data.sources.embedding_files import TABLE_SUFFIXES, Embeddings, find_pictures, read_embeddings

Failures = list[tuple[int, str]]  # (row, reason)
BAD_EMBEDDING = "its embedding"  # begins the reason of a row that was read, but whose features are of no use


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


def open_inputs(path: str | Path | InMemory, options: Mapping[str, Any], *, table_dim: int | None = None) -> Inputs:
    """Open embeddings, or images with the `options` of `open_source`. Collective.

    With `table_dim`, a table of file names whose vectors have another size is read as a list of images.
    """
    if isinstance(path, InMemory):
        if path.matrix is not None:
            return _from_embeddings(Path(str(path)), Embeddings(path.matrix), options)
        return Inputs.from_source(load_source(lambda: path.open_images(options)))
    if isinstance(path, Path):
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        try:
            embeddings = read_embeddings(path)
        except DataError as error:
            raise InputError(str(error)) from None
        if embeddings is not None:
            is_list = is_table and embeddings.names is not None and table_dim not in (None, embeddings.matrix.shape[1])
            if not is_list:
                return _from_embeddings(path, embeddings, options)
            say(f"the vectors in {path} are left out, and the images that it names are embedded")
    with ProgressDisplay("looking for images:") as progress:
        source = load_source(lambda: open_source(path, **options, progress=progress.update))
    return Inputs.from_source(source)


def load_source(load: Callable[[], Source]) -> Source:
    """Rank 0 loads first, to scan, index or download. The others are sent its list of files, or load after it."""
    source: Source | None = None

    def load_first() -> bool:
        nonlocal source
        source = load()
        if not isinstance(source, Source):
            raise InputError(f"data._target_ must return an equipart_data.Source, not a {type(source).__name__}")
        for note in source.notes:
            say(note)
        return isinstance(source.splits["train"].images, FileImages)

    is_file_list = on_rank0(load_first)
    received = broadcast_object(source) if is_file_list else None
    source = source or received or load()
    if isinstance(source.splits["train"].images, FetchedImages):
        _check_same_images(source)
    return source


def check_mostly_readable(ids: Sequence[str], failures: Failures, tried: int) -> None:
    """A few bad files are normal. A majority means a wrong folder, a failing disk or a broken encoder."""
    if 2 * len(failures) <= tried:
        return
    unread = [failure for failure in failures if not failure[1].startswith(BAD_EMBEDDING)]
    if 2 * len(unread) >= len(failures):
        row, reason = unread[0]
        raise InputError(f"{len(unread)} of {tried} images cannot be read; the first is {ids[row]}: {reason}")
    raise InputError(
        f"the encoder gave NaN, infinity or only zeros for {len(failures) - len(unread)} of {tried} images: "
        "its weights are damaged, or its training diverged; use another encoder, or other embeddings"
    )


def _from_embeddings(path: Path, embeddings: Embeddings, options: Mapping[str, Any]) -> Inputs:
    count = len(embeddings.matrix)
    names = embeddings.names or [""] * count
    ids = [printable(name) or f"train/{row}" for row, name in enumerate(names)]
    labels = np.full(count, -1)
    classes: list[str] = []
    if embeddings.labels is not None and options.get("labels") is not False:
        labels, classes = number_labels(embeddings.labels)

    root = Path(options["image_root"]).expanduser() if options.get("image_root") else None
    pictures = None
    if embeddings.names is not None:
        decoder = decoder_from(options)
        pictures = on_rank0(lambda: find_pictures(path, names, root, decoder))
        if pictures is None:
            say(f"{ids[0]} and the other names are not found as files; for pictures, say where they are with --root")
    elif root is not None:
        raise InputError(f"{path} has no file names, so there is nothing to look for in --root")
    images: dict[str, Images] = {} if pictures is None else {"train": pictures}
    return Inputs(ids, {"train": range(count)}, labels, classes, images=images, matrix=embeddings.matrix)


def _check_same_images(source: Source) -> None:
    """Each rank has opened the shards itself. Collective."""
    splits = {name: split.images.fingerprint() for name, split in source.splits.items()}
    everyones = generalized_all_gather(splits)
    for rank, theirs in enumerate(everyones):
        if theirs != everyones[0]:
            raise InputError(f"rank {rank} finds other images in the shards than rank 0; do all see the same files?")
