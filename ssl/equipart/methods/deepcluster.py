"""DeepCluster-v2: k-means gives the labels and the prototypes. Caron et al. 2020, arXiv:2006.09882."""

from torch import Tensor

from equipart.arguments import Count, Positive, Several
from equipart.assign import spherical_kmeans
from equipart.methods.base import Setup
from equipart.methods.pseudo_labels import PseudoLabelMethod
from equipart.models import Encoder, Head
from equipart.randomness import derive_seed


class DeepCluster(PseudoLabelMethod):
    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        hidden_dim: Count = 2048,
        dim: Several = 128,
        heads: Count = 3,
        prototypes: Several = 3000,
        temperature: Positive = 0.1,
        kmeans_iters: Count = 10,
    ) -> None:
        head = Head([encoder.dim, hidden_dim, dim])
        super().__init__(encoder, head, setup, heads=heads, prototypes=prototypes, temperature=temperature)
        self.prototypes.requires_grad_(False)
        self.kmeans_iters = kmeans_iters

    def assign(self, epoch: int, head: int, embeddings: Tensor) -> Tensor:
        prototypes, seed = self.weights[head], derive_seed(self.setup.seed, epoch, head)
        centroids, labels, _ = spherical_kmeans(
            embeddings, len(prototypes), self.kmeans_iters, group=self.setup.group, seed=seed
        )
        prototypes.copy_(centroids)
        return labels
