"""`--within DIR:CLUSTER`: the images of one cluster of an earlier result."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from equipart.clusters.commands.options import ClusterOptions
from equipart.clusters.folder.history import History
from equipart.clusters.folder.tables import CLUSTERS_FILE, Names, read_named_table, safe_id
from equipart.clusters.inputs import Inputs
from equipart.common.console import say
from equipart.errors import InputError
from equipart.storage.records import MODEL_FILE, read_summary
from equipart.storage.tensor_file import read_header

_LISTED_NAMES = 10


@dataclass(frozen=True)
class ParentCluster:
    folder: Path
    label: str  # the cluster's number or name, as it was typed
    ids: frozenset[str]  # as in clusters.csv
    summary: dict[str, Any]
    has_encoder: bool

    @classmethod
    def read(cls, within: str, out: Path) -> "ParentCluster":
        folder, label = _split(within)
        if folder.resolve() == out.resolve():
            raise InputError(f"--within would replace the clusters in {folder}; give a new folder as --out")
        rows, names, k = read_named_table(folder)
        numbers = _find_clusters(label, names, k, folder)
        ids = frozenset(image_id for image_id, cluster in rows if cluster in numbers)
        if not ids:
            raise InputError(f"cluster {label} of {folder} is empty")
        if len(numbers) > 1:
            say(f"clusters {', '.join(map(str, sorted(numbers)))} have one name, and are taken together")
        has_encoder = bool(read_header(folder / MODEL_FILE).get("architecture"))
        return cls(folder, label, ids, read_summary(folder, strict=False), has_encoder)

    def __str__(self) -> str:
        return f"{self.folder.absolute()}:{self.label}"

    def fill_options(self, options: ClusterOptions) -> ClusterOptions:
        """With its encoder and its source, where the user gave none."""
        if self.has_encoder and not options.encoders:
            options = replace(options, encoders=[str(self.folder)])
        if options.source is not None:
            return options
        source = self.summary.get("source") or self.summary.get("root")  # A run has only the latter.
        if not isinstance(source, str):
            raise InputError(f"{self.folder} does not record a source that can be opened again; give it as SOURCE")
        root = self.summary.get("root") if Path(source).is_file() else None  # of the files that a table names
        return replace(options, source=source, root=options.root or root)

    def select(self, inputs: Inputs) -> Inputs:
        """`inputs` with only this cluster's images selected."""
        selected = np.fromiter((safe_id(image_id) in self.ids for image_id in inputs.ids), bool, len(inputs))
        found = {safe_id(inputs.ids[row]) for row in np.flatnonzero(selected).tolist()}
        if not found:
            raise InputError(f"the source has none of the ids in cluster {self.label}, such as {min(self.ids)}")
        reasons = {safe_id(image_id): reason for image_id, reason in inputs.skipped}
        gone = [(name, reasons.get(name, "it is no longer in the source")) for name in sorted(self.ids - found)]
        return replace(inputs, selected=selected, skipped=gone)


def check_unchanged(folder: Path, inputs: Inputs, keys: np.ndarray) -> None:
    """Refuse if the selected ids now stand for other images than in `folder`, by the `keys` [N] of all inputs."""
    remedy = f"repeat the command that made {folder}, and then this one"
    if (history := History.load(folder)) is not None:
        changed = np.flatnonzero(inputs.is_wanted & ~np.isin(keys, history.keys))
        if len(changed):
            raise InputError(f"{inputs.ids[int(changed[0])]} has changed since it was clustered; {remedy}")
        return
    summary = read_summary(folder, strict=False)
    num_clustered = summary.get("images", 0) + summary.get("skipped", 0)
    if inputs.matrix is not None and num_clustered != len(inputs):
        raise InputError(f"the source has {len(inputs):,} rows, unlike the one that was clustered; {remedy}")


def _split(within: str) -> tuple[Path, str]:
    """Both a folder and a name may have colons."""
    colons = [place for place, character in enumerate(within) if character == ":"]
    if not colons:
        raise InputError(f"--within must be a folder and a cluster's number or name, such as clusters:3; not {within}")
    is_result = [(Path(within[:place]).expanduser() / CLUSTERS_FILE).is_file() for place in colons]
    place = colons[is_result.index(True)] if any(is_result) else colons[-1]
    return Path(within[:place]).expanduser(), within[place + 1 :].strip()


def _find_clusters(label: str, names: Names, k: int, folder: Path) -> set[int]:
    if label.isdecimal() and int(label) < k:
        merged = names.merged(k)
        return set(np.flatnonzero(merged == merged[int(label)]).tolist())
    if numbers := names.clusters_of(label):
        return set(numbers)
    known = sorted(set(names.values()))[:_LISTED_NAMES]
    hint = f", with names such as {', '.join(map(repr, known))}" if known else ""
    raise InputError(f"{folder} has no cluster {label!r}; its clusters are 0 to {k - 1}{hint}")
