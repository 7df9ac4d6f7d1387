"""The manual keeps up with the product."""

import argparse
import importlib
import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("command", ["serve", "backend", "frontend"])
def test_every_server_flag_is_documented(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"tokenwire.cli.{command}").configure(parser)
    text = "".join((ROOT / "docs" / page).read_text() for page in ("configuration.md", "moving-from-vllm.md"))
    documented = set(re.findall(r"--[\w-]+", text.replace("_", "-")))
    assert {action.option_strings[0] for action in parser._actions if action.option_strings} <= documented


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
