"""Patch tokens and masking for the ViTs of timm and transformers, through a hook on their patch embedding."""

from typing import Any

import torch
from torch import Tensor, nn

from equipart.errors import InputError

_PATCH_EMBEDDINGS = ("patch_embed", "embeddings.patch_embeddings")  # timm's name, and that of transformers


class PatchMasker(nn.Module):
    """While `mask [B, P]` is set, a learned token replaces those patches, before their positions are added.

    The token is not part of the backbone, so a saved encoder stays loadable by its own library.
    """

    def __init__(self, embedding: nn.Module, token: Tensor) -> None:
        super().__init__()
        is_trained = any(weight.requires_grad for weight in embedding.parameters())
        self.token = nn.Parameter(token.detach().flatten().clone(), requires_grad=is_trained)  # [D]
        self.mask: Tensor | None = None
        self.num_patches = 0  # P, in the latest forward pass
        embedding.register_forward_hook(self._replace_masked)

    def _replace_masked(self, embedding: nn.Module, _: Any, patches: Tensor) -> Tensor:
        """`patches` is `[B, D, H, W]` from a bare convolution, and otherwise `[B, P, D]` or `[B, H, W, D]`."""
        channel_dim = 1 if isinstance(embedding, nn.Conv2d) else -1
        patches = patches.movedim(channel_dim, -1)
        self.num_patches = patches.shape[1:-1].numel()
        if self.mask is not None:
            mask = self.mask.view(*patches.shape[:-1], 1)
            patches = torch.where(mask, self.token.to(patches.dtype), patches)
        return patches.movedim(-1, channel_dim)


def make_masker(backbone: nn.Module, name: str, dim: int) -> PatchMasker:
    """Its token starts as the backbone's own, where the published weights have one."""
    modules = dict(backbone.named_modules())
    embedding = next((modules[path] for path in _PATCH_EMBEDDINGS if path in modules), None)
    if embedding is None:
        raise not_a_vit(name)
    published = getattr(modules.get("embeddings"), "mask_token", None)
    return PatchMasker(embedding, torch.zeros(dim) if published is None else published)


def not_a_vit(name: str) -> InputError:
    return InputError(
        f"this method needs a token for each patch, which the encoder {name} does not give; "
        "choose a plain ViT from timm or transformers, such as encoder=vit_small or encoder=vit_mini"
    )
