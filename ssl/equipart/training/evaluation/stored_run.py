"""Opening a stored run for `equipart eval`."""

import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch

from equipart.clusters.model import ClusterModel, unfitted_model
from equipart.common.console import warn
from equipart.common.schema import EvalSettings
from equipart.common.tensor_file import under_prefix
from equipart.common.validation import check_arguments
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.methods import Setup
from equipart.models import Encoder
from equipart.training.checkpoints import Checkpoint, Checkpoints
from equipart.training.config.components import bind_encoder, bind_target, build_crops
from equipart.training.config.compose import to_settings
from equipart.training.config.resume import completed, stored_precision
from equipart.training.config.settings import Settings
from equipart.training.config.stored_names import check_stored_config
from equipart.training.initial_networks import copy_networks
from equipart.training.run_encoder import ENCODER_KEYS, encoder_of_checkpoint
from equipart.training.stored_records import stored_config, stored_summary
from equipart_data.loading.decoding import decoder_options


@dataclass(frozen=True)
class StoredRun:
    path: Path
    config: dict[str, Any]  # checked, so that its names may be imported
    summary: dict[str, Any]

    @classmethod
    def open(cls, path: Path, device: torch.device) -> Self:
        stored = stored_config(path)
        config = completed(stored.content)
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
