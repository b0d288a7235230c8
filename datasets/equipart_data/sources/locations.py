"""Where data is, as a user types it: a path, a pattern or a URL.

URLs are stored and printed, so their passwords and signatures are taken out, and given back for each request. They are
held in the environment, which workers, ranks and submitted jobs inherit.
"""

import glob
import math
import os
import re
from functools import cache, lru_cache
from pathlib import Path
from urllib.parse import quote

from equipart_data.errors import DataError

VARIABLE = "EQUIPART_CREDENTIALS"  # URLs with their secrets, one on each line
SECRET_FIELD = re.compile(r"[?&][\w-]*(sig|signature|token|password)=", re.IGNORECASE)  # of a query

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+://"
_WEB_SCHEMES = ("http://", "https://")
_NUMBER_RANGE = re.compile(r"\{(\d{1,99})\.\.(\d{1,99})\}")
_MAX_NAMES = 10**6  # that the ranges of a pattern stand for


def _url_pattern(character: str) -> re.Pattern[str]:
    return re.compile(
        rf"""
        (?P<scheme>{_SCHEME})
        (?:(?P<login>
            (?:(?![/:\[?]|\s|['"]\W).)* : (?!\d+(?:[/?]|(?!{character})))  # not a port
            (?:[^/\n]*|\S*?|{character}*?)  # A password may hold @ or /.
            | (?!localhost:) [\w-]+ : \d+ [/?] [^\s@?=]* (?=@[^/\s]+/)  # no port either, since the host follows
            | [^/\s:'",?]+
        )@)?
        (?P<host>(?:(?![/?\s]){character})*)
        (?P<path>(?:(?!\?){character})*)
        (?P<query>\?{character}*)?
        """,
        re.VERBOSE,
    )


_WHOLE_URL = _url_pattern(".")
# In a text, a URL ends at a space, a quote or a closing bracket, unless more of it follows.
_MORE = rf"(?:(?!{_SCHEME})\S)*\?\w|(?:(?!{_SCHEME}).)*&[\w-]+="
_URL_IN_TEXT = _url_pattern(rf"""(?:(?!,{_SCHEME})[^\s'"\]}}]|[ '"\]}}](?={_MORE})|\](?=[:=]))""")
_ONE_URL = re.compile(rf"""(['"]?)({_SCHEME}(?:(?![,\s'"]{_SCHEME}|['"],).)*)\1""")  # maybe quoted, as in an override


def is_url(location: object) -> bool:
    """Whether `location` is a text such as s3://bucket/folder."""
    return isinstance(location, str) and re.match(_SCHEME, location) is not None


def is_web(url: str) -> bool:
    return url.lower().startswith(_WEB_SCHEMES)


def locate(location: str | Path) -> str | Path:
    """A URL without its secrets, as text since a `Path` would drop one of its slashes, and anything else as a path."""
    return without_credentials(str(location)) if is_url(location) else Path(location).expanduser()


def absolute(location: str | Path) -> str:
    """A text that means the same in any working folder, and that may be stored."""
    return without_credentials(str(location)) if is_url(location) else str(Path(location).expanduser().absolute())


def is_pattern(location: str) -> bool:
    """Whether `location` has a wildcard or a range such as {000..099}."""
    return glob.has_magic(location) or _NUMBER_RANGE.search(location) is not None


def expand_ranges(pattern: str) -> list[str]:
    """`a-{08..10}.tar` gives a-08.tar, a-09.tar and a-10.tar."""
    ranges = [(match[1], range(int(match[1]), int(match[2]) + 1)) for match in _NUMBER_RANGE.finditer(pattern)]
    counts = [numbers.stop - numbers.start for _, numbers in ranges]
    if min(counts, default=1) < 1 or math.prod(counts) > _MAX_NAMES:
        raise DataError(f"the ranges in {pattern} must rise, and stand for at most {_MAX_NAMES:,} names; or type a *")
    start, *texts = _NUMBER_RANGE.split(pattern)[::3]
    names = [start]
    for (first, numbers), text in zip(ranges, texts, strict=True):
        names = [f"{name}{number:0{len(first)}}{text}" for name in names for number in numbers]
    return names


def without_credentials(text: str) -> str:
    """`text` without the `user:password@` of any URL, and without a `?query` that may sign it.

    What is taken out is remembered for `with_credentials`.
    """
    urls = _urls(text)
    for url in urls:
        if _public(url) != url[0]:
            known = [line for line in os.environ.get(VARIABLE, "").splitlines() if line != url[0]]
            os.environ[VARIABLE] = "\n".join([*known, url[0]])
    return _with_public(text, urls)


def hide_credentials(text: str) -> str:
    """As `without_credentials`, but nothing is remembered. For messages."""
    for known in _known_urls():
        if _has_secret_login(known) and ":" in known["login"]:  # A back end may quote a part of the URL.
            text = text.replace(known["login"] + "@", "")
    return _with_public(text, list(_URL_IN_TEXT.finditer(text)) if " " in text else _urls(text))


def with_credentials(url: str, *, signed: bool = True) -> str:
    """`url` with the last login that was given for its host and, if `signed`, the last query given for its path."""
    wanted = _WHOLE_URL.match(url)
    if wanted is None:
        return url
    login = query = ""
    for known in _known_urls():
        if (known["scheme"], known["host"]) != (wanted["scheme"], wanted["host"]):
            continue
        if _has_secret_login(known) and wanted["login"] is None:
            login = (quote(known["login"], safe=":%") if is_web(url) else known["login"]) + "@"
        if signed and _has_secret_query(known) and not wanted["query"] and _scope(known["path"]).match(wanted["path"]):
            query = known["query"]
    return wanted["scheme"] + login + url[wanted.end("scheme") :] + query


def _urls(value: str) -> list[re.Match[str]]:
    one = _ONE_URL.fullmatch(value)
    return list(_WHOLE_URL.finditer(value, *one.span(2)) if one else _URL_IN_TEXT.finditer(value))


def _known_urls() -> list[re.Match[str]]:
    return _parse_lines(os.environ.get(VARIABLE, ""))


@lru_cache(maxsize=1)  # Each shard may have a line, and each request needs them.
def _parse_lines(text: str) -> list[re.Match[str]]:
    return [url for line in text.splitlines() for url in _urls(line.strip())]


@cache
def _scope(path: str) -> re.Pattern[str]:
    """The paths that a query after `path` serves: those that it names, and for a wildcard the folder to be listed."""
    fixed = re.sub(r"/[^/]*[*\[].*", "", path).rstrip("/")
    return re.compile(r"(\d+|\{.*?\})".join(map(re.escape, _NUMBER_RANGE.split(fixed)[::3])) + "(/|$)")


def _with_public(text: str, urls: list[re.Match[str]]) -> str:
    for url in reversed(urls):
        text = text[: url.start()] + _public(url) + text[url.end() :]
    return text


def _has_secret_login(url: re.Match[str]) -> bool:
    """A name alone is a token on the web. Elsewhere it is an account, or a container as in abfs://."""
    return url["login"] is not None and (":" in url["login"] or is_web(url[0]))


def _has_secret_query(url: re.Match[str]) -> bool:
    """Any query on the web may sign. In a store, ? is also a wildcard."""
    return url["query"] is not None and (is_web(url[0]) or SECRET_FIELD.search(url["query"]) is not None)


def _public(url: re.Match[str]) -> str:
    login = "" if url["login"] is None or _has_secret_login(url) else url["login"] + "@"
    query = "" if _has_secret_query(url) else url["query"] or ""
    return url["scheme"] + login + url["host"] + url["path"] + query
