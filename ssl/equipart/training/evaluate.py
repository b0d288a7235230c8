"""`equipart eval`: score a run or an encoder against labels, and keep the scores in a file that names both."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from equipart.clusters.commands.encoders import EncoderChoice
from equipart.clusters.inputs import Inputs, choose_scored_split, open_inputs
from equipart.clusters.model import ClusterModel, unfitted_model
from equipart.clusters.normalisation import check_bands
from equipart.common.console import format_scores, say, warn
from equipart.common.nested import lookup
from equipart.common.precision import Precision
from equipart.common.schema import EvalSettings
from equipart.distributed import on_rank0
from equipart.distributed.sources import load_source
from equipart.distributed.watchdog import watched_job
from equipart.errors import InputError
from equipart.models import Encoder
from equipart.storage.records import CONFIG_FILE, FORMAT_VERSION, MODEL_FILE, is_run_folder
from equipart.storage.result_folder import ResultFolder
from equipart.storage.scores import RUN_SCORES_FILE, list_score_files, read_scores, read_weights_checksum, stamp_source
from equipart.storage.tensor_file import DamagedFile, read_header, under_prefix
from equipart.training.checkpoints import ENCODER_KEYS, Checkpoints
from equipart.training.config.compose import check_inputs_exist, stored_settings
from equipart.training.config.fit_to_data import count_clusters
from equipart.training.config.settings import Settings
from equipart.training.config.stored import stored_summary
from equipart.training.run import build_frozen_encoder, build_run_encoder, make_setup
from equipart.training.run_images import check_images
from equipart.training.scoring import Scorer, choose_networks, scoring_precision
from equipart_data import DataError, Source
from equipart_data.manifest import Manifest, scores_digest
from equipart_data.sources.locations import locate

_PROTOCOL = ("cluster_method", "kmeans_restarts", "knn_k", "knn_temperature")

Record = dict[str, Any]


@dataclass(frozen=True)
class _Data:
    """Opened images, and the record's section on them."""

    inputs: Inputs
    record: Record

    @classmethod
    def describe(cls, inputs: Inputs, name: str, options: Record, stamp: str | None) -> Self:
        """It reads every image. `options` are those that `name` was opened with, and `stamp` is from before that."""
        record = {
            "source": name,
            "images": {split: len(rows) for split, rows in inputs.splits.items()},
            "classes": len(inputs.classes),
            "fingerprint": on_rank0(scores_digest, inputs.images.values(), inputs.labels),
            "contents": on_rank0(_digest_contents, inputs) if any(map(inputs.has_labels, inputs.splits)) else None,
            "options": _digest(options),
            "stamp": stamp,
        }
        return cls(inputs, record)


@dataclass(frozen=True)
class _Evaluation:
    """What is to be scored, and how."""

    name: str | Path  # a published encoder's name, or a stored one's path
    load: Callable[[], tuple[ClusterModel, int | None]]  # the networks and their step; only encoder and head are used
    data: Record
    scorer: Scorer
    weights: str | None = None  # of a run
    is_own_data: bool = False
    is_usual_split: bool = False  # whether it is the one on which a run is reported

    def describe(self) -> Record:
        """All of the record that is known without the networks."""
        scorer = self.scorer
        protocol = {key: getattr(scorer.options, key) for key in _PROTOCOL}
        return {
            "version": FORMAT_VERSION,
            "model": str(self.name.resolve()) if isinstance(self.name, Path) else self.name,
            "weights": self.weights,
            "data": self.data | {"is_own": self.is_own_data},
            "split": scorer.inputs.scored_split,
            "protocol": protocol | {"clusters": scorer.clusters, "seed": scorer.seed},
        }


def evaluate(
    model: str | Path,
    *,
    data: str | Path | None = None,
    split: str | None = None,
    out: Path | None = None,
    size: int | None = None,
    data_root: str | Path | None = None,
    device: str = "auto",
) -> Record:
    """Score `model` on all ranks together, and write and return the result. The arguments are the command's."""
    folder = Path(model).expanduser()
    is_run = is_run_folder(folder)
    if size is not None and is_run:
        raise InputError(f"--size is for published encoders, and {model} is a run")

    with watched_job(device) as torch_device:
        runs = RunEvaluator(torch_device, data=data, split=split, data_root=data_root)
        if is_run:
            evaluation = runs.prepare(folder)
        elif data is not None:
            evaluation = _prepare_encoder(str(model), size, data, split, torch_device)
        else:
            raise InputError(f"{model} is not a run: it has no {CONFIG_FILE}. To score an encoder, give --data SOURCE")
        record, path = _score(evaluation, out)
        if record["split"] == "train":
            say("On the train split, kNN is leave-one-out, and the probe is scored on a held-out fifth.")
    say(f"written to {path}")
    return record


class RunEvaluator:
    """Scores runs on `data`, or each on its own. Runs that follow one another share the opened images. Collective."""

    def __init__(
        self, device: torch.device, *, data: str | Path | None, split: str | None, data_root: str | Path | None
    ) -> None:
        if data is not None and data_root is not None:
            raise InputError("--data-root says where a run's own data has moved; leave it out with --data")
        self._device = device
        self._data = data
        self._split = split
        self._data_root = data_root
        self._opened: dict[str, tuple[_Data, Source | None]] = {}
        self._refused: dict[str, str] = {}

    def score_unless_done(self, run_dir: Path, heading: str) -> bool:
        """Return False if the run has the scores of these weights and this data already."""
        evaluation = self.prepare(run_dir)
        if on_rank0(_renew_stored_scores, evaluation, run_dir):
            return False
        _score(evaluation, None, heading)
        return True

    def prepare(self, run_dir: Path) -> _Evaluation:
        """On its own images, a run is scored just as it scores itself. On others it gets one cluster for each class."""
        settings = stored_settings(run_dir, self._device, self._data_root, opens_data=self._data is None)
        summary = on_rank0(stored_summary, run_dir).content
        # Before they are loaded: if the run saves others meanwhile, the scores count as those of earlier weights.
        weights = on_rank0(read_weights_checksum, run_dir, summary)
        data, own_source = self._open(run_dir, settings, summary)

        if own_source is None:
            inputs = _with_labelled_split(data.inputs, self._split, data.record["source"])
            clusters, precision, is_usual_split = len(inputs.classes), Precision(self._device, torch.float32), False
        else:
            # Under "auto" the run has scored its validation split, to choose a run by. This is to report on it.
            wanted = None if settings.eval.split == "auto" else settings.eval.split
            usual = choose_scored_split(data.inputs, wanted, "eval.split=")
            inputs = choose_scored_split(usual, self._split, "--split ")
            if not inputs.has_labels(inputs.scored_split):
                raise InputError("the run's data has no labels to score against; give other data with --data SOURCE")
            clusters, _ = count_clusters(settings.clusters, own_source)
            precision = scoring_precision(Precision.choose(settings.train.precision, self._device), settings.eval)
            is_usual_split = inputs.scored_split == usual.scored_split

        def load() -> tuple[ClusterModel, int]:
            finished = _load_model(run_dir) if "clusters" in summary else None
            networks, step = (
                (finished, summary["step"]) if finished else _load_newest(run_dir, settings, summary, inputs)
            )
            assert networks.encoder is not None
            check_bands(networks.encoder, inputs.images["train"])
            return networks, step

        scorer = Scorer(inputs, clusters, settings.eval, settings.seed, precision, workers=settings.train.workers)
        return _Evaluation(run_dir, load, data.record, scorer, weights, own_source is not None, is_usual_split)

    def _open(self, run_dir: Path, settings: Settings, summary: Record) -> tuple[_Data, Source | None]:
        """The images to score the run on, and their source if they are those that it was trained on."""
        node = settings.config["data"]
        if self._data is not None:
            header = on_rank0(read_header, run_dir / MODEL_FILE) if "clusters" in summary else {}
            reading = header.get("reading", {key: value for key, value in node.items() if key != "_target_"})
            return self._reuse(reading, partial(_open_data, self._data, reading))

        check_inputs_exist(settings.config)
        options = {key: value for key, value in node.items() if key not in ("root", "cache", "download")}
        name = node.get("root") or node["_target_"]

        def open_own() -> tuple[_Data, Source]:
            stamp = on_rank0(stamp_source, name)
            source = load_source(settings.data)
            return _Data.describe(Inputs.from_source(source), name, options, stamp), source

        data, source = self._reuse(node, open_own)
        assert source is not None
        try:
            aligned, _ = check_images(run_dir, summary, source)
        except InputError:
            warn(f"these are not the images that {run_dir} was trained on")
            return data, None
        return replace(data, inputs=Inputs.from_source(aligned)), aligned

    def _reuse(self, options: Record, open_: Callable[[], tuple[_Data, Source | None]]) -> tuple[_Data, Source | None]:
        key = _digest(options)
        if key in self._refused:  # Finding that out again may take long.
            raise InputError(self._refused[key])
        if key not in self._opened:
            self._opened.clear()  # Images may be held in memory.
            try:
                self._opened[key] = open_()
            except (InputError, DataError) as error:
                self._refused[key] = str(error)
                raise
        return self._opened[key]


def _score(evaluation: _Evaluation, out: Path | None, heading: str = "") -> tuple[Record, Path]:
    """Return the record, and the file that it was written to."""
    scorer = evaluation.scorer
    networks, step = evaluation.load()
    assert networks.encoder is not None
    record = evaluation.describe() | {"step": step, "size": networks.encoder.preprocessing.size}
    path = on_rank0(_choose_file, evaluation, record, out)  # Now, so that a refusal costs no scoring.

    networks.to(scorer.precision.device, scorer.precision.weights).eval()
    features = scorer.embed(networks.encoder)
    scores = scorer.score(features, scorer.cluster(features, networks.head), linear_probe=True)
    say(f"{heading}{'' if step is None else f'step {step}, '}{record['split']} split:  {format_scores(scores)}")
    on_rank0(ResultFolder(path.parent).write_json, path.name, record | scores)
    return record | scores, path


def _renew_stored_scores(evaluation: _Evaluation, run_dir: Path) -> bool:
    """Whether the run has these very scores. They are written again, as the data may have moved or been touched."""

    def identity(record: Record) -> list[Any]:
        keys = ("weights", "split", "data.contents", "data.options", "data.is_own")
        return [record.get("protocol"), *(lookup(record, key) for key in keys)]

    folder = ResultFolder(run_dir)
    wanted = evaluation.describe()
    for path in list_score_files(run_dir):
        stored = read_scores(path)
        if evaluation.weights and identity(stored) == identity(wanted) and folder.is_own(path.name):
            folder.write_json(_choose_file(evaluation, wanted, None).name, stored | wanted)
            return True
    return False


def _prepare_encoder(
    spec: str, size: int | None, data: str | Path, split: str | None, device: torch.device
) -> _Evaluation:
    """A bare encoder always gets the default protocol, so that runs of different recipes can be compared."""
    choice = EncoderChoice.of(spec, size)
    opened, _ = _open_data(data, choice.reading)
    inputs = _with_labelled_split(opened.inputs, split, opened.record["source"])
    path = Path(spec).expanduser()
    scorer = Scorer(inputs, len(inputs.classes), EvalSettings(), 0, Precision(device, torch.float32))
    name = path if path.exists() else spec
    return _Evaluation(name, lambda: (choice.build(inputs, use_head=False), None), opened.record, scorer)


def _open_data(data: str | Path, reading: Record) -> tuple[_Data, None]:
    """The images of --data, which are no run's own."""
    location = locate(data)
    name = os.path.normpath(location.absolute()) if isinstance(location, Path) else location
    stamp = on_rank0(stamp_source, name)
    inputs = open_inputs(location, reading)
    if inputs.matrix is not None:
        raise InputError(f"--data must hold images, and {name} holds embeddings")
    return _Data.describe(inputs, name, reading, stamp), None


def _digest_contents(inputs: Inputs) -> str:
    """A hash of every image and label, and of the split that it is in."""
    digest = hashlib.sha256(inputs.labels.astype("int64").tobytes())
    for split, images in inputs.images.items():
        digest.update(f"{split} {len(images)}".encode() + Manifest.of_all(images).contents.tobytes())
    return digest.hexdigest()[:16]


def _digest(options: Record) -> str:
    return hashlib.sha256(json.dumps(options, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _with_labelled_split(inputs: Inputs, split: str | None, data_name: str) -> Inputs:
    inputs = choose_scored_split(inputs, split, "--split ")
    if len(inputs.classes) < 2 or not inputs.has_labels(inputs.scored_split):
        raise InputError(f"{data_name} has no labels to score against: it needs class folders, or a column of labels")
    return inputs


def _load_model(run_dir: Path) -> ClusterModel | None:
    """None if it is lost or damaged. The checkpoint has the same networks."""
    try:
        return ClusterModel.load(run_dir) if (run_dir / MODEL_FILE).exists() else None
    except DamagedFile as error:
        warn(f"{error}; the networks are taken from the checkpoint")
        return None


def _load_newest(run_dir: Path, settings: Settings, summary: Record, inputs: Inputs) -> tuple[ClusterModel, int]:
    """The networks that an unfinished run would cluster with if it ended at its newest checkpoint, and that step."""
    checkpoint = Checkpoints(run_dir).load_newest()
    if checkpoint is None:
        raise InputError(f"{run_dir} has no checkpoint to evaluate")
    if checkpoint.encoder is not None:
        encoder = Encoder.restore(checkpoint.encoder, under_prefix(ENCODER_KEYS, checkpoint.state), folder=run_dir)
    else:
        encoder = build_run_encoder(settings, inputs.images["train"], checkpoint)

    # Only the method knows which of its networks is the result. Of its setup, only the networks' shapes matter.
    num_images = lookup(summary, "data.images", len(inputs.splits["train"]))
    setup = make_setup(
        settings, inputs.images["train"], num_images, settings.clusters or max(len(inputs.classes), 2), None
    )
    with warnings.catch_warnings(action="ignore"):  # They are about training.
        method = settings.method(encoder, setup)
    checkpoint.copy_networks(method)
    encoder, head = choose_networks(method.result, settings.eval, build_frozen_encoder(settings, inputs))
    return unfitted_model(encoder, head), checkpoint.step


def _choose_file(evaluation: _Evaluation, record: Record, out: Path | None) -> Path:
    """`out`, or a file in the model's folder, or one here. Scores replace only those of the same model and data."""
    if out is not None:
        if out.is_dir():
            raise InputError(f"--out {out} is a folder, and must be a file such as scores.json")
        stored = read_scores(out)
        if out.exists() and (_data_key(stored), _model_key(stored)) != (_data_key(record), _model_key(record)):
            raise InputError(f"--out {out} holds something else than these scores; use another name")
        return out

    name = evaluation.name
    folder = name if isinstance(name, Path) and name.is_dir() else None
    if folder and evaluation.is_usual_split:
        stored = read_scores(folder / RUN_SCORES_FILE)
        if not stored.get("data") or _data_key(stored) == _data_key(record):
            return folder / RUN_SCORES_FILE
    parts = [] if folder else [record["model"]]
    parts += [record["data"]["source"], record["split"]]
    stem = "_".join(re.sub(r"[^\w.-]+", "-", Path(part).name)[:40] for part in parts)
    key = (_data_key(record), (evaluation.is_own_data or None) if folder else _model_key(record))
    return (folder or Path()) / f"eval_{stem}_{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}.json"


def _data_key(record: Record) -> tuple[Any, ...]:
    data = record.get("data")
    return data.get("fingerprint") if isinstance(data, dict) else None, record.get("split")


def _model_key(record: Record) -> tuple[Any, ...]:
    return record.get("model"), record.get("size")
