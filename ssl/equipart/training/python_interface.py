"""`equipart.train`: a run from a program or a notebook, on data that it holds."""

import os
import random
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.clusters.model import reading_for_model
from equipart.storage.records import has_progress
from equipart.training.config.compose import PASSED_DATA, compose_request, compose_settings, make_settings, plain_errors
from equipart.training.config.overrides import as_typed, exact_path, names_data, quote, typed_runs
from equipart.training.config.request import shipped_values
from equipart.training.config.settings import Settings
from equipart.training.config.stored import read_stored_run
from equipart.training.loop import train_in_folder
from equipart.training.train_result import TrainResult
from equipart_data import ArrayImages
from equipart_data.decoding.decoder import decoder_options
from equipart_data.images import DecodedArray
from equipart_data.sources.python import as_source

_FOLDER_DATA = "equipart_data.load_folder"


def train(overrides: str | Sequence[str] | Mapping[str, Any] = (), data: Any = None) -> TrainResult:
    """Start or resume a run. Under torchrun, every rank must call it, with the same data.

    The caller's Hydra, random generators and backend flags are left as they were.

    Args:
        overrides: Those of `train.py`, as a list such as `["method=dino", "train.epochs=50"]`, one line, or a dict.
        data: The images, in place of those that the overrides name. Labels serve only for scores. One of:
            an array or tensor [N, H, W], [N, H, W, C] or [N, C, H, W], as in `load_arrays`, or a pair of it and labels;
            a list or torch Dataset of PIL images, arrays, tensors or paths, each alone or as (image, label);
            a Hugging Face dataset; a dict of any of these by split; a `Source`; or the path of a folder.

    Returns:
        The summary, the training images' clusters, and the model for new images.

    Raises:
        ValueError: A setting or the data is invalid. The message names the cause.
    """
    arguments = _to_arguments(overrides)
    with _callers_state_kept():
        with plain_errors(arguments):
            arguments = as_typed(arguments)
        if data is None:
            settings = compose_settings(arguments)
        elif isinstance(data, str | os.PathLike):
            choice = ["data=folder"] if _needs_data_choice(arguments, _FOLDER_DATA) else []
            settings = compose_settings([*choice, *arguments, f"++data.root={exact_path(os.fspath(data))}"])
        else:
            settings = _compose_for_passed_data(arguments, data)
        run_dir, summary = train_in_folder(settings)
        return TrainResult.open(run_dir, summary, settings.data, settings.train.device)


def _compose_for_passed_data(arguments: list[str], data: Any) -> Settings:
    """Settings whose `data` returns the caller's images, read with the options in the config's section `data`."""
    defaults = decoder_options(
        {key.removeprefix("data."): value for key, value in shipped_values("data", "folder").items()}
    )
    source = None
    if _needs_data_choice(arguments, PASSED_DATA):  # The choice brings the preset, and only `folder` takes options.
        if not any(argument.lstrip("+").startswith("data.") for argument in arguments):
            source = as_source(data, **defaults)
        is_array = source is not None and isinstance(source.splits["train"].images, ArrayImages | DecodedArray)
        arguments = ["data=arrays" if is_array else "data=folder", *arguments]
    request = compose_request(arguments)
    section = {"_target_": PASSED_DATA} | defaults | decoder_options(request.config["data"])
    settings = make_settings(replace(request, config=request.config | {"data": section}))

    reading = decoder_options(settings.config["data"])
    if settings.run_dir and has_progress(Path(settings.run_dir)):  # A stored run reads its images as it did.
        reading = reading_for_model(reading)
    if source is None or reading != defaults:
        source = as_source(data, **reading)
    return replace(settings, data=lambda: source)


def _needs_data_choice(arguments: list[str], target: str) -> bool:
    """False if the user has chosen `data=`, or a stored run has: any with progress, or an attempt with `target`."""
    for stored in filter(None, map(read_stored_run, typed_runs(arguments))):
        if stored.has_progress or (stored.config["data"].get("_target_") == target and not stored.has_failed):
            return False
    return not names_data(arguments)


def _to_arguments(overrides: str | Sequence[str] | Mapping[str, Any]) -> list[str]:
    if isinstance(overrides, str):
        return shlex.split(overrides)
    if isinstance(overrides, Mapping):
        return [f"{key}={_to_text(value)}" for key, value in overrides.items()]
    return list(overrides)


def _to_text(value: Any) -> str:
    """`value` in Hydra's syntax."""
    if isinstance(value, os.PathLike):
        return exact_path(os.fspath(value))
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_to_text, value))}]"
    return "null" if value is None else str(value)


@contextmanager
def _callers_state_kept() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    benchmark = torch.backends.cudnn.benchmark
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.backends.cudnn.benchmark = benchmark
