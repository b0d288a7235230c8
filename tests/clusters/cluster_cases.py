"""Small folders of noisy patterns, and readers for what the commands write."""

import csv
import json
import re
import resource
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from equipart.models import build_encoder, save_encoder

MARKUP = "<b>=x<!--<script>{{ 1 }}<img src=x onerror=alert(1)>"


def pattern(kind, seed):
    """uint8 [16, 16, 3]"""
    clean = np.random.default_rng(kind).integers(0, 256, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
    return (clean + np.random.default_rng([kind, seed]).normal(0, 12, clean.shape)).clip(0, 255).astype(np.uint8)


def write_images(folder, sizes, first=0):
    """`sizes[kind]` images in each of the folders kind0, kind1 and so on."""
    for kind, size in enumerate(sizes):
        (folder / f"kind{kind}").mkdir(parents=True, exist_ok=True)
        for number in range(first, first + size):
            Image.fromarray(pattern(kind, number)).save(folder / f"kind{kind}/{number}.png")
    return folder


def write_tiny_encoder(folder):
    """The file of a small untrained encoder, which tells the patterns apart."""
    torch.manual_seed(0)
    path = folder / "encoder.safetensors"
    save_encoder(build_encoder("tiny", size=16, widths=[8, 8], strides=[2, 2], grid=4), path)
    return path


def planted(sizes, dim=32, noise=0.05, seed=0):
    """Rows [sum(sizes), dim] around random unit centres, and each row's group."""
    rng = np.random.default_rng(seed)
    centres, groups = rng.normal(size=(len(sizes), dim)), np.repeat(np.arange(len(sizes)), sizes)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    return (centres[groups] + rng.normal(0, noise, (len(groups), dim))).astype(np.float32), groups


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assigned(path):
    return {row["id"]: int(row["cluster"]) for row in table(path)}


def assert_same_table(first, second, tolerance=1e-4):
    assert list(assigned(first).items()) == list(assigned(second).items())
    scores = [[float(row["score"]) for row in table(path)] for path in (first, second)]
    np.testing.assert_allclose(*scores, atol=tolerance)


def page_data(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_no_local_path(out, tmp_path):
    """Neither of the user's files, nor of the installed code."""
    contents = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    for path in out.rglob("*.pt2"):
        with zipfile.ZipFile(path) as archive:
            contents += map(archive.read, archive.namelist())
    for text in (tmp_path.name, sys.prefix + "/", str(Path(__file__).parents[2]) + "/", "site-packages", '.py"'):
        assert not any(text.encode() in content for content in contents), text


@contextmanager
def files_limited_to(size):
    """Writing past `size` bytes fails in the system call, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
