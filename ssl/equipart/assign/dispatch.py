"""Whether a problem goes to the Triton kernels or to their plain PyTorch twins."""

import torch

from equipart_data.switch import use_kernels

# Smaller matrices take at most 64 MiB, so fusing would save little memory or traffic.
MIN_MATRIX_SCORES = 2**24
MIN_PRODUCT_SCORES = 2**24
# Fewer clusters are what people read, and are cheap enough to assign in full precision.
MIN_CLUSTERS = 256
# A tile of the fused softmax holds whole rows in registers.
MAX_PRODUCT_DIM = 256
MAX_FEATURE_DIM = 16_384


def fuse_matrix(scores: torch.Tensor) -> bool:
    """For Sinkhorn on `scores [rows, K]`. Both forms work in float32, so each rank may choose for itself."""
    return scores.numel() >= MIN_MATRIX_SCORES and use_kernels(scores.device, scores.dtype)


def fuse_products(views: torch.Tensor, clusters: int, global_rows: int | None) -> bool:
    """For a softmax over the products of `views [V, rows, D]` with `clusters` prototypes."""
    count, rows, dim = views.shape
    large = count * (rows if global_rows is None else global_rows) * clusters >= MIN_PRODUCT_SCORES
    return large and rows > 0 and dim <= MAX_PRODUCT_DIM and use_kernels(views.device, views.dtype)


def fuse_kmeans(device: torch.device, dtype: torch.dtype, clusters: int, dim: int) -> bool:
    """The number of rows has no say, so that a row's cluster does not depend on its batch."""
    return clusters >= MIN_CLUSTERS and dim <= MAX_FEATURE_DIM and use_kernels(device, dtype)
