"""Whether a run shuffles all its images, or blocks of them."""

from dataclasses import replace
from typing import Any

from equipart.common.console import warn
from equipart.common.schema import TrainSettings
from equipart_data import Blocks, Images
from equipart_data.loading.fetching import FetchedImages


def resolve_shuffle(train: dict[str, Any], images: Images, *, is_resumed: bool) -> None:
    """Write what follows from the storage into the config's section `train`. An `auto` that stays means `all`."""
    shuffle = train.get("shuffle", "auto")
    if isinstance(images, FetchedImages) and images.needs_block_order:
        # A run that has moved from a disk to an object store keeps its order.
        if shuffle == "auto" and (images.is_packed or not is_resumed):
            train["shuffle"] = "blocks"
        elif shuffle != "blocks":
            cost = "decoding a whole block" if images.is_packed else "a request"
            warn(f"in this order each image costs {cost}; train.shuffle=blocks is faster")
    if train.get("shuffle") == "blocks" and train.get("shuffle_window") is None:
        train["shuffle_window"] = images.blocks().window


def shuffled_blocks(options: TrainSettings, images: Images) -> Blocks | None:
    if options.shuffle != "blocks":
        return None
    blocks = images.blocks()
    return replace(blocks, window=options.shuffle_window or blocks.window)
