import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler as TorchSampler

from equipart_data import DataError, DistributedSampler, epoch_batches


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
