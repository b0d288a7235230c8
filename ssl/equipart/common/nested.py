"""Nested dicts and lists, such as a config or a JSON record. A dotted key, as `train.epochs`, is a path into one."""

from collections.abc import Callable, Iterator
from typing import Any

ABSENT: Any = object()


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}"""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def lookup(config: dict[str, Any], key: str, default: Any = None) -> Any:
    """The value or the section at the dotted `key`."""
    node: Any = config
    for name in key.split("."):
        if not isinstance(node, dict) or name not in node:
            return default
        node = node[name]
    return node


def put(config: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key`, and make the sections that lead to it."""
    *parents, last = key.split(".")
    for name in parents:
        if not isinstance(config.get(name), dict):
            config[name] = {}
        config = config[name]
    config[last] = value


def remove(config: dict[str, Any], key: str) -> None:
    """Delete the dotted `key`, if it is there."""
    parents, _, last = key.rpartition(".")
    section = lookup(config, parents) if parents else config
    if isinstance(section, dict):
        section.pop(last, None)


def walk(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every plain value, with the innermost key above it."""
    if isinstance(node, dict):
        for child_key, child in node.items():
            yield from walk(child, str(child_key))
    elif isinstance(node, list | tuple):
        for child in node:
            yield from walk(child, key)
    else:
        yield key, node


def map_texts(change: Callable[[str], str], node: Any) -> Any:
    """A copy of `node`, with `change` applied to each text among the values."""
    if isinstance(node, dict):
        return {key: map_texts(change, value) for key, value in node.items()}
    if isinstance(node, list):
        return [map_texts(change, value) for value in node]
    return change(node) if isinstance(node, str) else node
