"""Every released name, argument, flag and config key still exists. `interface.py` made the lists."""

import json
from pathlib import Path

import interface
import pytest

RELEASES = [json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("interface_*.json"))]


def positional(words):
    return [word.rstrip("=") for word in words[: next((n for n, word in enumerate(words) if word[0] == "*"), None)]]


def takes_the_same_calls(was, now):
    was, now = was.split(), now.split()
    keeps_order = positional(now)[: len(positional(was))] == positional(was)
    keeps_all = all(word in now or f"{word}=" in now for word in was if word != "*")
    needs_no_more = all(word in was or word.endswith("=") or word[0] == "*" for word in now)
    return keeps_order and keeps_all and needs_no_more


@pytest.mark.parametrize(
    ("now", "same"),
    [("a b= c= * d= e=", True), ("a= b= d=", True), ("a c= b= * d=", False), ("a b * d=", False), ("a b=", False)],
)
def test_the_comparison_of_arguments(now, same):
    assert takes_the_same_calls("a b= * d=", now) == same


@pytest.mark.parametrize("release", RELEASES)
def test_names_and_arguments(release):
    names = interface.names()
    assert not release["names"].keys() - names.keys()
    for name, was in release["names"].items():
        assert was is None or takes_the_same_calls(was, names[name]), name


@pytest.mark.parametrize("release", RELEASES)
def test_commands_and_flags(release):
    flags = interface.flags()
    for command, was in release["flags"].items():
        assert set(was.split()) <= set(flags[command].split()), command


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_choices_and_their_keys(release):
    for choice, groups in release["keys"].items():
        keys = interface.config_keys(choice)
        for group, was in groups.items():
            assert set(was.split()) <= set(keys[group].split()), (choice, group)
