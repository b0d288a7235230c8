"""What a run's folder keeps of its images: a record of which they are, and while it trains perhaps a cache.

With the record, a run neither resumes on other images nor answers for them once it is finished.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from equipart.clusters.inputs import Inputs
from equipart.common.console import warn
from equipart.distributed import on_rank0
from equipart.distributed.sources import load_source
from equipart.errors import InputError
from equipart.storage.result_folder import PRIVATE_FOLDER, ResultFolder
from equipart.storage.tensor_file import load_manifest, save_manifest
from equipart.training.config.settings import Settings
from equipart_data import DataError, Source
from equipart_data.gaps import align
from equipart_data.images import DecodedImages
from equipart_data.loading.cache import delete_caches
from equipart_data.manifest import Manifest, scores_digest

RECORD_FILE = "image_record.safetensors"

_CACHE_SIDE_IN_VIEWS = 4  # enough for a small crop
_MAX_CACHE_BYTES = 2**32


def check_images(
    run_dir: Path, summary: dict[str, Any], source: Source, *, allow_new: bool = False
) -> tuple[Source, Manifest | None]:
    """Refuse a `source` with other training images than the stored run's. Collective.

    Return it with each image at the index that it had, and the run's manifest unless that is lost.
    """
    stored = on_rank0(_read_image_record, run_dir)
    if stored is None and not summary.get("data"):
        warn(f"{run_dir} has no record of its images, so they cannot be checked")
        return source, None
    manifest = stored or Manifest(summary["data"]["images"], summary["data"]["fingerprint"])
    unreadable = summary.get("unreadable", {}).get("ids", [])  # These may have been mended.
    try:
        aligned, warnings = align(source, manifest, allow_new=allow_new)
        on_rank0(manifest.check_contents, aligned.splits["train"].images, exempt=unreadable)
    except DataError as error:
        raise InputError(f"{run_dir} was trained on other images: {error}, or use a new run_dir") from None
    for line in warnings:
        warn(line)
    return aligned, stored


def check_finished(run_dir: Path, summary: dict[str, Any], settings: Settings) -> None:
    """Its results must not pass for those of other images, but stay good if the images are gone. Collective."""
    try:
        source = load_source(settings.data)
    except (DataError, InputError) as error:
        warn(f"the run's images cannot be checked: {error}")
        return
    try:
        aligned, _ = check_images(run_dir, summary, source, allow_new=True)
    except InputError as error:
        raise InputError(f"{error}. It is finished: `equipart predict {run_dir} SOURCE` assigns other images") from None
    if "scored_data" in summary and summary["scored_data"] != digest_scored_data(Inputs.from_source(aligned)):
        warn(
            "the labels or the other splits have changed; its results are of the earlier ones, and `eval` scores these"
        )


def digest_scored_data(inputs: Inputs) -> str:
    """A hash of what results depend on besides the training images: the labels, and the other splits. Collective."""
    others = [images for split, images in inputs.images.items() if split != "train"]
    return on_rank0(scores_digest, others, inputs.labels)


def write_image_record(folder: ResultFolder, manifest: Manifest) -> None:
    with folder.write(RECORD_FILE) as partial:
        save_manifest(partial, manifest)


def _read_image_record(run_dir: Path) -> Manifest | None:
    try:
        return load_manifest(run_dir / RECORD_FILE)
    except InputError as error:
        if ResultFolder(run_dir).has_written(RECORD_FILE):
            warn(f"{error}, so the images are checked by their fingerprint alone")
        return None


def with_run_cache(source: Source, run_dir: Path, view_size: int, min_side: int) -> Source:
    """`train.cache_images`: a small network would otherwise spend most of its time decoding large photographs.

    The training images get a cache in `run_dir`, unless they have one, need none, or are too many. A teacher may
    need a `min_side`.
    """
    train = source.splits["train"]
    images = train.images
    side = max(_CACHE_SIDE_IN_VIEWS * view_size, min_side)
    is_too_large = len(images) * side**2 * images.channels > _MAX_CACHE_BYTES
    if not isinstance(images, DecodedImages) or images.cache or images.size or is_too_large:
        return source
    cached = replace(train, images=images.with_cache(run_dir / PRIVATE_FOLDER, side))
    return replace(source, splits=source.splits | {"train": cached})


def delete_run_cache(run_dir: Path) -> None:
    delete_caches(run_dir / PRIVATE_FOLDER)
