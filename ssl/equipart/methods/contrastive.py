"""Contrastive terms that any method can add to its loss. In a short run they teach far more than prototypes alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.devices import upload
from equipart.distributed import all_gather_cat, share
from equipart.methods.bank import FeatureBank
from equipart.methods.base import Batch, Setup
from equipart.randomness import derive_seed

_SIMILARITIES_AT_ONCE = 2**24


def contrastive_loss(batch: Batch, large_views: int, temperature: float) -> Tensor:
    """Each view must tell its image's other global views from those of all other images. Returns [my rows].

    This is InfoNCE with the positives left out of the denominator (Yeh et al. 2022, arXiv:2110.06848), which keeps the
    gradient strong in a small batch.

    Args:
        batch: its "embeddings" are used, of which the first `large_views` are global.
        temperature: divides the cosines.
    """
    embeddings = batch.outputs["embeddings"]
    queries = embeddings[:, batch.mine] / temperature  # [views, my rows, dim]
    keys = embeddings[:large_views]  # [large views, rows, dim]
    rows = torch.arange(batch.rows, device=embeddings.device)
    same_image = (rows[batch.mine, None] == rows).repeat(1, large_views)
    negatives = (queries @ keys.flatten(0, 1).T).masked_fill(same_image, -torch.inf).logsumexp(dim=2)

    own_keys = keys[:, batch.mine]
    total = own_keys.sum(dim=0)
    mean_for_global = (total - own_keys) / (large_views - 1)
    mean_for_local = (total / large_views).expand(len(queries) - large_views, -1, -1)
    positives = (queries * torch.cat([mean_for_global, mean_for_local])).sum(dim=2)
    return (negatives - positives).mean(dim=0)


class Neighbours(nn.Module):
    """Nearest neighbours as positives, after NNCLR (Dwibedi et al. 2021, arXiv:2104.14548).

    They join images of one kind that no augmentation turns into each other. Call `remember` from `after_step`.

    Args:
        setup: the run's.
        dim: of the embeddings.
        count: how many nearest other images each image may be paired with.
    """

    def __init__(self, setup: Setup, dim: int, count: int) -> None:
        super().__init__()
        self.setup = setup
        self.count = min(count, setup.num_images - 1)
        self.bank = FeatureBank(1, setup.num_images, dim)

    def remember(self, batch: Batch) -> None:
        self.bank.write(batch.indices, self._mean_of_global_views(batch)[None])

    def loss(self, batch: Batch, temperature: float) -> Tensor:
        """Each view must tell a neighbour of its image from the other images' neighbours. Returns [my rows]."""
        keys = self.bank.embeddings[0, self._draw(batch)]  # [rows, dim]
        queries = batch.outputs["embeddings"][:, batch.mine] / temperature
        positives = (queries * keys[batch.mine]).sum(dim=2)
        return ((queries @ keys.T).logsumexp(dim=2) - positives).mean(dim=0)

    @torch.no_grad()
    def _draw(self, batch: Batch) -> Tensor:
        """One of each image's nearest neighbours, [rows]. Each rank searches for its own rows."""
        stored = self.bank.embeddings[0]
        unwritten = torch.where(self.bank.written, 0.0, -torch.inf).to(stored.dtype)
        chunk = max(1, _SIMILARITIES_AT_ONCE // len(stored))
        queries = self._mean_of_global_views(batch)[batch.mine].split(chunk)
        found = []
        for some, indices in zip(queries, batch.indices[batch.mine].split(chunk), strict=True):
            similarities = F.linear(some, stored, unwritten).scatter_(1, indices[:, None], -torch.inf)
            found.append(similarities.topk(self.count).indices)

        generator = torch.Generator().manual_seed(derive_seed(self.setup.seed, batch.step))
        places = upload(torch.randint(self.count, (batch.rows, 1), generator=generator), stored.device)
        mine = torch.cat(found).gather(1, places[batch.mine]).squeeze(1)
        shares = [share(batch.rows, rank, batch.ranks) for rank in range(batch.ranks)]
        return all_gather_cat(mine, self.setup.group, [each.stop - each.start for each in shares])

    def _mean_of_global_views(self, batch: Batch) -> Tensor:
        """[rows, dim], of unit length."""
        return F.normalize(batch.outputs["embeddings"][: self.setup.large_views].detach().mean(dim=0), dim=-1)
