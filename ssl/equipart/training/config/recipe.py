"""Applies the preset's settings for the chosen method and encoder to a composed config.

A preset file holds a whole recipe. Hydra applies its plain settings, this module its `by_method` section, and
`fit_to_data.py` its `fit` section. None of them changes a pinned key: one set by the user, an experiment or a data set.
"""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from equipart.common.nested import flatten
from equipart.errors import InputError
from equipart.training.config.request import Request, Sources, shipped_values

_FINETUNE = "finetune"  # the preset, and the views, for a pretrained encoder
_TRANSFORMER = re.compile(r"vit|deit|beit|swin|dino|eva0?2?_|cait|xcit", re.IGNORECASE)
# With no other keys, an encoder has the shapes of its published weights.
_PUBLISHED_ENCODER_KEYS = {"name", "pretrained", "weights", "small_stem", "drop_path_rate", "pixel_mean", "pixel_std"}
# The keys that keep an encoder near its first weights, each with the value that does not.
_KEEPING_KEYS = {
    "optim.frozen_fraction": 0,
    "optim.frozen_batch_norm": False,
    "optim.encoder_lr_factor": 1,
    "method.head_warmup_epochs": 0,
}
# The keys that each rule under `fit` may change.
_KEYS_BY_FIT_RULE = {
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
    """Update `config` in place. Removes `by_method`, and adds `fit.keys`: the keys still to be fitted to the data."""
    plain: Any = OmegaConf.to_container(config)
    encoder = plain["encoder"] if isinstance(plain.get("encoder"), dict) else {}
    if _takes_published_weights(encoder, sources) and not plain.get("init_from"):
        config.encoder.pretrained = encoder["pretrained"] = True
    composed = flatten(plain)
    recipe = dict(composed)
    pinned = _pinned_keys(sources)
    if is_pretrained(encoder) and sources.choices["preset"] != _FINETUNE:
        recipe = _finetune_recipe(composed, pinned, keep_views="views" in sources.asked_groups)
    recipe |= _select_prefix(f"by_method.{sources.base_method}.", recipe)
    recipe |= _optimizer_defaults(recipe, composed, pinned, encoder)
    recipe |= {key: value for key, value in composed.items() if key.startswith("fit.") and key in pinned}

    unpinned = [key for key in composed if key not in pinned and not key.startswith(("by_method.", "fit."))]
    for key in unpinned:
        if recipe[key] != composed[key]:
            OmegaConf.update(config, key, recipe[key], merge=False)
    rules = _select_prefix("fit.", recipe)
    fit_pattern = "|".join(pattern for rule, pattern in _KEYS_BY_FIT_RULE.items() if rules.get(rule) is not None)
    with open_dict(config):
        config.pop("by_method", None)
        config.pop("fit", None)
        if rules:
            config.fit = rules | {"keys": [key for key in unpinned if re.fullmatch(fit_pattern, key)]}


def check_weights_to_keep(request: Request) -> None:
    """Refuse a new run whose recipe would freeze or slow an encoder that has random weights."""
    config = request.config
    values = flatten(config)
    keeping = [key for key, neutral in _KEEPING_KEYS.items() if values.get(key, neutral) != neutral]
    is_meant = set(keeping) <= request.keys or "optim.frozen_fraction" in request.keys.intersection(keeping)
    if is_meant or is_pretrained(config["encoder"]) or config.get("init_from"):
        return
    encoder = config["encoder"]
    own = ", or if the class loads its own, type optim.frozen_fraction=0.5" if "_target_" in encoder else ""
    raise InputError(
        f"this recipe fine-tunes, and the encoder {encoder.get('_target_') or encoder.get('name')} has random weights: "
        f"add encoder.weights=PATH, or choose a published encoder such as encoder=resnet50{own}. "
        "To train it from scratch, type data= in place of the experiment or preset"
    )


def _takes_published_weights(encoder: dict[str, Any], sources: Sources) -> bool:
    """Whether fine-tuning was chosen, with an encoder that has published weights and was told nothing about them."""
    if "pretrained" not in encoder or not encoder.keys() <= _PUBLISHED_ENCODER_KEYS:
        return False
    is_chosen = any(file.group in ("experiment", "preset") and file.name == _FINETUNE for file in sources.files)
    is_told = "encoder.pretrained" in sources.asked_keys or encoder.get("weights")
    return is_chosen and not is_told


def _pinned_keys(sources: Sources) -> set[str]:
    """The keys that the recipe must leave as they are."""
    pinned = set(sources.asked_keys)
    method_files = [file for file in sources.files if file.group == "method"]
    for file in sources.files:
        is_variant = file in method_files[1:]
        is_chosen_views = file.group == "views" and "views" in sources.asked_groups
        if file.group in ("experiment", "data", "optim") or is_variant or is_chosen_views:
            pinned |= file.values.keys()
    return pinned


def _finetune_recipe(composed: dict[str, Any], pinned: set[str], *, keep_views: bool) -> dict[str, Any]:
    """A pretrained encoder gets the preset for fine-tuning in place of the one that the data has selected."""
    recipe = {key: value for key, value in composed.items() if not key.startswith(("by_method.", "fit."))}
    # The digits' preset, which has no `fit` section, keeps its views: those for photographs would flip the digits.
    if _select_prefix("fit.", composed) and not keep_views:
        recipe |= shipped_values("views", _FINETUNE)
        if not any(key.startswith("views.small.") for key in pinned):
            recipe["views.small.count"] = 0
    return recipe | shipped_values("preset", _FINETUNE)


def _optimizer_defaults(
    recipe: dict[str, Any], composed: dict[str, Any], pinned: set[str], encoder: dict[str, Any]
) -> dict[str, Any]:
    """Learning rates are tuned per optimiser, so one that is not the recipe's gets those of its `conf/optim/` file."""
    name = recipe.get("optim.name")
    if "optim.name" in pinned:
        name = composed.get("optim.name")
    elif composed.get("optim._target_") or (name in ("lars", "sgd") and is_transformer(encoder)):
        name = "adamw"
    if name == recipe.get("optim.name"):
        return {}
    return shipped_values("optim", str(name))


def _select_prefix(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    """The entries whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
