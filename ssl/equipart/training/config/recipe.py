"""Completing a composed config from its preset, for the method and the encoder that were chosen.

A preset's file is a whole recipe. Hydra applies its plain settings, this module its `by_method` section, and
`fitting.py` its `fit` section. None of them touches a key that the user, an experiment or a data set has set.
"""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from equipart.run_files import flatten
from equipart.training.request import Sources, shipped_values

_PRETRAINED = "finetune"  # the preset, and the views, for an encoder that starts from weights
_TRANSFORMER = re.compile(r"vit|deit|beit|swin|dino|eva0?2?_|cait|xcit", re.IGNORECASE)
# The keys that each rule under `fit` may change.
_FITTED = {
    "view_size": r"views\.\w+\.(size|blur_sigma)",
    "steps_per_epoch": r"train\.batch_size",
    "images_per_prototype": r"method\.prototypes",
    "images": r"train\.epochs|(optim|method)\.\w+_epochs?",
    "rate_with_batch_norm": r"optim\.encoder_lr_factor",
}


def is_transformer(encoder: dict[str, Any]) -> bool:
    return bool(_TRANSFORMER.search(str(encoder.get("name"))))


def is_pretrained(encoder: dict[str, Any]) -> bool:
    return bool(encoder.get("pretrained") or encoder.get("weights"))


def apply_recipe(config: DictConfig, sources: Sources) -> None:
    """Change `config` in place. It loses `by_method`, and `fit` gains the `keys` that the data may still change."""
    plain: Any = OmegaConf.to_container(config)
    composed = flatten(plain)
    encoder = plain["encoder"] if isinstance(plain.get("encoder"), dict) else {}
    recipe = dict(composed)
    pinned = _pinned_keys(sources)
    if is_pretrained(encoder) and sources.choices["preset"] != _PRETRAINED:
        recipe = _for_pretrained(composed, pinned, keep_views="views" in sources.asked_groups)
    recipe |= _method_section(recipe, sources)
    recipe |= _other_optimizer(recipe, composed, pinned, encoder)
    recipe |= {key: value for key, value in composed.items() if key.startswith("fit.") and key in pinned}

    open_keys = [key for key in composed if key not in pinned and not key.startswith(("by_method.", "fit."))]
    for key in open_keys:
        if recipe[key] != composed[key]:
            OmegaConf.update(config, key, recipe[key], merge=False)
    rules = _under("fit.", recipe)
    fitted = "|".join(pattern for rule, pattern in _FITTED.items() if rules.get(rule) is not None)
    with open_dict(config):
        config.pop("by_method", None)
        config.pop("fit", None)
        if rules:
            config.fit = rules | {"keys": [key for key in open_keys if re.fullmatch(fitted, key)]}


def _pinned_keys(sources: Sources) -> set[str]:
    pinned = set(sources.asked_keys)
    method_files = [file for file in sources.files if file.group == "method"]
    for file in sources.files:
        is_variant = file in method_files[1:]
        is_asked_views = file.group == "views" and "views" in sources.asked_groups
        if file.group in ("experiment", "data", "optim", "tuned") or is_variant or is_asked_views:
            pinned |= file.values.keys()
    return pinned


def _for_pretrained(composed: dict[str, Any], pinned: set[str], *, keep_views: bool) -> dict[str, Any]:
    recipe = {key: value for key, value in composed.items() if not key.startswith(("by_method.", "fit."))}
    # The digits' views, whose preset fits nothing, stay: those for photographs would mirror them.
    if _under("fit.", composed) and not keep_views:
        recipe |= shipped_values("views", _PRETRAINED)
        if not any(key.startswith("views.small.") for key in pinned):
            recipe["views.small.count"] = 0
    return recipe | shipped_values("preset", _PRETRAINED)


def _method_section(recipe: dict[str, Any], sources: Sources) -> dict[str, Any]:
    method = sources.base_method
    if "tuned" in sources.typed_groups:  # tuned=PRESET/METHOD borrows another section.
        preset, _, method = str(sources.choices["tuned"]).partition("/")
        recipe = shipped_values("preset", preset)
    return _under(f"by_method.{method}.", recipe)


def _other_optimizer(
    recipe: dict[str, Any], composed: dict[str, Any], pinned: set[str], encoder: dict[str, Any]
) -> dict[str, Any]:
    """Rates belong to their optimiser, so any but the recipe's own takes those of its file in `conf/optim/`."""
    name = recipe.get("optim.name")
    if "optim.name" in pinned:
        name = composed.get("optim.name")
    elif name in ("lars", "sgd") and is_transformer(encoder):
        name = "adamw"
    return {} if name == recipe.get("optim.name") else shipped_values("optim", str(name))


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
