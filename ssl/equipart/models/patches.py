"""For masked image modelling: hiding some of a ViT's patches from it, and predicting them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_HEAD_DIM = 32
_MAX_FREQUENCY = 7  # in turns across the image, as in CAPI
_MIN_FREQUENCY = 0.1


class PatchMasker(nn.Module):
    """Hooks that hide patches, in one of two ways. They are no part of the backbone, which its library can still load.

    While `mask [B, P]` is set, a learned `token` replaces those outputs of `embedding`, before positions are added.
    While `visible [B, S]` is set, the other patches are dropped from the outputs of `positioned`, which have theirs.
    """

    def __init__(self, embedding: nn.Module, token: Tensor, positioned: nn.Module | None) -> None:
        super().__init__()
        is_trained = positioned is None and any(weight.requires_grad for weight in embedding.parameters())
        self.token = nn.Parameter(token.detach().flatten().clone(), requires_grad=is_trained)  # [D]
        self.mask: Tensor | None = None
        self.visible: Tensor | None = None
        self.num_patches = 0  # that the latest forward pass has kept
        embedding.register_forward_hook(self._replace_masked)
        if positioned is not None:
            positioned.register_forward_hook(self._drop_hidden)

    def _replace_masked(self, embedding: nn.Module, _: Any, patches: Tensor) -> Tensor:
        """`patches` is `[B, D, H, W]` from a bare convolution, and otherwise `[B, P, D]` or `[B, H, W, D]`."""
        channel_dim = 1 if isinstance(embedding, nn.Conv2d) else -1
        patches = patches.movedim(channel_dim, -1)
        self.num_patches = patches.shape[1:-1].numel()
        if self.mask is not None:
            mask = self.mask.view(*patches.shape[:-1], 1)
            patches = torch.where(mask, self.token.to(patches.dtype), patches)
        return patches.movedim(-1, channel_dim)

    def _drop_hidden(self, _: nn.Module, __: Any, tokens: Tensor) -> Tensor:
        """`tokens [B, R + P, D]` begin with R class and register tokens, which stay."""
        if self.visible is None:
            return tokens
        others, patches = tokens.split([tokens.shape[1] - self.num_patches, self.num_patches], dim=1)
        self.num_patches = self.visible.shape[1]
        return torch.cat([others, patches.take_along_dim(self.visible[..., None], dim=1)], dim=1)


class PatchPredictor(nn.Module):
    """A token for each hidden patch attends to the visible ones, and never to other hidden ones (Fu et al. 2024).

    Positions enter by rotating the queries and keys (RoPE; Su et al. 2021), so it suits any number of patches.
    """

    frequencies: Tensor  # [head dim / 4]

    def __init__(self, dim: int, depth: int) -> None:
        super().__init__()
        self.token = nn.Parameter(0.02 * torch.randn(dim))
        self.blocks = nn.ModuleList(_CrossAttentionBlock(dim) for _ in range(depth))
        turns = torch.logspace(math.log10(_MIN_FREQUENCY), math.log10(_MAX_FREQUENCY), _HEAD_DIM // 4)
        self.register_buffer("frequencies", 2 * math.pi * turns, persistent=False)

    def forward(self, features: Tensor, tokens: Tensor, seen: Tensor, wanted: Tensor, *, side: int) -> Tensor:
        """Predictions `[N, M, D]` for the patches `wanted [N, M]`, in a grid of `side` x `side`.

        They are made from the `tokens [N, S, D]` of the patches `seen [N, S]`, and the encoder's `features [N, D]`.
        """
        context = torch.cat([features[:, None].to(tokens.dtype), tokens], dim=1)
        key_angles = F.pad(self._angles(seen, side), (0, 0, 1, 0))  # The features lie at the centre.
        query_angles = self._angles(wanted, side)
        queries = (self.token + features[:, None]).expand(*wanted.shape, -1)
        for block in self.blocks:
            queries = block(queries, context, query_angles, key_angles)
        return queries

    def _angles(self, patches: Tensor, side: int) -> Tensor:
        """`[N, L]` -> `[N, 1, L, head dim / 2]`"""
        cells = torch.stack([patches // side, patches % side], dim=-1).to(self.frequencies.dtype)
        return (((cells + 0.5) / side - 0.5)[..., None] * self.frequencies).flatten(-2)[:, None]


class _CrossAttentionBlock(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        width = _HEAD_DIM * max(1, dim // _HEAD_DIM)
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, width, bias=False))
        self.key = nn.Linear(dim, width, bias=False)
        self.value = nn.Linear(dim, width, bias=False)
        self.output = nn.Linear(width, dim, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, tokens: Tensor, context: Tensor, query_angles: Tensor, key_angles: Tensor) -> Tensor:
        """`tokens [N, M, D]` attend to `context [N, S, D]`."""
        projected = self.query(tokens), self.key(context), self.value(context)
        queries, keys, values = (each.unflatten(-1, (-1, _HEAD_DIM)).transpose(1, 2) for each in projected)
        logits = _rotate(queries, query_angles) @ _rotate(keys, key_angles).mT / math.sqrt(_HEAD_DIM)
        tokens = tokens + self.output((logits.softmax(dim=-1) @ values).transpose(1, 2).flatten(2))
        mixed: Tensor = tokens + self.mlp(tokens)
        return mixed


def _rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    """Turn the pairs (i, i + H/2) of `vectors [..., H]` by `angles [..., H/2]`."""
    x, y = vectors.chunk(2, dim=-1)
    return torch.cat([x * angles.cos() - y * angles.sin(), x * angles.sin() + y * angles.cos()], dim=-1)
