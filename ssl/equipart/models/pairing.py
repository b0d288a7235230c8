"""Which tensor of a file is which of a network, where the two are nested, numbered or spelt differently.

A name is reduced to its words and its numbers. Tensors with the same words are paired in the order of their numbers,
so that blocks may come in chunks, or be counted from anywhere. Shapes alone never pair two tensors.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from equipart.models.saved_names import unify_name

State = Mapping[str, Tensor]
_Piece = tuple[list[int], str, Tensor]  # the numbers in a name, that name, and its tensor or a third of it

_WRAPPERS = re.compile(r"\b(_orig_mod|_\w+_wrapped_module|_fpw_module|module)\.")  # compile, FSDP, recomputation, DDP
_CHUNK = re.compile(r"(?<=^blocks\.)\d+\.(?=\d+\.)")  # DINOv2 trains with its blocks in numbered chunks.
# What libraries call the same part. The replacements are made in order, on both sides.
_SYNONYMS = {
    r"\bclass_token": "cls_token",
    r"\bregister_tokens": "reg_token",
    r"\b(position_embeddings|pos_embedding)$": "pos_embed",
    r"\b(conv_proj|patch_embed(dings)?\.projection)\.": "patch_embed.proj.",
    r"\bin_proj_": "qkv.",
    r"\b(out_proj|o_proj)\.": "proj.",
    r"\b(ffn|mlp)\.(layers\.|fc|linear_)?(?=\d)": "mlp.",
    r"\b(?:layer_scale(\d)\.lambda1|gamma_(\d))$": r"ls\1\2.gamma",
    r"\blayernorm_before\.": "norm1.",
    r"\blayernorm_after\.": "norm2.",
    r"\b(layernorm|ln_?|bn|normalization)(?=\d*\.)": "norm",
    r"\bconvolution\.": "conv.",
    r"\bshortcut\.(0|conv)\.": "downsample.0.",
    r"\bshortcut\.(1|norm)\.": "downsample.1.",
    r"\b(blocks|layers?|stages|encoder_layer_)(?=[\d.])|\b(embeddings|embedder|attn|self_attention)\.": "",
}


def unwrap(name: str) -> str:
    """`name` without what only its training added."""
    return _CHUNK.sub("", _WRAPPERS.sub("", name))


@cache
def spell(name: str) -> str:
    """`name` in words that do not depend on the library."""
    name = unify_name(_WRAPPERS.sub("", name))
    for pattern, replacement in _SYNONYMS.items():
        name = re.sub(pattern, replacement, name)
    return name


def pair_tensors(stored: State, wanted: State, *, as_sequential: bool = False) -> tuple[dict[str, Tensor], set[str]]:
    """The `stored` tensors under the names of those `wanted`, and the stored names that were used. Shapes may differ.

    With `as_sequential`, they were saved from an `nn.Sequential` of the network's children.
    """
    children = list(dict.fromkeys(name.partition(".")[0] for name in wanted))
    numbers = {child: str(number) for number, child in enumerate(children)} if as_sequential else {}
    offered = _group(stored, {})
    found: dict[str, dict[str, _Piece | None]] = defaultdict(dict)
    for words, places in _group(wanted, numbers).items():
        pieces = iter(offered.get(words, ()))
        for _, name, _ in places:
            found[name][words] = next(pieces, None)

    tensors, used = {}, set()
    for name, by_words in found.items():
        parts = [part for words in sorted(by_words, key=_order_in_qkv) if (part := by_words[words])]
        if len(parts) < len(by_words):
            continue
        sources = {source for _, source, _ in parts}
        if len(parts) == 1:
            tensors[name] = parts[0][2]
        else:
            tensors[name] = stored[parts[0][1]] if len(sources) == 1 else torch.cat([part[2] for part in parts])
        used |= sources
    return tensors, used


def _order_in_qkv(words: str) -> tuple[bool, bool]:
    return "v_proj" in words, "k_proj" in words


def _group(state: State, renamed_children: Mapping[str, str]) -> dict[str, list[_Piece]]:
    """The tensors by their words, each group in order. Queries, keys and values count as three, even if fused."""
    groups = defaultdict(list)
    for name, tensor in state.items():
        child, dot, rest = name.partition(".")
        spelt = spell(renamed_children.get(child, child) + dot + rest)
        is_in_block = any(part.isdecimal() for part in spelt.split("."))
        words = ".".join(re.findall(r"[^\d.]+", spelt)) + "#" * is_in_block
        numbers = [int(number) for number in re.findall(r"\d+", spelt)]
        if spelt.endswith((".qkv.weight", ".qkv.bias")) and tensor.ndim:
            for letter, third in zip("qkv", tensor.tensor_split(3), strict=True):
                groups[words.replace("qkv", f"{letter}_proj")].append((numbers, name, third))
        else:
            groups[words].append((numbers, name, tensor))
    return {words: sorted(group, key=lambda piece: piece[:2]) for words, group in groups.items()}
