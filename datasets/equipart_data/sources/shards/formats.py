"""Lists and reads a shard of any format. Its suffix says which."""

from collections.abc import Callable, Sequence

from equipart_data.errors import MissingExtraError, RefusalError, describe
from equipart_data.loading.blocks import Fetched
from equipart_data.sources.folder import ARCHIVE_SUFFIXES
from equipart_data.sources.shards.listing import WHOLE_SHARD, Listing, Members, Wanted, describe_damage, is_damage
from equipart_data.sources.shards.parquet import list_parquet, read_parquet
from equipart_data.sources.shards.storage import AccessError, Storage, StoredFile
from equipart_data.sources.shards.tar import list_tar, read_compressed_tar
from equipart_data.sources.shards.zip import list_zip, read_zip

SHARD_SUFFIXES = (*ARCHIVE_SUFFIXES, ".parquet")


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def tar_beside(name: str) -> str | None:
    """The tar file that a Parquet file may describe, as img2dataset writes one beside each."""
    return f"{name.rpartition('.')[0]}.tar" if is_parquet(name) else None


def list_shard(storage: Storage, shard: StoredFile, wanted: Wanted, count: Callable[[int], None]) -> Listing:
    """Damage and refusals are reported in the listing. Raises if the shard cannot be reached.

    This runs in a worker, which cannot show progress, so it tells `count` how many images it has found.
    """
    try:
        if is_parquet(shard.name):
            return list_parquet(storage, shard, wanted.image_column)
        list_archive = list_zip if shard.name.lower().endswith(".zip") else list_tar
        return list_archive(storage, shard, Members(storage.location(shard.name), wanted, count))
    except RefusalError as error:
        return Listing(refusal=str(error))
    except Exception as error:
        if not is_damage(error):
            raise
        return Listing(skipped=[(WHOLE_SHARD, describe_damage(error) if shard.size else "empty file")])


def read_shard(
    storage: Storage, shard: StoredFile, locations: Sequence[Sequence[int]], wanted: Wanted, *, is_packed: bool
) -> list[Fetched]:
    """The files at the `locations` of the shard's listing. A failure costs these images alone."""
    name = shard.name.lower()
    try:
        if name.endswith(".zip"):
            return read_zip(storage, shard, locations)
        pairs = [location[:2] for location in locations]
        if is_parquet(name):
            return read_parquet(storage, shard, pairs, wanted.image_column)
        if is_packed:
            return read_compressed_tar(storage, shard, pairs)
        return list(storage.read_ranges(shard.name, pairs))
    except (MissingExtraError, AccessError):
        raise
    except Exception as error:
        return [describe_damage(error) if is_damage(error) else describe_unreachable(error)] * len(locations)


def describe_unreachable(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "file not found"
    return getattr(error, "strerror", None) or describe(error)
