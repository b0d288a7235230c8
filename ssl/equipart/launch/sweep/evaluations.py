"""Gives runs the scores that `equipart eval` has left in their folders, as far as these still hold."""

import math
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Any, Self

from equipart.common.console import warn
from equipart.storage.scores import SCORES, list_score_files, read_scores, read_weights_checksum, stamp_source

OWN_DATA = "own"  # names each run's own data

Scores = dict[str, dict[str, float]]  # by a data set's name and split, such as "flowers/test"


@dataclass(frozen=True)
class _ScoresFile:
    run_dir: Path
    source: str
    is_own: bool
    split: str
    # Files that agree in this and differ in `contents` saw the data before and after a change.
    opened_as: tuple[str, ...]
    contents: str
    stamp: str | None
    weights: str
    scores: dict[str, float]
    time: int

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for one that is damaged, or that does not say what it is of."""
        record = read_scores(path)
        try:
            data = record["data"]
            source, split = str(data["source"]), str(record["split"])
            scores = {name: float(record[name]) for name in SCORES if name in record and math.isfinite(record[name])}
            opened_as = source, str(data["options"])
            facts = str(data["contents"]), data["stamp"], str(record["weights"]), scores, path.stat().st_mtime_ns
            return cls(path.parent, source, bool(data["is_own"]), split, opened_as, *facts)
        except (KeyError, TypeError, OverflowError, OSError):
            warn(f"{path} is not shown, since it is damaged or from an earlier release; repeat its `equipart eval`")
            return None


def read_evaluations(summaries: dict[Path, dict[str, Any]]) -> dict[Path, Scores]:
    """By each run's folder, given its summary. Scores of earlier weights or data are left out, with a warning."""
    found = (_ScoresFile.read(path) for run_dir in summaries for path in list_score_files(run_dir))
    files = sorted(filter(None, found), key=lambda file: file.time)
    latest_contents = {file.opened_as: file.contents for file in files}
    latest_stamps = {(file.opened_as, file.contents): file.stamp for file in files}  # `eval` has checked the contents.
    names = _name_sources({file.source for file in files if not file.is_own})
    newest = {(f"{OWN_DATA if file.is_own else names[file.source]}/{file.split}", file.run_dir): file for file in files}
    stamp = cache(stamp_source)

    evaluations: dict[Path, Scores] = {run_dir: {} for run_dir in summaries}
    stale: dict[str, list[_ScoresFile]] = {}
    for (name, run_dir), file in sorted(newest.items()):
        is_same_data = file.contents == latest_contents[file.opened_as]
        is_untouched = stamp(file.source) in (None, latest_stamps[file.opened_as, file.contents])
        if is_same_data and is_untouched and file.weights == read_weights_checksum(run_dir, summaries[run_dir]):
            evaluations[run_dir][name] = file.scores
        else:
            stale.setdefault(name, []).append(file)
    for name, (file, *others) in stale.items():
        flags = shlex.join([*([] if file.is_own else ["--data", file.source]), "--split", file.split])
        warn(
            f"the scores of {len(others) + 1} run(s) on {name} are not shown, since their weights or the data have "
            f"changed; repeat `equipart eval` with {flags}"
        )
    return evaluations


def _name_sources(sources: set[str]) -> dict[str, str]:
    """As few of each path's last components as tell it from the others, and from the runs' own data."""
    names = {}
    for source in sources:
        parts = PurePath(source).parts
        others = [PurePath(other).parts for other in [*sources - {source}, OWN_DATA]]
        endings = (parts[-count:] for count in range(1, len(parts) + 1))
        ending = next((each for each in endings if all(other[-len(each) :] != each for other in others)), None)
        names[source] = str(PurePath(*ending)) if ending else source
    return names
