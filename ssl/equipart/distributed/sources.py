"""Opening one data set on all ranks."""

import pickle
from collections.abc import Callable

from equipart.common.console import say
from equipart.distributed import broadcast_object, generalized_all_gather, get_world_size, on_rank0
from equipart.errors import InputError
from equipart_data import DataError, FileImages, Source
from equipart_data.sources.shards.images import ShardImages


def load_source(load: Callable[[], Source]) -> Source:
    """Call `load` on rank 0 first, so that only it scans, indexes or downloads. Collective.

    The other ranks are sent its list of files or shards. Any other kind of source they load themselves, after it.
    """
    source: Source | None = None

    def load_first() -> bool:
        nonlocal source
        source = load()
        if not isinstance(source, Source):
            raise InputError(f"data._target_ must return an equipart_data.Source, not a {type(source).__name__}")
        for note in source.notes:
            say(note)
        return isinstance(source.splits["train"].images, FileImages | ShardImages)

    is_a_list = on_rank0(load_first)
    return _broadcast_source(source) if is_a_list and get_world_size() > 1 else source or load()


def _broadcast_source(source: Source | None) -> Source:
    """Unpickling shards reads their index, which may fail or differ on one rank. Then all ranks raise."""
    packed = broadcast_object(b"" if source is None else pickle.dumps(source))
    error = None
    fingerprints = []
    try:
        source = source or pickle.loads(packed)
        assert source is not None
        splits = [split.images for split in source.splits.values()]
        fingerprints = [images.fingerprint() for images in splits if isinstance(images, ShardImages)]
    except DataError as failure:
        error = str(failure)
    outcomes = generalized_all_gather((error, fingerprints))
    for rank, (their_error, their_fingerprints) in enumerate(outcomes):
        if their_error is not None:
            raise InputError(f"rank {rank}: {their_error}")
        if their_fingerprints != outcomes[0][1]:
            raise InputError(f"rank {rank} finds other images in the shards than rank 0; do all see the same files?")
    assert source is not None
    return source
