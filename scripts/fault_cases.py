"""The jobs that `inject_faults.py` breaks: their commands, their results, and what they must never lose."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
from forked_job import ForkedJob
from PIL import Image
from safetensors import SafetensorError
from sklearn.datasets import load_digits

from equipart.storage.records import read_summary
from equipart.storage.result_folder import ResultFolder

_IMAGES = 192
_EDIT = "a note of the user's"
_SETTINGS = [
    *("data=folder", "preset=tiny", "encoder.widths=[8,16]", "encoder.strides=[2,2]", "method.hidden_dim=32"),
    *("train.epochs=3", "train.batch_size=32", "train.log_every=1", "train.checkpoint_every=4", "train.workers=1"),
    *("train.device=cpu", "eval.every=0", "eval.kmeans_restarts=1"),
]


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def write_photos(folder: Path) -> None:
    digits = load_digits()
    for number in range(_IMAGES):
        path = folder / f"{digits.target[number]}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * digits.images[number]).astype(np.uint8)).resize((32, 32)).save(path)


class TrainCase:
    """A new run."""

    reading_fraction = 0.7  # of the job's changes to its folder, that come before the last image is embedded

    def __init__(self, home: Path) -> None:
        self.photos = home / "photos"
        self.out = home / "run"
        self.command = ["train", *_SETTINGS, f"data.root={self.photos}", f"run_dir={self.out}"]

    def reset(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)

    def stored_files(self) -> list[Path]:
        return _stored_files(self.out)

    def note_what_is_stored(self) -> None:
        self._saved = self._checkpoints()

    def check_nothing_is_lost(self, damaged: Path | None) -> None:
        """The newest checkpoint at the time of the fault, or a later one, is whole."""
        earlier = [path for path in self._saved if path != damaged]
        whole = [path for path in self._checkpoints() if path != damaged and _tensors(path)]
        require(not earlier or max(whole, default=Path()).name >= max(earlier).name, "a checkpoint was lost")

    def result(self) -> dict[str, object]:
        summary = read_summary(self.out, strict=False)
        return {
            "encoder.safetensors": _tensors(self.out / "encoder.safetensors"),
            "model.safetensors": _tensors(self.out / "model.safetensors"),
            "clusters.csv": (self.out / "clusters.csv").read_bytes(),
            "summary.json": [summary.get(key) for key in ("status", "step", "loss", "acc")],
            "metrics.jsonl": _losses(self.out / "metrics.jsonl"),
        }

    def explains(self, different: list[str], damaged: Path | None, *, had_gaps: bool) -> bool:
        """Whether the folder says why the results `different` are not those of the unbroken run."""
        summary = read_summary(self.out, strict=False)
        is_only_the_file = damaged is not None and different == [damaged.name]
        return is_only_the_file or (had_gaps and bool(summary.get("unreadable") or summary.get("skipped")))

    def _checkpoints(self) -> list[Path]:
        return sorted(self.out.glob("checkpoints/step_*.safetensors"))


class ClusterCase:
    """Seven clusters of all images, into a folder with three clusters of half of them and an edited table."""

    reading_fraction = 0.2

    def __init__(self, home: Path) -> None:
        self.photos = home / "photos"
        self.out = home / "clusters"
        self._earlier = home / "earlier"
        run = TrainCase(home)
        require(ForkedJob(run.command, 1).wait().has_succeeded, "the encoder could not be trained")
        encoder = shutil.copy(run.out / "encoder.safetensors", home)
        options = ["--encoder", encoder, "--batch-size", 8, "--device", "cpu"]
        self.command = ["cluster", self.photos, "--k", 7, "--out", self.out, *options]

        require(ForkedJob(self.command, 1).wait().has_succeeded, "the images could not be clustered")
        self._fresh_result = self.result()

        half = sorted(self.photos.glob("*/*.png"))[: _IMAGES // 2]
        (home / "half.txt").write_text("\n".join(map(str, half)))
        job = ForkedJob(["cluster", home / "half.txt", "--k", 3, "--out", self._earlier, *options], 1).wait()
        require(job.has_succeeded, job.output)
        with (self._earlier / "clusters.csv").open("a") as table:
            table.write(f"{_EDIT},0,0\n")

    def reset(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.copytree(self._earlier, self.out)

    def stored_files(self) -> list[Path]:
        return _stored_files(self.out)

    def note_what_is_stored(self) -> None:
        """It is always the earlier results."""

    def check_nothing_is_lost(self, damaged: Path | None) -> None:
        """The edit survives, and the summary, the table and the model are all old or all new."""
        ResultFolder(self.out).finish_move()  # as every command that reads results does
        if damaged is None or not damaged.name.startswith("clusters."):
            tables = self.out.glob("clusters*.csv")
            require(any(_EDIT in path.read_text(errors="replace") for path in tables), "the user's edit was lost")
        count_clusters = {
            "summary.json": lambda path: json.loads(path.read_text())["clusters"],
            "clusters.csv": lambda path: len({cluster for _, cluster in _assignments(path)}),
            "model.safetensors": lambda path: len(safetensors.numpy.load_file(path)["centroids"]),
        }
        counts = {count(self.out / name) for name, count in count_clusters.items() if self.out / name != damaged}
        require(len(counts) == 1, f"old and new results are mixed, with K of {counts}")

    def result(self) -> dict[str, object]:
        """Without the scores, whose last digit depends on which images were embedded together."""
        summary = read_summary(self.out)
        return {
            "clusters.csv": _assignments(self.out / "clusters.csv"),
            "summary.json": [summary[key] for key in ("images", "skipped", "clusters", "acc")],
        }

    def explains(self, different: list[str], damaged: Path | None, *, had_gaps: bool) -> bool:
        """A repeat starts from the stored clusters. If those lacked images or are lost, `--fresh` must mend it."""
        if not had_gaps and damaged != self.out / "model.safetensors":
            return False
        return ForkedJob([*self.command, "--fresh"], 1).wait().has_succeeded and self.result() == self._fresh_result


def _stored_files(folder: Path) -> list[Path]:
    """Without those that are still being written."""
    paths = [path for path in folder.rglob("*") if path.is_file() and not path.parent.name.startswith("staging-")]
    return sorted(path for path in paths if not path.name.startswith("."))


def _tensors(path: Path) -> dict[str, bytes]:
    try:
        return {name: array.tobytes() for name, array in safetensors.numpy.load_file(path).items()}
    except (SafetensorError, FileNotFoundError):
        return {}


def _assignments(path: Path) -> list[tuple[str, str]]:
    with path.open() as file:
        return [(row["id"], row["cluster"]) for row in csv.DictReader(file)]


def _losses(path: Path) -> list[tuple[int, float]] | None:
    try:
        return [(row["step"], row["loss"]) for row in map(json.loads, path.read_bytes().splitlines())]
    except (ValueError, KeyError, FileNotFoundError):
        return None
