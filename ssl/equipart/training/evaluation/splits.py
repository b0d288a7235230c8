"""Which split is scored."""

from dataclasses import replace

from equipart.clusters.inputs import Inputs
from equipart.errors import InputError
from equipart_data.sources.source import split_name


def with_scored_split(inputs: Inputs, wanted: str | None, setting: str) -> Inputs:
    """`wanted` is a split's name, "auto" to prefer the validation split, or None to prefer the test split.

    `setting` is where the user typed it.
    """
    if wanted is None:
        return inputs
    if wanted == "auto":
        return replace(inputs, chosen_split="val" if inputs.has_labels("val") else None)
    name = wanted if wanted in inputs.splits else split_name(wanted) or wanted
    if name == "val" and _is_renamed_validation(inputs):
        name = "test"
    if not inputs.has_labels(name):
        labelled = ", ".join(filter(inputs.has_labels, inputs.splits)) or "none"
        raise InputError(f"{setting}{wanted}: the data has no such split with labels; it has {labelled}")
    return replace(inputs, chosen_split=name)


def _is_renamed_validation(inputs: Inputs) -> bool:
    """A source without a test split calls its validation split so, but the ids still tell."""
    if "val" in inputs.splits or "test" not in inputs.splits:
        return False
    first_id = inputs.ids[inputs.splits["test"].start]
    return split_name(first_id.split("/")[0]) == "val"
