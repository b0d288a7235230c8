"""New images under a finished model: they are read as its own were, and the user learns which that spoils."""

from pathlib import Path

import numpy as np

from equipart.clusters.folder.tables import write_skipped
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import reading_for_model  # noqa: F401 MOVED
from equipart.common.console import say, warn
from equipart.distributed import generalized_all_gather, get_rank, get_world_size, share
from equipart.storage.staging import staged
from equipart_data.decoding.spreads import Misfits, survey
from equipart_data.images import DecodedImages


def find_misfits(inputs: Inputs) -> Misfits:
    """Check every image against the range that it is read with, and warn. Collective."""
    mine = []
    for images in inputs.images.values() if inputs.matrix is None else ():
        if isinstance(images, DecodedImages) and images.decoder.value_range not in (None, "source", "image"):
            indices = np.arange(len(images))[share(len(images), get_rank(), get_world_size())]
            mine.append(Misfits.among(survey(images, indices.tolist(), images.decoder), images.decoder.value_range))
    misfits = Misfits()
    for parts in zip(*generalized_all_gather(mine), strict=True):
        for part in parts:
            misfits.clipped.extend(part.clipped)
            misfits.flat.extend(part.flat)
    for line in misfits.describe(f"of the {len(inputs):,} images"):
        warn(line)
    return misfits


def write_misfits(path: Path, misfits: Misfits) -> None:
    """The table `id,reason`, if there are any. One that an earlier call left is renewed, even if to nothing."""
    rows = [(name, "clipped by the value range") for name in misfits.clipped]
    rows += [(name, "left without contrast by the value range") for name in misfits.flat]
    if rows or path.exists():
        with staged(path.parent, f".{path.name}.staging") as staging:
            write_skipped(staging / path.name, rows)
    if rows:
        say(f"{len(rows):,} of them do not fit the value range: {path}")
