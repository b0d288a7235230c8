"""Contrastive terms that any method can add to its loss. In short runs they help far more than prototypes alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.common.precision import upload
from equipart.common.seeding import derive_seed
from equipart.distributed import all_gather_cat, share
from equipart.methods.bank import FeatureBank
from equipart.methods.base import Batch, Setup

_MAX_CHUNK_SIMILARITIES = 2**24


def contrastive_loss(batch: Batch, large_views: int, temperature: float, *, decoupled: bool = True) -> Tensor:
    """Decoupled contrastive loss (Yeh et al. 2022, arXiv:2110.06848).

    This is InfoNCE without the positives in the denominator, which keeps the gradient strong in small batches. A view's
    positives are the other global views of its image, and its negatives are the global views of all other images.

    Args:
        batch: the global batch, whose "embeddings" are used.
        large_views: number of global views, which come first.
        temperature: divides the cosine similarities.
        decoupled: with False the positive stays in the denominator, as in SimCLR.

    Returns:
        Per-sample losses `[B_local]`, averaged over the views.
    """
    embeddings = batch.outputs["embeddings"]
    queries = embeddings[:, batch.mine] / temperature  # [V, B_local, D]
    keys = embeddings[:large_views]  # [V_global, B, D]
    positions = torch.arange(batch.rows, device=embeddings.device)
    same_image = (positions[batch.mine, None] == positions).repeat(1, large_views)
    logits = queries @ keys.flatten(0, 1).T
    negatives = logits.masked_fill(same_image, -torch.inf).logsumexp(dim=2)

    # The mean similarity to a view's positives is its similarity to their mean.
    local_keys = keys[:, batch.mine]
    key_sum = local_keys.sum(dim=0)
    global_view_targets = (key_sum - local_keys) / (large_views - 1)
    small_view_targets = (key_sum / large_views).expand(len(queries) - large_views, -1, -1)
    positives = (queries * torch.cat([global_view_targets, small_view_targets])).sum(dim=2)
    normalisers = negatives if decoupled else negatives.logaddexp(positives)
    return (normalisers - positives).mean(dim=0)


class Neighbours(nn.Module):
    """Nearest neighbours as positives, after NNCLR (Dwibedi et al. 2021, arXiv:2104.14548).

    Neighbours link images of one class that no augmentation maps to each other. Call `remember` from `after_step`.

    Args:
        setup: facts about the run.
        dim: embedding size.
        count: an image's positive is drawn from this many nearest other images.
    """

    def __init__(self, setup: Setup, dim: int, count: int) -> None:
        super().__init__()
        self.setup = setup
        self.count = min(count, setup.num_images - 1)
        self.bank = FeatureBank(1, setup.num_images, dim)

    def remember(self, batch: Batch) -> None:
        """Write each image's mean global view to the memory bank.

        Args:
            batch: the global batch, whose "embeddings" are used.
        """
        self.bank.write(batch.indices, self._average_global_views(batch)[None])

    def loss(self, batch: Batch, temperature: float) -> Tensor:
        """InfoNCE in which a view's positive is its image's neighbour, and the negatives are the other images'.

        Args:
            batch: the global batch, whose "embeddings" are used.
            temperature: divides the cosine similarities.

        Returns:
            Per-sample losses `[B_local]`, averaged over the views.
        """
        keys = self.bank.embeddings[0, self._sample_neighbours(batch)]  # [B, D]
        queries = batch.outputs["embeddings"][:, batch.mine] / temperature  # [V, B_local, D]
        positives = (queries * keys[batch.mine]).sum(dim=2)
        log_normalisers = (queries @ keys.T).logsumexp(dim=2)
        return (log_normalisers - positives).mean(dim=0)

    @torch.no_grad()
    def _sample_neighbours(self, batch: Batch) -> Tensor:
        """The dataset index `[B]` of a random near neighbour of each image. Each rank searches for its own shard."""
        nearest = self._find_nearest(self._average_global_views(batch)[batch.mine], batch.indices[batch.mine])
        generator = torch.Generator().manual_seed(derive_seed(self.setup.seed, batch.step))
        choices = upload(torch.randint(self.count, (batch.rows, 1), generator=generator), nearest.device)
        local_neighbours = nearest.gather(1, choices[batch.mine]).squeeze(1)
        shards = [share(batch.rows, rank, batch.ranks) for rank in range(batch.ranks)]
        shard_sizes = [shard.stop - shard.start for shard in shards]
        return all_gather_cat(local_neighbours, self.setup.group, shard_sizes)

    def _find_nearest(self, queries: Tensor, indices: Tensor) -> Tensor:
        """The bank entries `[N, count]` nearest to `queries [N, D]`, other than their own entries `indices [N]`."""
        stored = self.bank.embeddings[0]
        unwritten_mask = torch.where(self.bank.written, 0.0, -torch.inf).to(stored.dtype)
        chunk_size = max(1, _MAX_CHUNK_SIMILARITIES // len(stored))
        nearest = []
        for chunk, own_indices in zip(queries.split(chunk_size), indices.split(chunk_size), strict=True):
            similarities = F.linear(chunk, stored, unwritten_mask)
            similarities.scatter_(1, own_indices[:, None], -torch.inf)
            nearest.append(similarities.topk(self.count).indices)
        return torch.cat(nearest)

    def _average_global_views(self, batch: Batch) -> Tensor:
        """`[B, D]`, L2-normalised."""
        global_views = batch.outputs["embeddings"][: self.setup.large_views].detach()
        return F.normalize(global_views.mean(dim=0), dim=-1)
