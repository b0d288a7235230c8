"""What `predict` returns and writes: the clusters as `names.csv` merges and names them, and which images fit none."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from equipart.clusters.csv_files import write_clusters, write_named, write_outliers, write_skipped
from equipart.clusters.names import Names
from equipart.clusters.result import Result
from equipart.clusters.writer import warn_of_skipped
from equipart.common.console import say
from equipart.common.staging import staged


class Predictions:
    """For rank 0 alone. `defects` are those of `find_defects`."""

    def __init__(self, result: Result, names: Names, defects: dict[int, str]) -> None:
        self._defects = defects
        self._result = result
        self._names = names
        self._clusters = names.merged(result.k)[result.assignments.clusters.numpy()].tolist()
        self._scores = result.assignments.scores.tolist()

    def rows(self) -> list[dict[str, Any]]:
        unknown = {"outlier_score": None, "is_outlier": None}
        rows = [
            {"id": image_id, "cluster": cluster, "score": score, "name": self._names.by_cluster.get(cluster), **unknown}
            for image_id, cluster, score in self._assigned()
        ]
        for index, (_, outlier_score, is_outlier) in enumerate(self._outliers()):
            rows[index] |= {"outlier_score": outlier_score, "is_outlier": is_outlier}
        return rows

    def write(self, out: Path) -> None:
        """The table `out`, and others beside it. One that an earlier call left there is renewed, even if to nothing."""
        result = self._result
        skipped_file = out.with_suffix(".skipped.csv")
        named_file = out.with_suffix(".named.csv")
        outliers_file = out.with_suffix(".outliers.csv")
        with staged(out.parent, f".{out.name}.staging") as staging:
            write_clusters(staging / out.name, self._assigned())
            if result.skipped or skipped_file.exists():
                write_skipped(staging / skipped_file.name, result.skipped)
            if self._names or named_file.exists():
                write_named(staging / named_file.name, self._named())
            if result.model.outliers is not None or outliers_file.exists():
                write_outliers(staging / outliers_file.name, self._outliers())

        warn_of_skipped(result, skipped_file)
        say(f"{len(result.rows):,} predictions: {out}")
        if self._names:
            say(f"with their names: {named_file}")
        if result.model.outliers is None:
            say("this model is from before outliers were marked; cluster again to have them")
        else:
            count = sum(is_outlier for _, _, is_outlier in self._outliers())
            say(f"{count:,} of them fit no cluster, where 1% is usual: {outliers_file}")

    def _assigned(self) -> Iterator[tuple[str, int, float]]:
        return zip(self._result.ids, self._clusters, self._scores, strict=True)

    def _named(self) -> Iterator[tuple[str, int, str]]:
        for image_id, cluster, _ in self._assigned():
            yield image_id, cluster, self._names.by_cluster.get(cluster, "")

    def _outliers(self) -> Iterator[tuple[str, float, bool]]:
        """(id, outlier score, whether it is an outlier). Nothing if the model cannot tell."""
        model = self._result.model.outliers
        if model is None:
            return
        scores = self._result.assignments.outlier_scores
        yield from zip(self._result.ids, scores.tolist(), model.marks(scores, self._defects).tolist(), strict=True)
