"""Choosing between the Triton kernels and plain PyTorch."""

import torch

from equipart_data.kernel_switch import use_kernels

# Smaller matrices take at most 64 MiB, so fusing would save little memory or traffic.
MIN_MATRIX_SCORES = 2**24
MIN_PRODUCT_SCORES = 2**24
# Small clusterings are the ones that people inspect, and are cheap enough to assign in full precision.
MIN_CLUSTERS = 256
# A tile of the fused softmax holds whole embeddings in registers.
MAX_PRODUCT_DIM = 256
MAX_FEATURE_DIM = 16_384


def fuse_matrix(scores: torch.Tensor) -> bool:
    """For Sinkhorn on `scores [N, K]`. Both paths compute in float32, so each rank may choose for itself."""
    return scores.numel() >= MIN_MATRIX_SCORES and use_kernels(scores.device, scores.dtype)


def fuse_products(views: torch.Tensor, clusters: int, global_rows: int | None) -> bool:
    """For a softmax over the products of `views [V, B, D]` with `clusters` prototypes."""
    num_views, batch_size, dim = views.shape
    global_batch_size = batch_size if global_rows is None else global_rows
    is_large = num_views * global_batch_size * clusters >= MIN_PRODUCT_SCORES
    return is_large and batch_size > 0 and dim <= MAX_PRODUCT_DIM and use_kernels(views.device, views.dtype)


def fuse_kmeans(device: torch.device, dtype: torch.dtype, clusters: int, dim: int) -> bool:
    """Independent of the number of samples, so that a sample's cluster does not depend on its batch."""
    return clusters >= MIN_CLUSTERS and dim <= MAX_FEATURE_DIM and use_kernels(device, dtype)
