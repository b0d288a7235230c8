"""Loads the encoder in this folder with torch, torchvision and the encoder's own library. It needs no equipart.

from load import load

encode, transform = load()
features = encode(transform(Image.open("photo.jpg"))[None])  # [1, dim]
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import transforms


def load(folder: str | Path = Path(__file__).parent) -> tuple[nn.Module, Callable[[Image.Image], Tensor]]:
    """The network, from images [rows, channels, size, size] to features [rows, dim], and what prepares one image."""
    folder = Path(folder)
    description = json.loads((folder / "encoder.json").read_text(encoding="utf-8"))
    return _network(folder, description), _transform(**description["preprocessing"])


class Pooled(nn.Module):
    """One vector for each image from a transformers model: its class token, or else the mean over all places."""

    def __init__(self, model: nn.Module, keywords: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, images: Tensor) -> Tensor:
        hidden: Tensor = self.model(images, **self.keywords).last_hidden_state
        if hidden.ndim == 3 and hasattr(getattr(self.model, "embeddings", None), "cls_token"):
            return hidden[:, 0]
        return hidden.mean(1 if hidden.ndim == 3 else (2, 3))


def _network(folder: Path, description: dict[str, Any]) -> nn.Module:
    library, name, options = description["library"], description["name"], description["options"]
    if library == "torch":
        return torch.export.load(folder / "model.pt2").module()
    if library == "transformers":
        import transformers

        return Pooled(transformers.AutoModel.from_pretrained(folder), options).eval()
    if library == "timm":
        import timm

        model = timm.create_model(name, num_classes=0, **options)
    else:
        small_stem = options.pop("small_stem", False)
        model = torchvision.models.get_model(name, **options)
        classifier = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]
        model.set_submodule(classifier, nn.Identity())
        if small_stem:
            model.conv1, model.maxpool = nn.Conv2d(3, model.conv1.out_channels, 3, padding=1, bias=False), nn.Identity()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.eval()


def _transform(
    size: int, mean: list[float], std: list[float], crop_fraction: float, interpolation: str
) -> Callable[[Image.Image], Tensor]:
    steps = transforms.Compose(
        [
            transforms.Resize(int(size / crop_fraction + 1e-6), transforms.InterpolationMode(interpolation)),
            transforms.CenterCrop(size),
            transforms.ToTensor(),
            transforms.Normalize(mean, std),
        ]
    )
    return lambda picture: steps(ImageOps.exif_transpose(picture).convert("RGB" if len(mean) == 3 else "L"))
