"""`equipart.train`: a run from a program or a notebook, on data that it holds."""

import os
import random
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from hydra.core.override_parser.types import Quote, QuotedString

from equipart.clusters.inputs import decoder_from, load_source
from equipart.clusters.stored_levels import reading_for_model
from equipart.storage.records import has_progress
from equipart.training.config.compose import complete_overrides, compose_request, plain_errors, settings_for, typed_runs
from equipart.training.config.merge import earlier_attempt
from equipart.training.config.overrides import as_typed, exact_path, typed_path
from equipart.training.config.settings import Settings
from equipart.training.loop import train_in_folder
from equipart.training.train_result import TrainResult
from equipart_data import ArrayImages
from equipart_data.decoding.decoder import decoder_options
from equipart_data.images import DecodedArray
from equipart_data.sources.python import as_source

_PASSED_DATA = "equipart_data.passed_from_python"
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
            settings = _compose(as_typed(arguments), data)
        run_dir, summary = train_in_folder(settings)
        return TrainResult.open(run_dir, summary, load_source(settings.data), settings.train.device)


def _compose(arguments: list[str], data: Any) -> Settings:
    if isinstance(data, str | os.PathLike):
        root = f"++data.root={exact_path(os.fspath(data))}"
        return _compose([*_with_data_choice(arguments, "folder", _FOLDER_DATA), root], None)
    if data is None:
        return settings_for(compose_request(complete_overrides(arguments)))

    request = compose_request(complete_overrides(_with_data_choice(arguments, "folder")))
    reading = decoder_options(request.config["data"])
    run_dir = typed_path(arguments, "run_dir")
    is_resumed = run_dir is not None and has_progress(run_dir)
    source = None if is_resumed else as_source(data, decoder_from(reading))
    is_array = source is not None and isinstance(source.splits["train"].images, ArrayImages | DecodedArray)
    if is_array and not any(key.startswith("data.") for key in request.keys):
        request = compose_request(complete_overrides(_with_data_choice(arguments, "arrays")))
    settings = settings_for(replace(request, config=request.config | {"data": {"_target_": _PASSED_DATA, **reading}}))
    stored = decoder_options(settings.config["data"])
    if source is None or stored != reading:  # A stored run reads its images as it did.
        source = as_source(data, decoder_from(reading_for_model(stored) if is_resumed else stored))
    return replace(settings, data=lambda: source)


def _with_data_choice(arguments: list[str], choice: str, target: str = _PASSED_DATA) -> list[str]:
    """Choose `data=`, which brings a preset, unless the user, a stored run or an attempt with this `target` has."""
    is_chosen = any(argument.lstrip("+").startswith(("data=", "experiment=")) for argument in arguments)
    if is_chosen or any(map(has_progress, typed_runs(arguments))):
        return arguments
    for attempt in filter(None, map(earlier_attempt, typed_runs(arguments))):
        if attempt.config["data"].get("_target_") == target and not attempt.has_failed:
            return arguments
    return [f"data={choice}", *arguments]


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
        return QuotedString(value, Quote.single).with_quotes()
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
