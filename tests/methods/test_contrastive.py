"""The contrastive terms against their definitions, in float64."""

import pytest
import torch
from torch.nn import functional as F

from equipart.methods import Batch, Neighbours, Setup, contrastive_loss


def unit(*shape, seed=0):
    return F.normalize(torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)), dim=-1)


def batch_of(embeddings, indices, mine=slice(None), step=0):
    return Batch({"embeddings": embeddings}, torch.as_tensor(indices), mine, ranks=1, step=step, epoch=1.0)


@pytest.mark.parametrize(("views", "large"), [(2, 2), (3, 3), (5, 2)])
def test_each_view_tells_its_images_other_global_views_from_other_images(views, large):
    embeddings = unit(views, 6, 4).requires_grad_()
    expected = []
    for row in range(1, 4):
        others = torch.cat([embeddings[:large, :row], embeddings[:large, row + 1 :]], dim=1).flatten(0, 1)
        terms = []
        for view, query in enumerate(embeddings[:, row] / 0.2):
            positives = torch.stack([query @ embeddings[key, row] for key in range(large) if key != view])
            terms.append((others @ query).logsumexp(0) - positives.mean())
        expected.append(torch.stack(terms).mean())
    expected = torch.stack(expected)
    found = contrastive_loss(batch_of(embeddings, range(6), slice(1, 4)), large, 0.2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), embeddings) for loss in (found, expected)))


def test_the_positive_is_the_nearest_other_image_that_has_been_seen():
    stored = unit(8, 4)
    neighbours = Neighbours(Setup(20, 3, 1, 2, large_views=2), 4, count=1).double()
    neighbours.remember(batch_of(stored.expand(2, -1, -1), range(8)))
    similarities = (stored[:3] @ stored.T).fill_diagonal_(-2)
    keys = stored[similarities.argmax(1)]
    embeddings = torch.stack([stored[:3], stored[:3], unit(3, 4, seed=1)])
    expected = [F.cross_entropy(view @ keys.T / 0.2, torch.arange(3), reduction="none") for view in embeddings]
    torch.testing.assert_close(neighbours.loss(batch_of(embeddings, range(3)), 0.2), torch.stack(expected).mean(0))


def test_a_step_draws_among_the_neighbours_repeatably():
    stored = unit(30, 4)
    neighbours = Neighbours(Setup(30, 10, 1, 2, large_views=2), 4, count=5).double()
    neighbours.remember(batch_of(stored.expand(2, -1, -1), range(30)))
    losses = [neighbours.loss(batch_of(stored[:10].expand(2, -1, -1), range(10), step=step), 0.2) for step in (0, 0, 1)]
    assert torch.equal(losses[0], losses[1]) and not torch.equal(losses[0], losses[2])
