"""DeepCluster-v2: k-means gives the pseudo-labels and the prototypes."""

from torch import Tensor

from equipart.assign import spherical_kmeans
from equipart.common.seeding import derive_seed
from equipart.common.validation import Count, Positive, Several
from equipart.methods.bank import fillable_prototypes
from equipart.methods.base import Setup
from equipart.methods.pseudo_labels import PseudoLabelMethod
from equipart.models import Encoder, Head


class DeepCluster(PseudoLabelMethod):
    """DeepCluster-v2 (Caron et al. 2020, arXiv:2006.09882).

    Before each epoch, spherical k-means on a memory bank gives the pseudo-labels, and its centroids are the prototypes.

    Args:
        encoder: the encoder to train.
        setup: facts about the run.
        hidden_dim: hidden size of the projection head.
        dim: embedding size.
        heads: number of independent sets of prototypes.
        prototypes: number of prototypes per head.
        temperature: softmax temperature of the predictions.
        kmeans_iters: k-means iterations per head and epoch.
    """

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
        prototypes = self.weights[head]
        seed = derive_seed(self.setup.seed, epoch, head)
        k = fillable_prototypes(self.bank, len(prototypes))
        centroids, labels, _ = spherical_kmeans(embeddings, k, self.kmeans_iters, group=self.setup.group, seed=seed)
        prototypes[:k] = centroids
        return labels
