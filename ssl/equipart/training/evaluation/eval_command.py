"""`equipart eval`: scoring a run or an encoder against labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.clusters.embedding import embed
from equipart.clusters.encoder_choice import EncoderChoice, NamedEncoder
from equipart.clusters.features import Features, collect
from equipart.clusters.inputs import Inputs, load_source, open_inputs
from equipart.clusters.model import ClusterModel
from equipart.common.console import format_scores, say, warn
from equipart.common.precision import Precision
from equipart.common.run_files import CONFIG_FILE, FORMAT_VERSION, has_checkpoint
from equipart.common.schema import EvalSettings
from equipart.distributed import get_world_size, initialize, new_group, on_rank0
from equipart.distributed.watched_command import watched_command
from equipart.errors import InputError
from equipart.training.evaluation.score_files import Record, choose_file, describe_data, write_scores
from equipart.training.evaluation.scorer import Scorer
from equipart.training.evaluation.scoring import cluster_and_score, embed_run
from equipart.training.evaluation.splits import with_scored_split
from equipart.training.evaluation.stored_run import StoredRun
from equipart.training.resumed_images import resumed_source
from equipart.training.run import Run
from equipart_data.sources.shards.storage import locate


@dataclass(frozen=True)
class _Asked:
    split: str | None
    out: Path | None
    device: torch.device


@watched_command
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
    if data is not None and data_root is not None:
        raise InputError("--data-root says where a run's own data has moved; leave it out with --data")
    asked = _Asked(split, out, initialize(device=device))
    folder = Path(model).expanduser()
    is_run = (folder / CONFIG_FILE).is_file() or has_checkpoint(folder)
    if size is not None and is_run:
        raise InputError(f"--size is for published encoders, and {model} is a run")
    run = StoredRun.open(folder, asked.device) if is_run else None

    if data is not None:
        choice = _networks_of(run) if run else EncoderChoice.of(str(model), size)
        location = locate(data)
        name = str(location.absolute()) if isinstance(location, Path) else location
        path, record = _score_networks(choice, run, open_inputs(location, choice.reading), name, asked)
    elif run is not None:
        path, record = _score_run(run, data_root, asked)
    else:
        raise InputError(f"{model} is not a run: it has no {CONFIG_FILE}. To score an encoder, give --data SOURCE")

    step = f"step {record['step']}, " if record["step"] is not None else ""
    scores = {name: value for name, value in record.items() if isinstance(value, float)}
    say(f"{step}{record['split']} split:  {format_scores(scores)}")
    if record["split"] == "train":
        say("On the train split, kNN is leave-one-out, and the probe is scored on a held-out fifth.")
    on_rank0(lambda: write_scores(path, record))
    say(f"written to {path}")
    return record


def _score_run(stored: StoredRun, data_root: str | Path | None, asked: _Asked) -> tuple[Path, Record]:
    """The run's newest checkpoint on the data that its config names, exactly as the run would score it."""
    settings = stored.settings(data_root)
    name = settings.config["data"].get("root") or settings.config["data"]["_target_"]
    source = load_source(settings.data)
    try:
        source, _ = resumed_source(stored.path, stored.summary, source)
    except InputError:
        warn(f"these are not the images that {stored.path} was trained on")
        return _score_networks(_networks_of(stored), stored, Inputs.from_source(source), name, asked)

    checkpoint = stored.checkpoint()
    with Run(settings, source, asked.device, checkpoint) as run:
        default_split = run.inputs.scored_split
        inputs = with_scored_split(run.inputs, asked.split, "--split ")
        if not inputs.has_labels(inputs.scored_split):
            raise InputError(f"the data of {stored.path} has no labels to score against; summary.json has its health")
        run.inputs = inputs
        size = run.method.result.encoder.preprocessing.size
        record = _describe(stored.path, checkpoint.step, size, inputs, name, settings.eval)
        is_runs_own = inputs.scored_split == default_split
        path = on_rank0(lambda: choose_file(record, asked.out, stored.path, is_runs_own=is_runs_own))
        _, scores = cluster_and_score(run, embed_run(run), linear_probe=True)
    return path, record | scores


def _networks_of(run: StoredRun) -> EncoderChoice:
    model, _ = run.networks
    return EncoderChoice([NamedEncoder(str(run.path), None, model)], model.reading)


def _score_networks(
    choice: EncoderChoice, run: StoredRun | None, inputs: Inputs, data_name: str, asked: _Asked
) -> tuple[Path, Record]:
    """A bare encoder, or the encoder and head of `run`, on any `inputs`."""
    inputs = with_scored_split(inputs, asked.split, "--split ")
    if inputs.matrix is not None:
        raise InputError(f"--data must hold images, and {data_name} holds embeddings")
    if len(inputs.classes) < 2 or not inputs.has_labels(inputs.scored_split):
        raise InputError(f"{data_name} has no labels to score against: it needs class folders, or a column of labels")
    model = choice.build(inputs, use_head=run is not None).to(asked.device)
    assert model.encoder is not None

    options = EvalSettings()
    seed = 0
    step = None
    if run is not None:
        options = run.eval_settings
        seed = run.config["seed"]
        _, step = run.networks
    spec = choice.encoders[0].spec
    stored = Path(spec).expanduser()
    name = stored if stored.exists() else spec
    record = _describe(name, step, model.encoder.preprocessing.size, inputs, data_name, options)
    path = on_rank0(lambda: choose_file(record, asked.out, stored if stored.is_dir() else Path()))
    scorer = Scorer(inputs, len(inputs.classes), options, seed, asked.device, None, new_group([0]))
    _, scores = scorer.cluster_and_score(model, _embed_all(model, inputs, asked.device), linear_probe=True)
    return path, record | scores


def _embed_all(model: ClusterModel, inputs: Inputs, device: torch.device) -> Features:
    assert model.encoder is not None
    batches = embed(model.encoder, inputs, np.arange(len(inputs)), Precision(device, torch.float32))
    return collect(batches, capacity=len(inputs) // get_world_size() + len(inputs.splits))


def _describe(
    model: str | Path, step: int | None, size: int, inputs: Inputs, data_name: str, options: EvalSettings
) -> Record:
    """All of a result but its scores."""
    protocol: dict[str, Any] = {
        name: getattr(options, name) for name in ("cluster_method", "kmeans_restarts", "knn_k", "knn_temperature")
    }
    return {
        "version": FORMAT_VERSION,
        "model": str(model.resolve()) if isinstance(model, Path) else model,
        "step": step,
        "size": size,
        "data": on_rank0(lambda: describe_data(inputs, data_name)),
        "split": inputs.scored_split,
        "protocol": protocol,
    }
