"""`equipart eval`: score a run or an encoder against labels, and keep the scores in a file that names both."""

import hashlib
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from equipart.storage.records import (
    CONFIG_FILE,
    FORMAT_VERSION,
    MODEL_FILE,
    UnusableRecord,
    has_checkpoint,
    read_record,
)
from equipart.storage.result_folder import ResultFolder
from equipart.storage.tensor_file import DamagedFile, under_prefix
from equipart.training.checkpoints import ENCODER_KEYS, Checkpoints
from equipart.training.config.compose import check_inputs_exist, stored_settings
from equipart.training.config.fit_to_data import count_clusters
from equipart.training.config.settings import Settings
from equipart.training.config.stored import stored_summary
from equipart.training.run import build_frozen_encoder, build_run_encoder, make_setup
from equipart.training.run_images import check_images
from equipart.training.scoring import Scorer, choose_networks, scoring_precision
from equipart_data.decoding.decoder import decoder_options
from equipart_data.manifest import scores_digest
from equipart_data.sources.locations import locate

_RUN_SCORES_FILE = "eval.json"
_PROTOCOL = ("cluster_method", "kmeans_restarts", "knn_k", "knn_temperature")

Record = dict[str, Any]


@dataclass(frozen=True)
class _Evaluation:
    """What is to be scored, and how."""

    name: str | Path  # a published encoder's name, or a stored one's path
    networks: ClusterModel  # Only its encoder and head are used.
    data_name: str
    scorer: Scorer
    step: int | None = None
    is_runs_own: bool = False  # whether these are the run's images, and the split on which it is reported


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
    is_run = (folder / CONFIG_FILE).is_file() or has_checkpoint(folder)
    if data is not None and data_root is not None:
        raise InputError("--data-root says where a run's own data has moved; leave it out with --data")
    if size is not None and is_run:
        raise InputError(f"--size is for published encoders, and {model} is a run")

    with watched_job(device) as torch_device:
        if is_run:
            evaluation = _prepare_run(folder, data, data_root, split, torch_device)
        elif data is not None:
            evaluation = _prepare_encoder(str(model), size, data, split, torch_device)
        else:
            raise InputError(f"{model} is not a run: it has no {CONFIG_FILE}. To score an encoder, give --data SOURCE")
        record = on_rank0(_describe, evaluation)
        path = on_rank0(_choose_file, evaluation, record, out)  # Now, so that a refusal costs no scoring.

        scorer = evaluation.scorer
        networks = evaluation.networks.to(torch_device, scorer.precision.weights).eval()
        assert networks.encoder is not None
        features = scorer.embed(networks.encoder)
        scores = scorer.score(features, scorer.cluster(features, networks.head), linear_probe=True)

        step = "" if evaluation.step is None else f"step {evaluation.step}, "
        say(f"{step}{record['split']} split:  {format_scores(scores)}")
        if record["split"] == "train":
            say("On the train split, kNN is leave-one-out, and the probe is scored on a held-out fifth.")
        on_rank0(ResultFolder(path.parent).write_json, path.name, record | scores)
    say(f"written to {path}")
    return record | scores


def _prepare_encoder(
    spec: str, size: int | None, data: str | Path, split: str | None, device: torch.device
) -> _Evaluation:
    """A bare encoder always gets the default protocol, so that runs of different recipes can be compared."""
    choice = EncoderChoice.of(spec, size)
    inputs, data_name = _open_data(data, choice.reading)
    inputs = _with_labelled_split(inputs, split, data_name)
    path = Path(spec).expanduser()
    scorer = Scorer(inputs, len(inputs.classes), EvalSettings(), 0, Precision(device, torch.float32))
    return _Evaluation(path if path.exists() else spec, choice.build(inputs, use_head=False), data_name, scorer)


def _prepare_run(
    run_dir: Path, data: str | Path | None, data_root: str | Path | None, split: str | None, device: torch.device
) -> _Evaluation:
    """On its own images, a run is scored just as it scores itself. On others it gets one cluster for each class."""
    settings = stored_settings(run_dir, device, data_root)
    summary = stored_summary(run_dir).content
    node = settings.config["data"]
    finished = _load_model(run_dir) if "clusters" in summary else None

    own_source = None
    if data is not None:
        reading = finished.reading if finished else decoder_options(node) | {"image_column": node.get("image_column")}
        inputs, data_name = _open_data(data, reading)
    else:
        check_inputs_exist(settings.config)
        source = load_source(settings.data)
        try:
            own_source, _ = check_images(run_dir, summary, source)
        except InputError:
            warn(f"these are not the images that {run_dir} was trained on")
        inputs, data_name = Inputs.from_source(own_source or source), node.get("root") or node["_target_"]

    if own_source is None:
        inputs = _with_labelled_split(inputs, split, data_name)
        clusters, precision, is_runs_own = len(inputs.classes), Precision(device, torch.float32), False
    else:
        # Under "auto" the run has scored its validation split, which is for choosing a run. This is to report on it.
        usual = choose_scored_split(
            inputs, None if settings.eval.split == "auto" else settings.eval.split, "eval.split="
        )
        inputs = choose_scored_split(usual, split, "--split ")
        if not inputs.has_labels(inputs.scored_split):
            raise InputError(f"the data of {run_dir} has no labels to score against; summary.json has its health")
        clusters, _ = count_clusters(settings.clusters, own_source)
        precision = scoring_precision(Precision.choose(settings.train.precision, device), settings.eval)
        is_runs_own = inputs.scored_split == usual.scored_split

    networks, step = (finished, summary["step"]) if finished else _load_newest(run_dir, settings, summary, inputs)
    assert networks.encoder is not None
    check_bands(networks.encoder, inputs.images["train"])
    scorer = Scorer(inputs, clusters, settings.eval, settings.seed, precision, workers=settings.train.workers)
    return _Evaluation(run_dir, networks, data_name, scorer, step, is_runs_own)


def _open_data(data: str | Path, reading: dict[str, Any]) -> tuple[Inputs, str]:
    """The images of --data, and their name in the record."""
    location = locate(data)
    name = str(location.absolute()) if isinstance(location, Path) else location
    inputs = open_inputs(location, reading)
    if inputs.matrix is not None:
        raise InputError(f"--data must hold images, and {name} holds embeddings")
    return inputs, name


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
    checkpoint = on_rank0(Checkpoints(run_dir).load_newest)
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


def _describe(evaluation: _Evaluation) -> Record:
    """All of the record but its scores."""
    name, encoder, inputs = evaluation.name, evaluation.networks.encoder, evaluation.scorer.inputs
    assert encoder is not None
    return {
        "version": FORMAT_VERSION,
        "model": str(name.resolve()) if isinstance(name, Path) else name,
        "step": evaluation.step,
        "size": encoder.preprocessing.size,
        "data": {
            "source": evaluation.data_name,
            "images": {split: len(rows) for split, rows in inputs.splits.items()},
            "classes": len(inputs.classes),
            "fingerprint": scores_digest(inputs.images.values(), inputs.labels),
        },
        "split": inputs.scored_split,
        "protocol": {key: getattr(evaluation.scorer.options, key) for key in _PROTOCOL},
    }


def _choose_file(evaluation: _Evaluation, record: Record, out: Path | None) -> Path:
    """`out`, or a file in the model's folder, or one here. Scores replace only those of the same model and data."""
    if out is not None:
        if out.is_dir():
            raise InputError(f"--out {out} is a folder, and must be a file such as scores.json")
        stored = _read_scores(out)
        if out.exists() and (_data_key(stored), _model_key(stored)) != (_data_key(record), _model_key(record)):
            raise InputError(f"--out {out} holds something else than these scores; use another name")
        return out

    name = evaluation.name
    folder = name if isinstance(name, Path) and name.is_dir() else None
    if folder and evaluation.is_runs_own:
        stored = _read_scores(folder / _RUN_SCORES_FILE)
        if not stored.get("data") or _data_key(stored) == _data_key(record):
            return folder / _RUN_SCORES_FILE
    parts = [] if folder else [record["model"]]
    parts += [record["data"]["source"], record["split"]]
    stem = "_".join(re.sub(r"[^\w.-]+", "-", Path(part).name)[:40] for part in parts)
    key = (_data_key(record), None if folder else _model_key(record))
    return (folder or Path()) / f"eval_{stem}_{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}.json"


def _read_scores(path: Path) -> Record:
    with suppress(UnusableRecord):
        return read_record(path)
    return {}


def _data_key(record: Record) -> tuple[Any, ...]:
    data = record.get("data")
    return data.get("fingerprint") if isinstance(data, dict) else None, record.get("split")


def _model_key(record: Record) -> tuple[Any, ...]:
    return record.get("model"), record.get("size")
