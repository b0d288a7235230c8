"""The formats `encoder`, for the encoder's own library, and `onnx`, for the whole model."""

import importlib.util
import io
import json
import logging
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save
from torch import Tensor, nn

from equipart.clusters.export.card import write_card
from equipart.clusters.folder.tables import Names
from equipart.clusters.model import ClusterModel
from equipart.clusters.result import outlier_points
from equipart.common.console import say
from equipart.errors import InputError
from equipart.models import Encoder
from equipart.models.backbones import TIMM_ANY_SIZE
from equipart.models.joined import Joined, joined_name
from equipart.models.weight_file import EXPORT_DESCRIPTION, public_name, public_origin
from equipart.storage.files import share_like_folder, write_json

FORMAT_VERSION = 1  # of encoder.json and of the ONNX metadata
_ONNX_OUTPUTS = ("features", "cluster", "score", "outlier_score", "is_outlier")
_TIMM_LOCATIONS = ("checkpoint_path", "cache_dir", "file", "url")  # options that say where the first weights lay
_TIMM_CREDITS = ("tag", "license", "origin_url", "paper_name", "paper_ids", "notes")


def write_encoder(encoder: Encoder, reading: dict[str, Any], folder: Path, training: str | None = None) -> None:
    """Each of several joined encoders is exported into a subfolder, named by its number.

    `training` says what a run did to the encoder, or to the last of several.
    """
    if isinstance(encoder.backbone, Joined):
        names = []
        for number, part in enumerate(encoder.backbone.parts):
            assert isinstance(part, Encoder)
            (folder / str(number)).mkdir()
            is_last = number == len(encoder.backbone.parts) - 1
            write_encoder(part, reading, folder / str(number), training if is_last else None)
            names.append(public_name(part.name))
        description = {"library": "joined", "name": joined_name(names), "options": {"widths": encoder.backbone.widths}}
    else:
        description = _write_network(encoder, folder)
    description |= {"preprocessing": asdict(encoder.preprocessing), "reading": reading}
    write_json(folder / EXPORT_DESCRIPTION, {"version": FORMAT_VERSION, **description})
    shutil.copyfile(Path(__file__).with_name("standalone.py"), folder / "load.py")
    write_card(encoder, description, training, folder)


def _write_network(encoder: Encoder, folder: Path) -> dict[str, Any]:
    """Return what `load.py` needs to know of it."""
    prefix, _, name = public_name(encoder.name).partition(":") if ":" in encoder.name else ("", "", encoder.name)
    if prefix == "hf":
        library = "transformers"
        options = _write_for_transformers(encoder, folder)
    elif prefix == "timm":
        library = "timm"
        name = encoder.options.get("architecture", name)
        options = _write_for_timm(encoder, folder)
    elif prefix or name == "tiny":  # No library has these, so the graph travels with the weights.
        library = "torch"
        options = {} if prefix else encoder.options  # A user's own may hold anything.
        _write_graph(encoder, folder)
    else:
        library = "torchvision"
        options = encoder.options
        _announce_changed_layers(name, options)

    weights_file = folder / "model.safetensors"
    if library != "transformers" and not weights_file.exists():
        weights = {key: tensor.contiguous() for key, tensor in encoder.backbone.state_dict().items()}
        weights_file.write_bytes(save(weights))
    for path in folder.glob("*.safetensors"):
        share_like_folder(path)
    return {"library": library, "name": name, "options": options, "initial_weights": public_origin(encoder.describe())}


def _announce_changed_layers(name: str, options: dict[str, Any]) -> None:
    """torchvision's constructors have no argument for these changes."""
    channels = options.get("in_chans", 3)
    if options.get("small_stem"):
        padding = options.get("stem_padding", 1)
        change = f"set conv1 = nn.Conv2d({channels}, 64, 3, padding={padding}, bias=False) and maxpool = nn.Identity()"
        say(f"this {name} has the small stem. To load its weights in torchvision, {change}, as load.py does")
    elif "in_chans" in options:
        change = f"give the first convolution {channels} input channels"
        say(f"this {name} is not for RGB. To load its weights in torchvision, {change}, as load.py does")


def write_onnx(model: ClusterModel, encoder: Encoder, names: Names, folder: Path) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError("--format onnx needs the extra 'onnx'. Install it with: pip install onnx onnxscript")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    if model.outliers is not None:  # This makes the sketch's matrix, which cannot be made while tracing.
        outlier_points(model, torch.ones(1, model.feature_dim))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # The exporter warns about torch's own code.
        warnings.filterwarnings("ignore", "While compiling, we found")  # And this one about that of transformers.
        program = torch.onnx.export(
            _Predictor(model, encoder, names).eval(),
            (_example_images(encoder),),
            input_names=["images"],
            output_names=_ONNX_OUTPUTS if model.outliers else _ONNX_OUTPUTS[:3],
            dynamic_shapes=({0: "rows"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Each node has a stack trace, with this machine's paths.
    program.model.metadata_props["version"] = str(FORMAT_VERSION)
    program.model.metadata_props["preprocessing"] = json.dumps(asdict(encoder.preprocessing))
    program.model.metadata_props["reading"] = json.dumps(model.reading)
    program.model.metadata_props["names"] = json.dumps(names)
    program.save(folder / "model.onnx")


class _Predictor(nn.Module):
    merged: Tensor  # [K]

    def __init__(self, model: ClusterModel, encoder: Encoder, names: Names) -> None:
        super().__init__()
        self.model = model
        self.encoder = encoder
        self.register_buffer("merged", torch.from_numpy(names.merged(len(model.centroids))))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Normalised images [B, C, H, W] -> features [B, D], and the other `_ONNX_OUTPUTS`, each [B]."""
        features = self.encoder(images)
        embeddings = self.model.embed(features)
        cosines = embeddings @ self.model.centroids.T
        clusters = cosines.argmax(1)
        if self.model.pins is not None:
            clusters = self.model.pins(embeddings, clusters)
        outputs = features, self.merged[clusters], cosines.gather(1, clusters[:, None])[:, 0]
        if (outliers := self.model.outliers) is None:
            return outputs
        outlier_scores = outliers.score_chunk(outlier_points(self.model, features), clusters)
        return *outputs, outlier_scores, outlier_scores > outliers.threshold


def _write_for_transformers(encoder: Encoder, folder: Path) -> dict[str, Any]:
    """Return the keyword arguments of the model's forward pass, and how its output is pooled."""
    backbone: Any = encoder.backbone
    backbone.save_pretrained(folder)
    preprocessing = encoder.preprocessing
    fraction = preprocessing.crop_fraction
    square = {"height": preprocessing.size, "width": preprocessing.size}
    processor = {
        "image_processor_type": "BitImageProcessor",  # the plain one: resize, crop and normalise
        "size": square if fraction is None else {"shortest_edge": int(preprocessing.size / fraction + 1e-6)},
        "do_center_crop": fraction is not None,
        "crop_size": square,
        "resample": int(Image.Resampling[preprocessing.interpolation.upper()]),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
        "do_convert_rgb": len(preprocessing.mean) == 3,
    }
    write_json(folder / "preprocessor_config.json", processor)
    return encoder.keywords | {"pooling": encoder.pooling}


def _write_for_timm(encoder: Encoder, folder: Path) -> dict[str, Any]:
    """Return the keyword arguments of `timm.create_model`."""
    import timm

    backbone: Any = encoder.backbone
    options = _without_locations({key: value for key, value in encoder.options.items() if key != "architecture"})
    if getattr(backbone, "dynamic_img_size", False):
        options = TIMM_ANY_SIZE | options
    preprocessing = encoder.preprocessing
    # timm credits a network to the weights that go by its name, whether or not it has loaded them.
    is_credited = encoder.origin == f"published for {encoder.name}" and "architecture" not in encoder.options
    config = {
        key: value
        for key, value in backbone.pretrained_cfg.items()
        if not key.startswith("test_") and (is_credited or key not in _TIMM_CREDITS)
    }
    backbone.pretrained_cfg = config | {
        "description": f"Exported by equipart. Initial weights: {public_origin(encoder.describe())}.",
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "interpolation": preprocessing.interpolation,
        "input_size": _example_images(encoder).shape[1:],
        "crop_pct": preprocessing.crop_fraction or 1.0,
        "crop_mode": "center" if preprocessing.crop_fraction else "squash",
    }
    timm.models.save_for_hf(backbone, str(folder), model_args=options, safe_serialization=True)
    written = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    written.get("model_args", {}).pop("num_classes", None)  # transformers passes its own, and timm reads the root's.
    write_json(folder / "config.json", written)
    return options


def _without_locations(options: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in options.items() if key not in _TIMM_LOCATIONS}
    return {key: _without_locations(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _write_graph(encoder: Encoder, folder: Path) -> None:
    any_batch_size = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(encoder.backbone, (_example_images(encoder),), dynamic_shapes=any_batch_size)
    for module in program.graph_module.modules():  # Branches and loops have graphs of their own.
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    archive = io.BytesIO()  # torch's own writer does not say that a disk is full.
    torch.export.save(program, archive)
    (folder / "model.pt2").write_bytes(archive.getvalue())


def _example_images(encoder: Encoder) -> Tensor:
    """[2, C, H, W]; with one image, tracing would fix the batch size."""
    preprocessing = encoder.preprocessing
    return torch.zeros(2, len(preprocessing.mean), preprocessing.size, preprocessing.size)
