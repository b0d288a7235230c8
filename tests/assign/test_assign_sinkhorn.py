import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from equipart.assign import Codes, masses, power_law_prior, sinkhorn, sinkhorn_potentials
from equipart.errors import InputError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def textbook(scores, eps, num_iters=3, prior=None):
    """The whole matrix rewritten at each step, in the log domain and in float64."""
    logits = scores.double() / eps
    for _ in range(num_iters):
        logits = logits.log_softmax(0) + (0 if prior is None else prior.double().log())
        logits = logits.log_softmax(1)
    return logits.exp()


def random_scores(rows, clusters, seed=0):
    return torch.rand(rows, clusters, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def views_and_prototypes(rows, clusters):
    vectors = F.normalize(random_scores(2 * rows + clusters, 8))
    return vectors[clusters:].view(2, rows, 8), vectors[:clusters]


@given(
    st.integers(1, 40), st.integers(1, 20), st.sampled_from([5.0, 0.5, 0.05, 0.001]), st.integers(1, 30), st.booleans()
)
def test_equals_the_textbook_form(rows, clusters, eps, num_iters, with_prior):
    scores, prior = random_scores(rows, clusters), power_law_prior(clusters, 1.5) * 7 if with_prior else None
    assert_close(
        sinkhorn(scores, eps, num_iters, prior=prior), textbook(scores, eps, num_iters, prior), atol=1e-9, rtol=0
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_is_stable_at_any_scale(device, dtype):
    for eps, scale, shunned in itertools.product([0.05, 0.01, 0.001], [1, 100], [False, True]):
        scores = random_scores(64, 16)
        scores[0, 0], scores[1, 1] = 1, -1
        if shunned:
            scores[:, 5] = -1
        scores = (scores * scale).to(device, dtype)
        before = scores.clone()
        with torch.autocast(device, torch.bfloat16):
            codes = sinkhorn(scores, eps)
        assert_close(codes, textbook(scores, eps).float(), atol=1e-4, rtol=0)
        assert_close(codes.sum(1), torch.ones(64, device=device))
        assert torch.equal(scores, before)


@pytest.mark.parametrize("eps", [0.5, 0.0005])
def test_blocks_of_rows_change_nothing(eps, monkeypatch):
    monkeypatch.setattr(masses, "_BLOCK_SCORES", 7 * 16)
    scores = random_scores(64, 16)
    assert_close(sinkhorn(scores, eps, 20), textbook(scores, eps, 20), atol=1e-9, rtol=0)


def test_many_iterations_outlast_the_range_of_float32():
    scores = random_scores(30, 6) + torch.tensor([3.0, 0, 0, 0, 0, 0])
    scores[:3, 1:] += 5
    assert_close(sinkhorn(scores.float(), 0.005, 400), textbook(scores.float(), 0.005, 400).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("exponent", [0, 1])
def test_converges_to_the_plan_of_pot(exponent):
    ot = pytest.importorskip("ot")
    scores, prior = random_scores(50, 7), power_law_prior(7, exponent).double()
    prior /= prior.sum()
    plan = ot.sinkhorn(ot.unif(50), prior.numpy(), -scores.numpy(), 0.1, method="sinkhorn_log", stopThr=1e-13)
    assert_close(sinkhorn(scores, 0.1, prior=prior, tolerance=1e-11), 50 * torch.from_numpy(plan), atol=1e-9, rtol=0)


def test_tolerance_bounds_the_masses_or_warns(monkeypatch):
    scores = random_scores(50, 5)
    assert 1e-4 < (sinkhorn(scores, 0.05, tolerance=1e-3).sum(0) / 10 - 1).abs().max() <= 1e-3
    monkeypatch.setattr(sys.modules[sinkhorn.__module__], "_MAX_ITERS", 2)  # The function hides its module.
    with pytest.warns(UserWarning, match="still off by"):
        sinkhorn(scores, 0.05, tolerance=1e-9)


def test_masked_pairs_get_nothing_and_nan_is_passed_on():
    scores = random_scores(8, 4)
    scores[2, 1] = -torch.inf
    assert_close(sinkhorn(scores), textbook(scores, 0.5))
    scores[0, 0] = torch.nan
    assert sinkhorn(scores, tolerance=1e-3).isnan().all()


def test_codes_have_no_gradient_and_may_be_empty():
    assert not sinkhorn(random_scores(4, 3).requires_grad_()).requires_grad
    assert sinkhorn(torch.zeros(0, 3)).shape == (0, 3)


def test_power_law_prior():
    assert_close(power_law_prior(3, 1), torch.tensor([6, 3, 2]) / 11)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunked", [False, True])
def test_potentials_give_the_same_codes(device, chunked, monkeypatch):
    if chunked:
        monkeypatch.setattr(masses, "_MAX_CACHED_SCORES", 0)
        monkeypatch.setattr(masses, "_CHUNK_SCORES", {device: 1})
    embeddings, prototypes = (part.to(device) for part in views_and_prototypes(150, 11))
    prior = power_law_prior(11, 0.5)
    potentials = sinkhorn_potentials(embeddings, prototypes.requires_grad_(), 0.01, prior=prior)
    assert not potentials.requires_grad
    for codes, view in zip(Codes(embeddings, prototypes, potentials, 0.01).dense(), embeddings, strict=True):
        assert_close(codes, textbook(view @ prototypes.T, 0.01, prior=prior.to(device)))


@pytest.mark.parametrize("eps", [0.05, 0.002])
def test_potentials_from_scaled_products_hold_on_uneven_shards(ranks, eps):
    embeddings, prototypes = views_and_prototypes(1200, 400)
    sizes = (1000, 200, 0)  # Only the first rank has enough rows for them.
    assert [masses.ScaledProducts.suits(part, prototypes) for part in embeddings.split(sizes, 1)] == [
        True,
        False,
        False,
    ]

    def solve():
        return sinkhorn_potentials(embeddings.split(sizes, 1)[dist.get_rank()], prototypes, eps)

    for potentials in (sinkhorn_potentials(embeddings, prototypes, eps), ranks(3).run(solve)[0]):
        for codes, view in zip(Codes(embeddings, prototypes, potentials, eps).dense(), embeddings, strict=True):
            assert_close(codes, textbook(view @ prototypes.T, eps))


def test_potentials_of_a_bank_never_hold_the_matrix():
    embeddings, prototypes = (part.float() for part in views_and_prototypes(9_000, 1_000))
    with torch.profiler.profile(profile_memory=True) as profile:
        sinkhorn_potentials(embeddings, prototypes, 0.05, 2)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2 * 9_000 * 1_000 * 4 / 10


@pytest.mark.parametrize("sizes", [(48, 16, 0), (64, 0, 0), (0, 1, 63)])
def test_shards_equal_one_process(ranks, sizes):
    scores, (embeddings, prototypes) = random_scores(64, 10), views_and_prototypes(64, 10)

    def solve():
        local = scores.split(sizes)[dist.get_rank()]
        views = embeddings.split(sizes, 1)[dist.get_rank()]
        return (
            sinkhorn(local, 0.002),
            sinkhorn(local, 0.1, tolerance=1e-6),
            sinkhorn_potentials(views, prototypes, 0.05),
        )

    sharp, converged, potentials = zip(*ranks(3).run(solve), strict=True)
    assert_close(torch.cat(sharp), textbook(scores, 0.002), atol=1e-10, rtol=0)
    assert_close(torch.cat(converged), sinkhorn(scores, 0.1, tolerance=1e-6), atol=1e-10, rtol=0)
    assert_close(potentials[0], sinkhorn_potentials(embeddings, prototypes, 0.05), atol=1e-10, rtol=0)
    assert all(torch.equal(theirs, potentials[0]) for theirs in potentials)


def test_a_column_that_is_masked_on_one_rank_costs_no_precision(ranks):
    scores = (random_scores(64, 10) * 0.05 - 1000).float()
    scores[48:, 2] = -torch.inf
    codes = ranks(3).run(lambda: sinkhorn(scores.split([48, 16, 0])[dist.get_rank()], 0.01))
    assert_close(torch.cat(codes), textbook(scores, 0.01).float(), atol=1e-5, rtol=0)


def test_the_default_device_does_not_matter():
    scores = random_scores(8, 4)
    with torch.device("meta"):
        codes = sinkhorn(scores)
    assert_close(codes, textbook(scores, 0.5))


def test_a_subgroup_balances_only_its_own_rows(ranks):
    scores = random_scores(30, 5)

    def solve():
        group = dist.new_group([1, 2])
        return sinkhorn(scores.chunk(3)[dist.get_rank()], group=group) if dist.get_rank() else None

    assert_close(torch.cat(ranks(3).run(solve)[1:]), textbook(scores[10:], 0.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": torch.zeros(3)}, r"\[rows, prototypes\], not \[3\]"),
        ({"eps": 0}, "eps must be positive"),
        ({"num_iters": 0}, "num_iters must be at least 1"),
        ({"tolerance": 0}, "tolerance must be positive"),
        ({"prior": torch.ones(2)}, r"shape \[2\], but there are 3"),
        ({"prior": torch.tensor([1.0, 0, 1])}, "must be positive"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        sinkhorn(**{"scores": torch.zeros(4, 3), **options})
