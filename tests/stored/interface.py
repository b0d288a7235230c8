"""List the names that the docs show, with their arguments, and the flags and config keys. At a release, keep the list:

python tests/stored/interface.py > tests/stored/interface.json
"""

import dataclasses
import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path

import typer

from equipart import cli
from equipart.common.nested import flatten
from equipart.training import compose_settings

ROOT = Path(__file__).parents[2]
MODULES = re.findall(r"^## `(.*)`", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
GROUPS = ["data", "encoder", "experiment", "logger", "method", "optim", "preset", "views"]


def arguments(function):
    """As in `images *rest seed= **options`, where = marks a default and a lone * starts the keywords."""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_")
    ]
    return str(inspect.Signature(bare)).strip("()").replace("=0", "=").replace(",", "")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("equipart")


def names():
    """Each public name and member, with its arguments if it can be called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            found[path] = arguments(thing) if callable(thing) and is_ours(thing) and not is_error else None
            for base in filter(is_ours, getattr(thing, "__mro__", ())):
                for member in vars(base):
                    if not member.startswith("_") or member == "__call__":
                        value = getattr(thing, member)
                        found[f"{path}.{member}"] = arguments(value) if inspect.isroutine(value) else None
    return found


def documented(names):
    """Without the members that no page shows as code."""
    pages = "\n".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL))
    shown = {"__call__", *re.findall(r"\w+", code)}
    return {name: words for name, words in names.items() if name.rpartition(".")[2] in shown}


def flags():
    commands = typer.main.get_command(cli.app).commands
    return {
        name: " ".join(flag for option in command.params for flag in option.opts + option.secondary_opts)
        for name, command in commands.items()
    }


def config_keys(choice, *more):
    """The keys that can be typed after `choice`, with those of one group on one line."""
    with tempfile.TemporaryDirectory() as folder:
        has_root = choice.startswith(("data=", "experiment=")) and "digits" not in choice
        settings = compose_settings([choice, *more, *[f"data.root={folder}"] * has_root])
    groups = {}
    for key in flatten(settings.config):
        group, _, name = key.rpartition(".")
        groups.setdefault(group, []).append(name)
    groups["Settings"] = [field.name for field in dataclasses.fields(settings)]
    return {group: " ".join(keys) for group, keys in groups.items()}


if __name__ == "__main__":
    choices = [f"{group}={path.stem}" for group in GROUPS for path in sorted((ROOT / "conf" / group).glob("*.yaml"))]
    common = config_keys("seed=0")
    shared = {group: common[group] for group in ("", "Settings", "train", "optim", "eval", "parallel")}
    keys = {"seed=0": common} | {
        choice: {group: line for group, line in config_keys(choice).items() if shared.get(group) != line}
        for choice in choices
    }
    print(json.dumps({"names": documented(names()), "flags": flags(), "keys": keys}, indent=1))
