"""The manual names all that the product offers, and nothing that it does not."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.compatibility import listing

CHECKOUT = Path(__file__).parents[2]
PAGES = {str(path.relative_to(CHECKOUT)): path.read_text() for path in CHECKOUT.glob("*.md")}
PAGES |= {str(path.relative_to(CHECKOUT)): path.read_text() for path in sorted(CHECKOUT.glob("docs/*.md"))}
MANUAL = "\n".join(PAGES.values())
COMMANDS = listing.command_tree()


def promised(name):
    return (Path(__file__).parent / "surface" / f"{name}.txt").read_text().splitlines()


def unmentioned(words):
    return sorted(
        each for each in set(words) if not re.search(rf"(?<![\w-]){re.escape(each)}(?![\w-])", MANUAL)
    )


def flags(command):
    return {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}


def code_in(page):
    """Each line of its blocks, and each span in its prose."""
    parts = page.replace("\\\n", " ").split("```")
    return "\n".join(parts[1::2]).splitlines() + re.findall(r"`([^`]+)`", " ".join(parts[::2]))


def test_every_command_and_flag_is_in_the_manual():
    assert unmentioned(COMMANDS) == []
    assert unmentioned(re.findall(r"--[\w-]+", " ".join(listing.commands()))) == []


def test_every_setting_is_in_the_manual():
    assert unmentioned(re.split("[ .]", each)[-1] for each in listing.settings() if each[:4] != "job ") == []


def test_every_metric_is_in_the_manual():
    assert unmentioned(each.split()[0].removeprefix("phalanx_") for each in promised("metrics")) == []


def test_every_function_is_in_the_manual():
    names = re.findall(r"^(?:Client|phalanx\.job)\.(\w+)$", "\n".join(listing.python()), re.M)
    assert unmentioned(names) == []


@pytest.mark.parametrize("name", PAGES)
def test_the_commands_that_a_page_shows_exist_and_take_those_flags(name):
    for line in code_in(PAGES[name]):
        if not (found := re.search(r"(?:^|[$(|;&] ?|sudo |bin/)(phalanx [a-z][^#|;&)]*)", line.strip())):
            continue
        words = found[1].partition(" -- ")[0].split()
        if words[1] == "testbed-pool":  # Hidden, as only a scheduler runs it.
            continue
        command = COMMANDS.get(" ".join(words[:3])) or COMMANDS.get(" ".join(words[:2]))
        assert command, line
        assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= flags(command), line


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_links_lead_somewhere(name):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", PAGES[name]):
        file, _, anchor = target.partition("#")
        path = ((CHECKOUT / name).parent / file).resolve() if file else CHECKOUT / name
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], target


def test_the_modules_that_it_says_to_run_exist():
    ours = set(re.findall(r"python -m ((?:phalanx|benchmarks|deploy|tests)[\w.]*)", MANUAL))
    assert ours
    assert [name for name in ours if not importlib.util.find_spec(name)] == []
