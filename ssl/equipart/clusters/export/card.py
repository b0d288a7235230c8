"""The README.md of an export: a model card, as the Hugging Face hub shows it."""

from pathlib import Path
from typing import Any

from equipart.models import Encoder
from equipart.models.joined import Joined
from equipart.models.weight_file import public_name, public_origin
from equipart.storage.records import CONFIG_FILE, read_config, read_summary

_CARD = """\
---
{library}pipeline_tag: image-feature-extraction
tags:
- equipart
---

# Image encoder {name}

{facts}

Weights that began as someone else's, or learnt from them, may fall under their licence.

```python
from load import load  # in this folder; it needs no equipart
from PIL import Image

encode, transform = load()
features = encode(transform(Image.open("photo.jpg"))[None])  # [1, {dim}]
```
"""


def describe_training(folder: Path) -> str | None:
    """What the run in `folder` did. None for the output of `cluster`, which trains nothing."""
    step = read_summary(folder, strict=False).get("step")
    if not isinstance(step, int) or not (folder / CONFIG_FILE).is_file():
        return None
    settings = read_config(folder).get("method", {})
    method = _as_text(str(settings.get("_target_")).rpartition(".")[2])
    if isinstance(teacher := settings.get("teacher"), str):
        method += f" from the teacher {_as_text(public_name(teacher))}"
    return f"{step:,} step(s) of {method}, with equipart"


def write_card(encoder: Encoder, description: dict[str, Any], training: str | None, folder: Path) -> None:
    """`description` is that of `encoder.json`."""
    if isinstance(encoder.backbone, Joined):
        parts = enumerate(encoder.backbone.encoders)
        facts = {f"[Part {n}]({n}/README.md)": _describe_part(part) for n, part in parts}
    else:
        facts = {"Initial weights": _as_text(description["initial_weights"])}
    if training:
        facts["Then trained" + ", the last part alone" * isinstance(encoder.backbone, Joined)] = training
    expected = encoder.preprocessing
    view = f"a centre crop of {expected.crop_fraction:g}" if expected.crop_fraction else "the whole image, squashed"
    colours = f"mean {[round(each, 4) for each in expected.mean]}, std {[round(each, 4) for each in expected.std]}"
    facts["Input"] = f"{expected.size} x {expected.size} pixels ({view}), from 0 to 1, normalised with {colours}"
    facts["Output"] = f"{encoder.dim} features, from {sum(each.numel() for each in encoder.parameters()):,} parameters"
    library = description["library"]
    card = _CARD.format(
        library=f"library_name: {library}\n" if library in ("timm", "transformers") else "",
        name=_as_text(description["name"]),
        facts="\n".join(f"- {key}: {value}" for key, value in facts.items()),
        dim=encoder.dim,
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _describe_part(part: Encoder) -> str:
    return f"{_as_text(public_name(part.name))}, with the initial weights {_as_text(public_origin(part.describe()))}"


def _as_text(text: str) -> str:
    """A code span, within which no name of a user's is markup."""
    return "`" + "".join(each if each.isprintable() and each != "`" else "?" for each in text) + "`"
