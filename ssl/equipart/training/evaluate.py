"""Where `equipart eval` writes. A result names its model and its data, and replaces only one of the same."""

import hashlib
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from equipart.clusters.commands.encoders import EncoderChoice, NamedEncoder
from equipart.clusters.embed import Features, collect, embed
from equipart.clusters.inputs import Inputs, load_source, open_inputs, with_scored_split
from equipart.clusters.model import ClusterModel, unfitted_model
from equipart.common.console import format_scores, say, warn
from equipart.common.precision import Precision
from equipart.common.schema import EvalSettings
from equipart.common.validation import check_arguments
from equipart.distributed import get_world_size, initialize, new_group, on_rank0
from equipart.distributed.watchdog import watched_command
from equipart.errors import InputError
from equipart.methods import Setup
from equipart.models import Encoder
from equipart.storage.ownership import adopt, replace_json
from equipart.storage.records import CONFIG_FILE, FORMAT_VERSION, UnusableRecord, has_checkpoint, read_record
from equipart.storage.tensor_file import under_prefix
from equipart.training.checkpoints import ENCODER_KEYS, Checkpoint, Checkpoints, copy_networks, encoder_of_checkpoint
from equipart.training.config.compose import to_settings
from equipart.training.config.merge import check_stored_config, fill_missing_keys, stored_precision
from equipart.training.config.settings import Settings, bind_encoder, bind_target, build_crops
from equipart.training.run import Run
from equipart.training.run_images import resumed_source
from equipart.training.scoring import Scorer, cluster_and_score, embed_run
from equipart.training.stored_records import stored_config, stored_summary
from equipart_data.decoding.decoder import decoder_options
from equipart_data.loading.old_identity import pixel_checksums
from equipart_data.sources.shards.storage import locate

RUN_SCORES_FILE = "eval.json"

Record = dict[str, Any]


def describe_data(inputs: Inputs, name: str) -> Record:
    """The fingerprint covers the ids, the labels and a sample's pixels, but not where the data lies."""
    digest = hashlib.sha256(inputs.labels.tobytes())
    for images in inputs.images.values():
        digest.update(images.fingerprint().encode())
        digest.update(pixel_checksums(images).tobytes())
    images_by_split = {split: len(rows) for split, rows in inputs.splits.items()}
    fingerprint = digest.hexdigest()[:16]
    return {"source": name, "images": images_by_split, "classes": len(inputs.classes), "fingerprint": fingerprint}


def choose_file(record: Record, out: Path | None, folder: Path, *, is_runs_own: bool = False) -> Path:
    """`out` if it is given, and else a file in `folder`. `record` needs no scores yet."""
    if out is not None:
        if out.is_dir():
            raise InputError(f"--out {out} is a folder, and must be a file such as scores.json")
        if out.exists() and not _is_same_evaluation(_read(out), record):
            raise InputError(f"--out {out} holds something else than these scores; use another name")
        return out
    if is_runs_own:
        stored = _read(folder / RUN_SCORES_FILE)
        if "data" not in stored or _data_key(stored) == _data_key(record):  # Format 1 did not name the data.
            return folder / RUN_SCORES_FILE
    is_in_own_folder = Path(record["model"]) == folder.resolve()
    parts = [] if is_in_own_folder else [record["model"]]
    parts += [record["data"]["source"], record["split"]]
    stem = "_".join(re.sub(r"[^\w.-]+", "-", Path(part).name)[:40] for part in parts)
    key = (_data_key(record), None if is_in_own_folder else _model_key(record))
    return folder / f"eval_{stem}_{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}.json"


def write_scores(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name == RUN_SCORES_FILE and "step" in _read(path):
        adopt(path)
    replace_json(path, record)


def _read(path: Path) -> Record:
    with suppress(UnusableRecord):
        return read_record(path)
    return {}


def _is_same_evaluation(stored: Record, record: Record) -> bool:
    return _data_key(stored) == _data_key(record) and _model_key(stored) == _model_key(record)


def _data_key(record: Record) -> tuple[Any, ...]:
    data = record.get("data")
    return data.get("fingerprint") if isinstance(data, dict) else None, record.get("split")


def _model_key(record: Record) -> tuple[Any, ...]:
    return record.get("model"), record.get("size")


# Opening a stored run for `equipart eval`.


@dataclass(frozen=True)
class StoredRun:
    path: Path
    config: dict[str, Any]  # checked, so that its names may be imported
    summary: dict[str, Any]

    @classmethod
    def open(cls, path: Path, device: torch.device) -> Self:
        stored = stored_config(path)
        config = fill_missing_keys(stored.content)
        config["run_dir"] = str(path)
        config["logger"] = {"_target_": None}  # Nothing is logged, so the run's logger need not be installed.
        summary = stored_summary(path).content  # Refuses a newer format.
        check_stored_config(config, path)
        config["train"]["precision"] = stored_precision(config["train"]["precision"], device)
        if config["eval"]["split"] == "auto":  # The validation split is for choosing a run, and this reports on it.
            config["eval"]["split"] = None
        if stored.damage:
            warn(f"{stored.damage}; the settings are taken from the checkpoint")
        return cls(path, config, summary)

    @property
    def eval_settings(self) -> EvalSettings:
        return EvalSettings(**check_arguments(EvalSettings, self.config["eval"], "eval."))

    def settings(self, data_root: str | Path | None) -> Settings:
        moved = {} if data_root is None else {"root": str(data_root)}
        return to_settings(self.config | {"data": self.config["data"] | moved})

    def checkpoint(self) -> Checkpoint:
        """The newest. Collective."""
        checkpoint = on_rank0(Checkpoints(self.path).load_newest)
        if checkpoint is None:
            raise InputError(f"{self.path} has no checkpoint to evaluate")
        return checkpoint

    @cached_property
    def networks(self) -> tuple[ClusterModel, int]:
        """The newest encoder and head, and their step. Does not need the run's data. Collective."""
        if "clusters" in self.summary:
            return ClusterModel.load(self.path), self.summary["step"]
        checkpoint = self.checkpoint()
        make_method = bind_target(self.config["method"], "method", supplied=("encoder", "setup"))
        with warnings.catch_warnings(action="ignore"):  # They are about training.
            method = make_method(self._encoder(checkpoint), self._setup())
        copy_networks(method, checkpoint, str(self.path))
        network = method.result
        model = unfitted_model(network.encoder, network.head if self.eval_settings.cluster_on == "head" else None)
        model.reading = decoder_options(self.config["data"])
        if (column := self.config["data"].get("image_column")) is not None:
            model.reading["image_column"] = column
        return model.eval(), checkpoint.step

    def _encoder(self, checkpoint: Checkpoint) -> Encoder:
        if checkpoint.encoder is not None:
            return Encoder.restore(checkpoint.encoder, under_prefix(ENCODER_KEYS, checkpoint.state), folder=self.path)
        build = partial(bind_encoder(self.config["encoder"]), size=build_crops(self.config["views"])[0].size)
        return encoder_of_checkpoint(build, self.config["encoder"], checkpoint, self.path)

    def _setup(self) -> Setup:
        """As the run had it, as far as the networks' shapes go."""
        num_images = self.summary["data"]["images"]
        return Setup(
            num_images=num_images,
            batch_size=min(self.config["train"]["batch_size"], num_images),
            epochs=self.config["train"]["epochs"],
            clusters=self.config["clusters"] or 2,
            large_views=sum(crop.count for crop in build_crops(self.config["views"]) if crop.role == "global"),
            seed=self.config["seed"],
            group=None,
        )


# `equipart eval`: scoring a run or an encoder against labels.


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
