"""`equipart export`: the encoder for its own library, the whole model as ONNX, or a folder of links per cluster."""

import importlib.util
import io
import json
import logging
import os
import re
import shutil
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from safetensors.torch import save
from torch import Tensor, nn

from equipart.clusters.disk import writing_to
from equipart.clusters.folder import read_summary
from equipart.clusters.model import ClusterModel
from equipart.clusters.tables import read_clusters
from equipart.errors import InputError
from equipart.files import write_json
from equipart.models import Encoder
from equipart.terminal import say, warn

FormatName = Literal["encoder", "onnx", "folders"]
FORMAT_VERSION = 1  # of encoder.json and of the ONNX metadata
_LONGEST_STEM = 220  # bytes; a name may have 255


def export(
    folder: str | Path, *, format: FormatName = "encoder", out: str | Path | None = None, root: str | Path | None = None
) -> Path:
    """Export from a run or the output of `cluster` into a new folder, by default `folder/export/FORMAT`. Return it.

    `root` says where the images are, if they have moved.
    """
    folder = Path(folder).expanduser()
    if format not in get_args(FormatName):
        raise InputError(f"--format must be encoder, onnx or folders, not {format!r}")
    out = Path(out or folder / "export" / format).expanduser().absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and export overwrites nothing; remove it, or give another --out")
    if format == "folders":
        links = _plan_links(folder, root, out)
    elif (model := ClusterModel.load(folder)).encoder is None:
        raise InputError(f"{folder} was made from embeddings, and has no encoder to export")

    out.parent.mkdir(parents=True, exist_ok=True)
    with writing_to(out), tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as aside:
        staging = Path(aside) / "whole"
        staging.mkdir()
        if format == "folders":
            for link, target in links.items():
                (staging / link).parent.mkdir(exist_ok=True)
                (staging / link).symlink_to(target)
        else:
            assert model.encoder is not None
            _write_onnx(model, model.encoder, staging) if format == "onnx" else _write_encoder(model.encoder, staging)
        staging.replace(out)
    say(f"{format}: {out}")
    return out


def _write_encoder(encoder: Encoder, folder: Path) -> None:
    prefix, _, name = encoder.name.rpartition(":")
    backbone: Any = encoder.backbone
    options, colours = encoder.options, encoder.preprocessing
    if prefix == "hf":
        library, options = "transformers", encoder.keywords
        backbone.save_pretrained(folder)
        write_json(folder / "preprocessor_config.json", _processor_config(encoder))
    elif prefix == "timm":
        import timm

        library = "timm"
        if getattr(backbone, "dynamic_img_size", False):
            options = {"dynamic_img_size": True} | options
        expected: dict[str, Any] = {"mean": colours.mean, "std": colours.std, "interpolation": colours.interpolation}
        expected |= {"input_size": _example(encoder).shape[1:], "crop_pct": colours.crop_fraction}
        tuned = {key: value for key, value in backbone.pretrained_cfg.items() if not key.startswith("test_")}
        backbone.pretrained_cfg = tuned | expected
        timm.models.save_for_hf(backbone, str(folder), model_args=options, safe_serialization=True)
    elif prefix or name == "tiny":  # No library has these, so the graph travels with the weights.
        library, options = "torch", {}
        program = torch.export.export(backbone, (_example(encoder),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        torch.export.save(program, archive := io.BytesIO())  # torch's own writer does not say that a disk is full.
        (folder / "model.pt2").write_bytes(archive.getvalue())
    else:
        library = "torchvision"
    if not (weights := folder / "model.safetensors").exists() and library != "transformers":
        weights.write_bytes(save({key: tensor.contiguous() for key, tensor in backbone.state_dict().items()}))
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private.
    description = {"library": library, "name": name, "options": options, "preprocessing": asdict(colours)}
    write_json(folder / "encoder.json", {"version": FORMAT_VERSION, **description})
    shutil.copyfile(Path(__file__).with_name("standalone.py"), folder / "load.py")


def _processor_config(encoder: Encoder) -> dict[str, Any]:
    """For transformers' AutoImageProcessor. BiT's is the plain one: resize, crop and normalise."""
    settings = encoder.preprocessing
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": int(settings.size / settings.crop_fraction + 1e-6)},
        "crop_size": {"height": settings.size, "width": settings.size},
        "resample": 3 if settings.interpolation == "bicubic" else 2,
        "image_mean": settings.mean,
        "image_std": settings.std,
    }


class _Predictor(nn.Module):
    def __init__(self, model: ClusterModel, encoder: Encoder) -> None:
        super().__init__()
        self.model, self.encoder = model, encoder

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Normalised [rows, channels, size, size] -> features [rows, dim], cluster [rows] and score [rows]."""
        features = self.encoder(images)
        scores, clusters = (self.model.embed(features) @ self.model.centroids.T).max(1)
        return features, clusters, scores


def _write_onnx(model: ClusterModel, encoder: Encoder, folder: Path) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError("--format onnx needs the extra 'onnx'. Install it with: pip install onnx onnxscript")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # The exporter warns about torch's own code.
        warnings.filterwarnings("ignore", "While compiling, we found")  # And this one about that of transformers.
        program = torch.onnx.export(
            _Predictor(model, encoder).eval(),
            (_example(encoder),),
            input_names=["images"],
            output_names=["features", "cluster", "score"],
            dynamic_shapes=({0: "rows"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["version"] = str(FORMAT_VERSION)
    program.model.metadata_props["preprocessing"] = json.dumps(asdict(encoder.preprocessing))
    program.save(folder / "model.onnx")


def _example(encoder: Encoder) -> Tensor:
    """[2, channels, size, size]; with one row, tracing would fix the batch size."""
    settings = encoder.preprocessing
    return torch.zeros(2, len(settings.mean), settings.size, settings.size)


def _plan_links(folder: Path, root: str | Path | None, out: Path) -> dict[Path, Path]:
    """Each link, relative to `out`, and the image that it points to."""
    if not (folder / "clusters.csv").is_file():
        raise InputError(f"{folder} is not a finished run or the output of `cluster`: it has no clusters.csv")
    if (root := root or read_summary(folder).get("root")) is None:
        raise InputError(f"the images of {folder} are not files, so there is nothing to link to")
    base, rows = Path(root).expanduser().absolute(), read_clusters(folder / "clusters.csv")
    found = [(path, cluster) for name, cluster in rows if (path := _file_of(base, name))]
    if not found:
        raise InputError(f"none of the images is in {base}; if they have moved, say where with --root")
    if len(found) < len(rows):
        warn(f"{len(rows) - len(found):,} of {len(rows):,} images are no longer in {base}, and get no link")
    if out.resolve().is_relative_to(base.resolve()) and read_summary(folder).get("source") == str(base):
        raise InputError(f"{out} lies inside the source, where the links would count as images; give another --out")

    width, links, repeats = len(str(max(cluster for _, cluster in found))), {}, dict[str, int]()
    for path, cluster in found:
        stem = f"{cluster:0{width}}/{os.fsdecode(os.fsencode(path.stem)[:_LONGEST_STEM])}"
        name = f"{stem}{path.suffix}"
        plain = name.casefold()  # Some file systems do not tell cases apart.
        while name.casefold() in repeats:
            repeats[plain] += 1
            name = f"{stem}~{repeats[plain]}{path.suffix}"
        repeats[name.casefold()] = 1
        links[Path(name)] = path
    return links


def _file_of(root: Path, name: str) -> Path | None:
    r"""An id spells a byte that is not UTF-8 as `\xe9`."""
    raw = re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), name)
    return next((path for path in (root / name, root / raw) if path.is_file()), None)
