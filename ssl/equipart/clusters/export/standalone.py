"""Loads the encoder in this folder with torch, torchvision and the encoder's own library. It needs no equipart.

from load import load

encode, transform = load()
features = encode(transform(Image.open("photo.jpg"))[None])  # [1, D]

Images with bands or with more than 8 bits are given as arrays [H, W, C] of the file's values, as from tifffile.
"""

import contextlib
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image, ImageCms, ImageOps
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import transforms

Transform = Callable[[Image.Image | np.ndarray], Tensor]


def load(folder: str | Path = Path(__file__).parent) -> tuple[nn.Module, Transform]:
    """Return the network, from images [B, C, H, W] to features [B, D], and the transform for one image."""
    folder = Path(folder)
    description = _describe(folder)
    return _network(folder, description), _transform(description["reading"], **description["preprocessing"])


class Pooled(nn.Module):
    """One vector for each image from a transformers model: its pooled output, class token or mean over positions."""

    def __init__(self, model: nn.Module, pooling: str, **keywords: Any) -> None:
        super().__init__()
        self.model = model
        self.pooling = pooling
        self.keywords = keywords

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images, **self.keywords)
        pooled: Tensor | None = getattr(output, "pooler_output", None)
        if self.pooling == "pooler" and pooled is not None:
            return pooled.flatten(1)
        hidden: Tensor = output.last_hidden_state
        if self.pooling == "two_depths":
            inner = output.hidden_states[2 * len(output.hidden_states) // 3]
            return _end_to_end([hidden[:, 0], inner[:, 1:].mean(1)])
        if hidden.ndim == 3 and hasattr(getattr(self.model, "embeddings", None), "cls_token"):
            return hidden[:, 0]
        return hidden.mean(1 if hidden.ndim == 3 else (2, 3))


class Together(nn.Module):
    """The features of the encoders in the numbered subfolders, end to end. Each has its own size and normalisation."""

    def __init__(self, folder: Path, preprocessing: dict[str, Any], widths: list[list[int]]) -> None:
        super().__init__()
        folders = [folder / str(number) for number in range(len(widths))]
        self.parts = nn.ModuleList(_network(each, _describe(each)) for each in folders)
        self.expected = [_describe(each)["preprocessing"] for each in folders]
        self.given = preprocessing
        self.widths = widths

    def forward(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([self.given["mean"], self.given["std"]])[..., None, None]
        spaces: list[Tensor] = []
        for part, expected, widths in zip(self.parts, self.expected, self.widths, strict=True):
            pixels = F.interpolate(images * std + mean, expected["size"], mode="bilinear", antialias=True)
            if len(expected["mean"]) < len(mean):
                pixels = pixels.mean(1, keepdim=True)
            spaces += part(transforms.Normalize(expected["mean"], expected["std"])(pixels)).split(widths, dim=1)
        return _end_to_end(spaces)


def _end_to_end(spaces: list[Tensor]) -> Tensor:
    """The first has length 1, and the others 1/2."""
    return torch.cat([F.normalize(spaces[0]), *(F.normalize(each) / 2 for each in spaces[1:])], dim=1)


def _describe(folder: Path) -> dict[str, Any]:
    description: dict[str, Any] = json.loads((folder / "encoder.json").read_text(encoding="utf-8"))
    return description


def _network(folder: Path, description: dict[str, Any]) -> nn.Module:
    library = description["library"]
    name = description["name"]
    options = description["options"]
    if library == "joined":
        return Together(folder, description["preprocessing"], **options)
    if library == "torch":
        return torch.export.load(folder / "model.pt2").module()
    if library == "transformers":
        import transformers

        return Pooled(transformers.AutoModel.from_pretrained(folder), **options).eval()
    if library == "timm":
        import timm

        model = timm.create_model(name, num_classes=0, **options)
    else:
        small_stem = options.pop("small_stem", False)
        padding = options.pop("stem_padding", 1)
        channels = options.pop("in_chans", None)
        if name in ("googlenet", "inception_v3"):
            options |= {"aux_logits": False, "init_weights": False}
        model = torchvision.models.get_model(name, **options)
        classifier = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]
        model.set_submodule(classifier, nn.Identity())
        if small_stem:
            model.conv1 = nn.Conv2d(3, model.conv1.out_channels, 3, padding=padding, bias=False)
            model.maxpool = nn.Identity()
        if channels:
            first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
            first.weight = nn.Parameter(torch.empty(first.out_channels, channels, *first.kernel_size))
            first.in_channels = channels
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.eval()


def _transform(
    reading: dict[str, Any],
    size: int,
    mean: list[float],
    std: list[float],
    crop_fraction: float | None,
    interpolation: str,
) -> Transform:
    resized = (size, size) if crop_fraction is None else int(size / crop_fraction + 1e-6)
    resize = transforms.Resize(resized, transforms.InterpolationMode(interpolation))
    crop = transforms.Compose([resize, transforms.CenterCrop(size)])
    normalize = transforms.Normalize(mean, std)

    def transform(picture: Image.Image | np.ndarray) -> Tensor:
        if isinstance(picture, Image.Image):
            is_deep = re.search(";16[BLN]", str(getattr(picture, "tile", "")))
            if is_deep and picture.mode in ("RGB", "RGBA") and reading.get("value_range"):
                raise ValueError("Pillow keeps 8 of this file's 16 bits; give an array [H, W, C] of its values")
            picture = ImageOps.exif_transpose(picture)
            if "bands" not in reading and not picture.mode.startswith(("I", "F")):
                picture = _as_shown(picture, reading)
        pixels = crop(_scaled_bands(np.atleast_3d(np.asarray(picture)), reading)).clamp(0, 1)
        if len(mean) < len(pixels):
            pixels = transforms.Grayscale()(pixels)
        return normalize(pixels.expand(len(mean), -1, -1))

    return transform


def _as_shown(picture: Image.Image, reading: dict[str, Any]) -> Image.Image:
    """Opaque, and in sRGB or grey."""
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:
        layer = picture.convert("RGBA")
        picture = Image.alpha_composite(Image.new("RGBA", layer.size, _background(layer, reading)), layer)
    if picture.mode != "CMYK":
        picture = picture.convert("RGB")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # A damaged profile, or one for grey, is ignored.
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture.convert("L" if reading.get("channels") == 1 else "RGB")


def _background(layer: Image.Image, reading: dict[str, Any]) -> str:
    """For "auto": white, or grey if most of the figure in the RGBA `layer`, and most of its outline, is white."""
    colour: str = reading.get("background", "white")
    if colour != "auto":
        return colour
    pixels = np.asarray(layer.resize((min(layer.width, 256), min(layer.height, 256)), Image.Resampling.NEAREST))
    is_figure = pixels[..., 3] > pixels[..., 3].max() // 2
    is_light = pixels[..., :3].min(axis=2) >= 224
    padded = np.pad(is_figure, 1, mode="edge")
    is_outline = is_figure & ~(padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2])
    vanishes = is_outline.any() and is_light[is_figure].mean() > 0.5 and is_light[is_outline].mean() > 0.5
    return "#808080" if vanishes else "white"


def _scaled_bands(values: np.ndarray, reading: dict[str, Any]) -> Tensor:
    """The bands that the encoder takes of `values` [H, W, C], as [C', H, W] from 0 for black to 1 for white."""
    ranges = _value_ranges(values, reading.get("value_range"))
    black, white, exponent = np.array([[*levels, 1][:3] for levels in ranges], np.float64).T
    scaled = np.rint(255 * np.nan_to_num((values - black) / (white - black)).clip(0, 1) ** exponent) / 255
    bands = reading.get("bands", [0, 1, 2] if values.shape[2] >= 3 else [0])
    return torch.from_numpy(scaled[..., bands]).permute(2, 0, 1).float()


def _value_ranges(values: np.ndarray, stored: Any) -> Any:
    """Black, white and maybe an exponent, for each band of `values` [H, W, C] or once for all."""
    if values.dtype == np.uint8:
        return [[0, 255]]
    if stored == "image":
        return [[np.nanmin(values), np.nanmax(values)]]
    if isinstance(stored, list):
        return [stored]
    kind = f"{values.dtype.name}x{values.shape[2]}"
    if isinstance(stored, dict):
        other_types = ("int", "uint") if values.dtype.kind == "f" else ("float",)
        alike = [name for name in stored if len(stored[name]) == values.shape[2] and not name.startswith(other_types)]
        if kind in alike or len(alike) == 1:
            return stored[kind if kind in alike else alike[0]]
    elif stored is None and values.dtype == np.uint16:
        return [[0, 65535]]
    for white in (1, 255):  # an ordinary picture, with the overshoot that resizing leaves
        if values.dtype.kind == "f" and -0.1 * white <= np.nanmin(values) and np.nanmax(values) <= max(2, 1.1 * white):
            return [[0, white]]
    raise ValueError(f"no range is stored for {kind} images; scale them to uint8")
