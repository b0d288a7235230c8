import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler as TorchSampler

from equipart_data import Blocks, DataError, DistributedSampler, epoch_batches


@given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 9), st.booleans())
def test_ranks_stride_the_order_that_batches_are_cut_from(size, ranks, batch_size, drop_last):
    batches = epoch_batches(size, batch_size, seed=7, epoch=2)
    order = [index for batch in batches for index in batch.tolist()]
    assert sorted(order) == list(range(size))
    assert all(len(batch) == batch_size and batch.dtype == np.int64 for batch in batches[:-1])
    assert len(epoch_batches(size, batch_size, seed=7, epoch=2, drop_last=True)) == size // batch_size
    for rank in range(ranks):
        sampler = DistributedSampler(range(size), ranks, rank, seed=7, drop_last=drop_last)
        sampler.set_epoch(2)
        assert list(sampler) == order[rank::ranks][: size // ranks if drop_last else None]
        assert len(sampler) == len(list(sampler))


def test_without_shuffling_it_is_torchs_without_the_padding():
    ours, theirs = (list(kind(range(9), 2, 1, shuffle=False)) for kind in (DistributedSampler, TorchSampler))
    assert theirs == [*ours, 0]


def test_each_seed_and_epoch_has_its_own_order():
    orders = [epoch_batches(500, 500, seed=seed, epoch=epoch)[0] for seed in range(3) for epoch in range(3)]
    np.testing.assert_allclose(np.corrcoef([np.arange(500), *orders]), np.eye(10), atol=0.2)


def indices_of_this_rank():
    return list(DistributedSampler(range(2)))


def test_rank_and_size_come_from_the_process_group(ranks):
    first, second = indices_of_this_rank()
    assert ranks(3).run(indices_of_this_rank) == [[first], [second], []]


@pytest.mark.parametrize("arguments", [(2, 2), (2, -1), (0, 0), (2, None)])
def test_an_impossible_rank_is_refused(arguments):
    with pytest.raises(DataError, match="rank must"):
        DistributedSampler(range(4), *arguments)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 20), st.integers(1, 9))
def test_the_block_order_has_each_image_once_and_keeps_to_its_window(sizes, window, batch_size):
    blocks = Blocks(np.cumsum([0, *sizes]), window)
    batches = epoch_batches(sum(sizes), batch_size, seed=1, epoch=2, blocks=blocks)
    assert sorted(np.concatenate(batches)) == list(range(sum(sizes)))

    numbers = np.repeat(range(len(sizes)), sizes)[
        np.concatenate(epoch_batches(sum(sizes), 1, seed=1, epoch=2, blocks=blocks))
    ]
    assert max(len(set(numbers[:step]) & set(numbers[step:])) for step in range(sum(sizes))) <= window


def test_the_block_order_mixes_its_window_and_gives_each_rank_its_own_blocks():
    blocks = Blocks(np.arange(0, 100_001, 100))
    first, other_epoch, other_seed = (
        np.array(epoch_batches(100_000, 500, seed=seed, epoch=epoch, blocks=blocks))
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    )
    assert np.array_equal(first, epoch_batches(100_000, 500, seed=0, epoch=0, blocks=blocks))
    assert all(len(np.intersect1d(first[0], other[0])) < 25 for other in (other_epoch, other_seed))
    assert min(len(np.unique(batch // 100)) for batch in first) > 50
    reads = sum(len(np.unique(shard // 100)) for shard in np.split(first, 4, axis=1))
    assert reads < 1.75 * len(blocks)  # If every rank needed every block, it would be 4 times.


def test_the_orders_never_change():
    """A stored run resumes with them."""
    assert epoch_batches(10, 10, seed=3, epoch=1)[0].tolist() == [8, 4, 2, 0, 1, 9, 3, 6, 7, 5]
    blocks = Blocks(np.array([0, 3, 4, 8, 10]), window=2)
    assert np.concatenate(epoch_batches(10, 4, seed=3, epoch=1, blocks=blocks)).tolist() == [
        8,
        9,
        2,
        0,
        3,
        1,
        4,
        6,
        7,
        5,
    ]
