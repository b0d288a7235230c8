"""Rewrites overrides before Hydra reads them, so that a path means what was typed and no password reaches Hydra.

Hydra would read `1.10` as the number 1.1, and `a{0..9}` or `größe` not at all.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from equipart.common.schema import SECTIONS
from equipart.errors import InputError, refuse_password
from equipart_data.sources.locations import hide_credentials, without_credentials

GROUPS = ("data", "views", "augment", "encoder", "method", "optim", "preset", "experiment", "logger")
ENCODER_KEYS = ("eval.frozen_encoder", "method.teacher")  # a path if it exists, and else the name of a published one
PATH_KEYS = ("run_dir", "init_from", "data.root", "data.image_root", "data.cache", "encoder.weights", *ENCODER_KEYS)

_HYDRA_PATH_KEYS = ("hydra.sweep.dir", "hydra.run.dir")
_TOP_LEVEL = ("run_dir", "init_from", "seed", "clusters", "data", "views", "encoder", "method", "augment", "logger")
# What follows `${` in an interpolation: a setting, or a resolver such as `oc.env:`.
_REFERENCE = re.compile(rf"\s*(\.|[\w.]+:|({'|'.join([*_TOP_LEVEL, *SECTIONS, 'hydra'])})\s*[.}}\[])")
_OPENING = re.compile(r"(\\*)\$\{")
_WORD = re.compile(r"[\w./-]+", re.ASCII)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_SWEPT_VALUE = re.compile(rf"\s*({_QUOTED})\s*(?:,|$)|((?:\\.|\{{[^{{}}]*\}}|[^,])+)")
_HYDRA_ESCAPE = re.compile(r"\\([\\()\[\]{}:=, \t])")


def as_typed(arguments: Sequence[str], *, is_sweep: bool = False) -> list[str]:
    """`arguments` in Hydra's grammar. In a sweep, commas separate paths. Applying it twice changes nothing."""
    rewritten = []
    for argument in arguments:
        key, has_value, value = argument.partition("=")
        name = key.lstrip("+")
        value = without_typed_password(name, _unescape_url(value) if name in PATH_KEYS else value)
        if has_value and name in PATH_KEYS + _HYDRA_PATH_KEYS and _is_path(name, value):
            value = _swept_paths(value) if is_sweep else _typed_path(value)
        elif name in GROUPS:  # An option's name is text, even if it is `2024` or `null`.
            value = ",".join(_as_text(each) if _WORD.fullmatch(each) else each for each in value.split(","))
        rewritten.append(hide_credentials(key) + has_value + value)
    for first, second in pairwise(rewritten):  # Hydra would keep only the last shard.
        is_next_number = first != second and re.split(r"\d+", first) == re.split(r"\d+", second)
        if is_next_number and first.lstrip("+").startswith("data.root="):
            raise InputError(f"{first} is followed by {second}; if the shell has expanded a range, put it in quotes")
    return rewritten


def _unescape_url(value: str) -> str:
    """A URL's secrets are taken out before Hydra would take out its escapes, and must be kept as they are meant."""
    start, mark, query = value.partition("?")
    start = re.sub(r"\\([()\[\]{}:= ])", r"\1", start)  # Commas and quotes still delimit the value.
    return start + mark + re.sub(r"\\([^\w$])", r"\1", query) if "://" in start else value


def _is_path(key: str, value: str) -> bool:
    """A user's own function or method may give one of the `PATH_KEYS` another meaning."""
    if key == "method.teacher":
        return any(Path(each).expanduser().exists() for each in [value, *value.split(",")])
    return not (key == "data.cache" and value.lower() in ("true", "false"))


def without_typed_password(key: str, text: str) -> str:
    """For the value of `key` in an override or a YAML file."""
    if key.startswith(("hydra.", "hydra/")):
        return refuse_password(key, text, "put the URL in an environment variable, and type ${oc.env:NAME} for it")
    if hide_credentials(text).count("${") < text.count("${"):
        return text  # It is taken out once the interpolation has been resolved.
    return without_credentials(text)


def exact_path(path: str | Path) -> str:
    """The value of an override that gives `path`, whatever it holds."""
    return quote(escape_interpolations(without_credentials(str(path))))


def escape_interpolations(text: str) -> str:
    """The value in a config that resolves to `text`."""
    return _OPENING.sub(r"\1\1\\${", text)


def typed_path(arguments: Sequence[str], key: str) -> Path | None:
    """The path that `arguments`, from `as_typed`, give as `key`. None if there are several, or Hydra computes it."""
    values = [argument for argument in arguments if argument.lstrip("+").startswith(f"{key}=")]
    path = OverridesParser.create().parse_overrides(values[-1:])[0].value() if values else None
    if not isinstance(path, str) or not path or any(len(match[1]) % 2 == 0 for match in _OPENING.finditer(path)):
        return None
    return Path(_OPENING.sub(lambda match: match[1][: len(match[1]) // 2] + "${", path)).expanduser()


def typed_runs(arguments: Sequence[str]) -> list[Path]:
    """The folders that `arguments`, from `as_typed`, give as `run_dir` and `init_from`."""
    return [path for key in ("run_dir", "init_from") if (path := typed_path(arguments, key))]


def names_data(arguments: Sequence[str]) -> bool:
    """Whether `arguments` say what kind of data to load."""
    return any(argument.lstrip("+").startswith(("data=", "experiment=", "data._target_=")) for argument in arguments)


def _swept_paths(value: str) -> str:
    if re.fullmatch(r"range\([-\d, ]+\)", value):
        paths = OverridesParser.create().parse_override(f"key={value}").sweep_string_iterator()
    else:
        listed = re.sub(r"^choice\((.*)\)$", r"\1", value)
        paths = (quoted or plain.strip() for quoted, plain in _SWEPT_VALUE.findall(listed))
    return ",".join(map(_typed_path, paths))


def _typed_path(value: str) -> str:
    if value.lower() == "null":
        return value
    if re.fullmatch(_QUOTED, value):
        path = str(OverridesParser.create().parse_override(f"key={value}").value())
    else:
        path = _HYDRA_ESCAPE.sub(r"\1", value)
    path = _OPENING.sub(lambda match: match[0] if match[1] or _REFERENCE.match(path, match.end()) else r"\${", path)
    return _as_text(path)


def _as_text(text: str) -> str:
    """In quotes only if Hydra would misread it, since a sweep shows it in its runs' names."""
    if _WORD.fullmatch(text):
        with suppress(HydraException):
            if OverridesParser.create().parse_override(f"key={text}").value() == text:
                return text
    return quote(text)


def quote(text: str) -> str:
    """`text` as one value in Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()
