"""Runs that take a second: 70 noisy images of 4 patterns, and a network of a few hundred weights."""

import copy
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from equipart.storage.tensor_file import load_tensors
from equipart.training import compose_settings, train
from equipart.training.config import compose
from equipart.training.config.overrides import GROUPS

METHODS = {
    "swav": ["method.prototypes=7", "method.queue_length=30", "method.queue_start_epoch=1"],
    "deepcluster": ["method.prototypes=5", "method.heads=2"],
    "sela": ["method.prototypes=5", "method.heads=2", "method.prior_exponent=0.5"],
    "dino": ["method.prototypes=7", "method.teacher_warmup_epochs=2"],
    "propos": ["method.scatter_start_epoch=1"],
}
# In place of the sizes of the usual head.
OWN_HEADS = {
    "capi": ["method.prototypes=7", "method.predictor_depth=1", "method.momentum=0.9", "views.small.count=0"],
    "distill": [],
}
TINY_NET = "encoder.widths=[4,8]", "encoder.strides=[1,2]", "encoder.grid=2"
TINY_VIT = "encoder=vit_mini", "encoder.img_size=8", "encoder.patch_size=2", "encoder.embed_dim=12", "encoder.depth=2"


def write_patterns(folder, count=70, test=0):
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 256, (4, 8, 8))
    for split, rows in {"train": count, "test": test}.items():
        labels = np.arange(rows) % 4
        images = (patterns[labels] + rng.normal(0, 30, (rows, 8, 8))).clip(0, 255).astype(np.uint8)
        if rows:
            np.savez(folder / f"{split}.npz", images=images, labels=labels)
    return folder


def write_kinds(folder, seed=5):
    """Three classes that overlap."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    patterns = rng.integers(80, 176, (3, 8, 8))
    for split, count in {"train": 60, "test": 45}.items():
        labels = np.arange(count) % 3
        images = (patterns[labels] + rng.normal(0, 40, (count, 8, 8))).clip(0, 255).astype(np.uint8)
        np.savez(folder / f"{split}.npz", images=images, labels=labels)
    return folder


def small_overrides(data, run_dir, *overrides, method="swav", kind="arrays"):
    """Batches of 13 divide evenly among neither 2 nor 3 ranks; an epoch of the patterns is 5 steps."""
    return [
        *(f"data={kind}", f"data.root={data}", f"run_dir={run_dir}", "preset=tiny", f"method={method}"),
        *(TINY_VIT if method in ("dinov2", "capi") else TINY_NET),
        *("views.large.size=8", "views.small.size=6"),
        # The patterns are white noise, of which the digits' blur and warps would leave nothing to learn.
        *("views.large.blur=0", "views.large.jitter=0", "views.large.elastic=0.05", "views.large.gamma=[0.6,1.6]"),
        *OWN_HEADS.get(method, ["method.hidden_dim=16", "method.dim=8"]),
        *METHODS.get(method, []),
        *("train.batch_size=13", "train.epochs=4", "train.log_every=1", "train.device=cpu", "train.workers=0"),
        *(
            "optim.lr=0.05",
            "optim.weight_decay=0.01",
            "optim.warmup_epochs=1",
            "eval.every=0",
            "eval.kmeans_restarts=2",
        ),
        *overrides,
    ]


def small_run(data, run_dir, *overrides, **choices):
    return train(compose_quickly(small_overrides(data, run_dir, *overrides, **choices)))


def compose_quickly(overrides):
    """`compose_settings`, in a fifth of the time: Hydra composes each choice of shipped files only once."""
    with patch.object(compose, "_compose", _compose_from_cache):
        return compose_settings(overrides)


_compose = compose._compose
_compose_once = cache(_compose)


def _compose_from_cache(overrides):
    if any(each.lstrip("+~").startswith("hydra") or "={" in each for each in overrides):
        return _compose(overrides)
    keys = {each: each.lstrip("+~").partition("=")[0] for each in overrides}
    config, sources = _compose_once(tuple(each for each in overrides if keys[each] in GROUPS))
    config = copy.deepcopy(config)
    values = OverridesParser.create().parse_overrides([each for each in overrides if keys[each] not in GROUPS])
    ConfigLoaderImpl._apply_overrides_to_config(values, config)
    return config, replace(sources, asked_keys=frozenset(keys.values()) - set(GROUPS))


def logged(run_dir, key="loss"):
    rows = map(json.loads, (Path(run_dir) / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


def last_state(run_dir):
    return load_tensors(max((Path(run_dir) / "checkpoints").glob("step_*")), "checkpoint")[0]


def assert_same_steps(actual, expected):
    assert logged(actual) == pytest.approx(logged(expected), abs=1e-6)
    torch.testing.assert_close(last_state(actual), last_state(expected), atol=1e-6, rtol=0)
