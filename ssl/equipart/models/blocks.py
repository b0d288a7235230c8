"""A backbone's blocks, such as `layer1.0` or `blocks.7`: how deep each parameter lies, and the modules themselves."""

import re

from torch import nn

_NUMBERED_CHILD = re.compile(r"(.*?\.)??\d+\.")  # the start of a parameter's name, up to its first number
_LAYER = re.compile(r"(.*\.)?")
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def block_depths(backbone: nn.Module) -> tuple[dict[nn.Parameter, int], int]:
    """Each parameter's depth, and the number of blocks N, for freezing and for layer-wise learning rates.

    Here a block is a numbered child. In a network without any, each layer is one.
    The blocks have the depths 1 to N. What comes before the first has 0, and what follows the last has N + 1.
    """
    parameters = dict(backbone.named_parameters())
    has_blocks = any(_NUMBERED_CHILD.match(name) for name in parameters)
    pattern = _NUMBERED_CHILD if has_blocks else _LAYER
    matches = {name: pattern.match(name) for name in parameters}
    count = len({match[0] for match in matches.values() if match})
    seen = set()
    depths = {}
    for name, match in matches.items():
        if match:
            seen.add(match[0])
        follows_last = match is None and len(seen) == count
        depths[parameters[name]] = count + 1 if follows_last else len(seen)
    return depths, count


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated parts that are sharded or recomputed one at a time, such as a ViT's or a ResNet's blocks.

    They are the items of a container that have layers of their own. A stage of several such items gives those instead.
    """
    blocks = []
    for child in module.children():
        inner = find_blocks(child)
        is_item = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        has_layers = any("." in name for name, _ in child.named_parameters())
        blocks += [child] if is_item and has_layers and len(inner) < 2 else inner
    return blocks
