"""Every name, argument, flag and config key that the last release documented still exists, or is in the changelog."""

import json
import re
from pathlib import Path

import interface
import pytest

RELEASE = json.loads(Path(__file__).with_name("interface.json").read_text())
WITHDRAWN = {"rate_factors", "follow", "progress="}  # members and arguments
UPGRADES = {"experiment=finetune": "encoder=dinov2_small eval.frozen_encoder=null"}  # what to add for its earlier keys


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


def test_names_and_arguments():
    names = interface.names()
    for name, was in RELEASE["names"].items():
        if name.rpartition(".")[2] not in WITHDRAWN:
            assert name in names
            kept = was and " ".join(word for word in was.split() if word not in WITHDRAWN)
            assert kept is None or takes_the_same_calls(kept, names[name]), name


def test_the_changelog_names_what_was_withdrawn():
    changelog = (interface.ROOT / "CHANGELOG.md").read_text()
    assert [name for name in WITHDRAWN if not re.search(rf"[`.]{name}`", changelog)] == []
    assert [step for step in UPGRADES.values() if step not in changelog] == []


def test_commands_and_flags():
    flags = interface.flags()
    for command, was in RELEASE["flags"].items():
        assert set(was.split()) <= set(flags[command].split()), command


@pytest.mark.slow
def test_choices_and_their_keys():
    for choice, groups in RELEASE["keys"].items():
        keys = interface.config_keys(choice, *UPGRADES.get(choice, "").split())
        for group, was in groups.items():
            assert set(was.split()) <= set(keys[group].split()), (choice, group)
