"""A copy of an encoder that only computes features, and does so faster.

On an x86 processor, each block of a plain ViT becomes four of oneDNN's products on packed weights. The norms' affine
maps and the layer scales are folded into those weights, and one product also applies the GELU, so a block rounds less
often than in its library's code. The last block computes only the tokens that the features use.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.common.precision import Precision, has_fast_bf16
from equipart.models.encoder import Encoder
from equipart.models.factory import count_heads
from equipart.models.layers import find_blocks

# Of transformers and timm. They pass their blocks nothing but the tokens.
_PLAIN_VITS = ("Dinov2Model", "Dinov2WithRegistersModel", "ViTModel", "VisionTransformer")
_PACKING_ROWS = 2048  # oneDNN lays weights out for about this many rows. It is fixed, so that no batch matters.
_OWN_ATTENTION_LOGITS = range(2**14, 2**24)  # of one image. Fewer are not worth it, and more take too much memory.
_LOGITS_PER_THREAD = 2**19  # at a time, so that they stay in a core's cache
_PROBE_TOKENS = 8
_PROBE_TOLERANCE = 1e-4


@torch.no_grad()
def for_inference(encoder: Encoder, precision: Precision) -> Encoder:
    """The fastest form of `encoder`, which is in evaluation mode, for use under `no_grad` and `precision.autocast`."""
    fuses = _has_fused_products(precision) and any(map(_is_plain_vit, encoder.modules()))
    is_bf16 = precision.compute == torch.bfloat16
    if not (fuses or is_bf16):
        return encoder
    encoder = copy.deepcopy(encoder, {id(weight): nn.Parameter(weight.data, False) for weight in encoder.parameters()})
    for part in list(filter(_is_plain_vit, encoder.modules())) if fuses else ():
        _fuse_blocks(part, precision.compute)
    # Autocast alone would convert the weights for each batch, and add in float32.
    for layer in encoder.modules() if is_bf16 else ():
        for weight in layer.parameters(recurse=False):
            if weight.is_floating_point() and not isinstance(layer, _BatchNorm):  # Its statistics need their precision.
                weight.data = weight.data.bfloat16()
    return encoder


def _has_fused_products(precision: Precision) -> bool:
    is_x86 = precision.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return False
    return has_fast_bf16(precision.device) if precision.compute == torch.bfloat16 else precision.name == "fp32"


def _is_plain_vit(module: Any) -> bool:
    if not isinstance(module, Encoder) or not module.name.startswith(("hf:", "timm:")):
        return False
    kind = type(module.backbone)  # A user's or a hub model's own class may have the same name.
    return kind.__name__ in _PLAIN_VITS and kind.__module__.startswith(("transformers.", "timm."))


def _fuse_blocks(encoder: Any, dtype: torch.dtype) -> None:
    """In place. The modules stay, since transformers collects hidden states through their hooks."""
    blocks = find_blocks(encoder.backbone)
    is_pooled_by_class_token = getattr(encoder.backbone, "global_pool", "token") == "token"
    if encoder.pooling == "two_depths" and len(blocks) <= 2:  # The inner depth is the last.
        is_pooled_by_class_token = False
    for block in blocks:
        if fused := _FusedBlock.of(block):
            block.forward = fused.packed(dtype, 1 if block is blocks[-1] and is_pooled_by_class_token else None)
            for name in dict(block.named_children()):
                delattr(block, name)


@dataclass(frozen=True)
class _FusedBlock:
    layers: list[tuple[Tensor, Tensor]]  # weight [O, I] and bias [O]: into attention, out of it, and the MLP's two
    epsilon: float
    heads: int
    gives_tuple: bool  # as in version 4 of transformers
    num_kept: int | None = None  # of the first tokens; None for all

    @classmethod
    def of(cls, block: nn.Module) -> Self | None:
        """None unless it computes what `block` does. Options such as SwiGLU, and a library's version, decide that."""
        norms = [layer for layer in block.modules() if isinstance(layer, nn.LayerNorm)]
        linears = [_weight_and_bias(layer) for layer in block.modules() if isinstance(layer, nn.Linear)]
        scales = {name: scale for name, scale in block.named_parameters() if name.endswith(("lambda1", "gamma"))}
        heads = count_heads(block)
        if len(norms) != 2 or len(linears) not in (4, 6) or len(scales) not in (0, 2) or not heads:
            return None
        *inputs, output, widen, narrow = linears
        qkv = tuple(map(torch.cat, zip(*inputs, strict=True)))
        (dim,) = norms[0].normalized_shape
        if qkv[0].shape != (3 * dim, dim) or len(widen[0]) != narrow[0].shape[1] or qkv[0].dtype != torch.float32:
            return None

        def after(norm: nn.LayerNorm, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            gain, shift = _weight_and_bias(norm)
            return weight * gain, bias + weight @ shift

        def before(scale: Tensor, layer: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return layer[0] * scale[:, None], layer[1] * scale

        weight, bias = after(norms[0], *qkv)
        for tensor in (weight, bias):
            tensor[:dim] *= (dim // heads) ** -0.5
        bias[dim : 2 * dim] = 0  # The keys' bias only shifts a query's logits, and would cost them their precision.
        widen = after(norms[1], *widen)

        def fold(*factors: Tensor) -> list[tuple[Tensor, Tensor]]:
            first, second = map(before, factors, (output, narrow)) if factors else (output, narrow)
            return [(weight, bias), first, widen, second]

        generator = torch.Generator().manual_seed(0)
        tokens = torch.randn(1, _PROBE_TOKENS, dim, generator=generator)
        probed = {name: torch.rand(dim, generator=generator) for name in scales}  # Tiny ones would hide a difference.
        expected = torch.func.functional_call(block, probed, (tokens,))
        fused = cls(fold(*probed.values()), norms[0].eps, heads, isinstance(expected, tuple))
        change, error = (expected[0] - tokens).norm(), (expected[0] - fused(tokens)[0]).norm()
        is_same = error <= _PROBE_TOLERANCE * (change + 0.01 * tokens.norm())
        return replace(fused, layers=fold(*scales.values())) if is_same else None

    def packed(self, dtype: torch.dtype, num_kept: int | None) -> Self:
        pack = torch.ops.mkldnn._reorder_linear_weight
        layers = [(pack(weight.to(dtype), _PACKING_ROWS), bias.to(dtype)) for weight, bias in self.layers]
        return replace(self, layers=layers, num_kept=num_kept)

    def __call__(self, tokens: Tensor, *_: object, **__: object) -> Any:
        """`[B, T, D]` -> `[B, the kept tokens, D]`"""
        linear = torch.ops.mkldnn._linear_pointwise.default
        qkv, output, widen, narrow = self.layers
        tokens = tokens.to(qkv[0].dtype)
        joined = linear(F.layer_norm(tokens, tokens.shape[2:], eps=self.epsilon), *qkv, "none", [], "")
        queries, keys, values = joined.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = _attend(queries[:, :, : self.num_kept], keys, values).transpose(1, 2).flatten(2)
        tokens = linear(mixed, *output, "none", [], "").add_(tokens[:, : self.num_kept])
        hidden = linear(F.layer_norm(tokens, tokens.shape[2:], eps=self.epsilon), *widen, "gelu", [], "none")
        tokens = linear(hidden, *narrow, "none", [], "").add_(tokens)
        return (tokens,) if self.gives_tuple else tokens


def _weight_and_bias(layer: nn.Linear | nn.LayerNorm) -> tuple[Tensor, Tensor]:
    return layer.weight, layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """[B, H, Q, E], from scaled `queries` [B, H, Q, E], and `keys` and `values` [B, H, T, E]."""
    B, H, Q, E = queries.shape
    count = H * Q * keys.shape[2]
    # Without AMX, torch's kernel multiplies in MKL, which has no bf16 instructions on AMD processors.
    if queries.dtype != torch.bfloat16 or count not in _OWN_ATTENTION_LOGITS or torch.cpu._is_amx_tile_supported():
        return F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
    mixed = queries.new_empty(B, Q, H, E).transpose(1, 2)
    size = max(1, torch.get_num_threads() * _LOGITS_PER_THREAD // count)
    for query, key, value, out in zip(*(each.split(size) for each in (queries, keys, values, mixed)), strict=True):
        out.copy_((query.contiguous() @ key.contiguous().mT).softmax(3) @ value.contiguous())
    return mixed
