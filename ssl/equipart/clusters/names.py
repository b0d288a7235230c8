"""`names.csv`: the user's names for a result's clusters. Clusters that share a name are merged."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from equipart.common.run_files import read_summary
from equipart.errors import InputError
from equipart_data import DataError
from equipart_data.sources.text_files import read_table

NAMES_FILE = "names.csv"
_WHOLE_NUMBER = re.compile(r"'?(\d{1,9})(?:[.,]0{1,2})?")  # Spreadsheets and pandas may write 3 as 3.0.
# A spreadsheet may also start a cell after a semicolon or a tab, whatever is quoted.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_FORMULA = r"""(?=['"]*[=+\-@])"""


@dataclass(frozen=True)
class Names:
    by_cluster: dict[int, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.by_cluster)

    def clusters_of(self, name: str) -> list[int]:
        return sorted(cluster for cluster, own in self.by_cluster.items() if own == _tidy(name))

    def merged(self, k: int) -> np.ndarray:
        """For each of `k` clusters, the lowest number that has its name: [k]."""
        numbers = np.arange(k)
        first: dict[str, int] = {}
        for cluster, name in sorted(self.by_cluster.items()):
            numbers[cluster] = first.setdefault(name, cluster)
        return numbers


def read_names(folder: Path, k: int | None = None) -> Names:
    """The names in a result's `folder`, if any. With `k`, a number that the result lacks is refused."""
    path = folder / NAMES_FILE
    is_source = read_summary(folder, strict=False).get("source") == str(path.absolute())
    if not path.exists() or is_source:
        return Names()
    try:
        rows = read_table(path, ["cluster", "name"])
    except DataError as error:
        raise InputError(f"{error}; mend the file, or move it away") from None

    names: dict[int, str] = {}
    for number, text in rows:
        name = _unescape(_tidy(text))
        match = _WHOLE_NUMBER.fullmatch(number.strip())
        if match is None and (name or number.strip()):
            raise InputError(f"{path} gives the name {name!r} to {number!r}, which is not a cluster's number")
        if match is None or not name:
            continue
        cluster = int(match[1])
        if k is not None and cluster >= k:
            raise InputError(f"{path} names cluster {cluster}, and the clusters are 0 to {k - 1}")
        if names.setdefault(cluster, name) != name:
            raise InputError(f"{path} names cluster {cluster} twice: {names[cluster]!r} and {name!r}")
    return Names(names)


def escape_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running any of it as a formula. The report's script does the same."""
    return re.sub(_CELL_START + _FORMULA, "'", text)


def _unescape(cell: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", "", cell)


def _tidy(text: str) -> str:
    """Names that look alike are alike. The report's script does the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())
