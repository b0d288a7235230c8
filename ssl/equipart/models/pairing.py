"""Which tensor of a file is which of a network, where the two are nested, numbered or spelt differently.

A name is reduced to its words and its numbers. Tensors with the same words are paired in the order of their numbers,
so that blocks may come in chunks, or be counted from anywhere. Shapes alone never pair two tensors.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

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
    found: dict[str, list[_Piece | None]] = defaultdict(list)
    for words, places in _group(wanted, numbers).items():
        pieces = iter(offered.get(words, ()))
        for _, name, _ in places:
            found[name].append(next(pieces, None))

    tensors, used = {}, set()
    for name, parts in found.items():
        whole = [part for part in parts if part]
        sources = [source for _, source, _ in whole]
        if len(whole) < len(parts):
            continue
        if len(whole) == 1:
            tensors[name] = whole[0][2]
        else:
            tensors[name] = stored[sources[0]] if len(set(sources)) == 1 else torch.cat([part[2] for part in whole])
        used.update(sources)
    return tensors, used


def _group(state: State, renamed_children: Mapping[str, str]) -> dict[str, list[_Piece]]:
    """The tensors by their words, each group in order. Queries, keys and values are apart, and in that order."""
    pieces: list[tuple[int, str, _Piece]] = []
    for name, tensor in state.items():
        child, dot, rest = name.partition(".")
        spelt = spell(renamed_children.get(child, child) + dot + rest)
        is_in_block = any(part.isdecimal() for part in spelt.split("."))
        words = ".".join(re.findall(r"[^\d.]+", spelt)) + "#" * is_in_block
        numbers = [int(number) for number in re.findall(r"\d+", spelt)]
        if re.search(r"\bqkv\.(weight|bias)$", spelt) and tensor.ndim and len(tensor) % 3 == 0:
            for order, (letter, third) in enumerate(zip("qkv", tensor.tensor_split(3), strict=True)):
                pieces.append((order, words.replace("qkv", f"{letter}_proj"), (numbers, name, third)))
        else:
            pieces.append((0, words, (numbers, name, tensor)))
    groups = defaultdict(list)
    for _, words, piece in sorted(pieces, key=lambda each: each[0]):
        groups[words].append(piece)
    return {words: sorted(group, key=lambda piece: piece[:2]) for words, group in groups.items()}
