"""A result's clusters as its user has left them: `clusters.csv`, which may be corrected, and `names.csv`."""

from pathlib import Path

from equipart.clusters.csv_files import CLUSTERS_FILE, read_clusters
from equipart.clusters.names import Names, read_names
from equipart.common.run_files import read_summary
from equipart.common.staging import settle
from equipart.errors import InputError


def read_named_table(folder: Path) -> tuple[list[tuple[str, int]], Names, int]:
    """The rows of (id, cluster), the names, and K, which counts any clusters that the user has added."""
    settle(folder)
    if not (folder / CLUSTERS_FILE).is_file():
        raise InputError(f"{folder} is not a finished run or the output of `cluster`: it has no {CLUSTERS_FILE}")
    rows = read_clusters(folder / CLUSTERS_FILE)
    highest = max((cluster for _, cluster in rows), default=0)
    k = max(highest + 1, read_summary(folder, strict=False).get("clusters", 0))
    return rows, read_names(folder, k), k
