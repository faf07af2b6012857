import importlib.metadata
import importlib.util
import re
import runpy
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import pytest

from opquant import cli
from opquant.targets import get_target

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), {})
    for fragment in blocks(page, "py"):
        compile(fragment, str(page), "exec")


@each_page
def test_links_and_their_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / path if path else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{path}#{anchor}"


class Parsed(BaseException):
    pass


def parse(words, monkeypatch):
    """Run a command as far as its parser, which exits on an unknown option or value."""
    own = ArgumentParser.parse_args

    def stopping(*args):
        own(*args)
        raise Parsed

    with monkeypatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(ArgumentParser, "parse_args", stopping)
        is_module = words[0] == "-m"
        patch.setattr(sys, "argv", words[is_module:])
        (runpy.run_module if is_module else runpy.run_path)(words[is_module], run_name="__main__")


@each_page
def test_shell_commands_are_accepted(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    for program, *words in (shlex.split(line, comments=True) for line in lines):
        if program == "make":
            command = ["make", "--dry-run", "--no-print-directory", *words]
            planned = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            if any(word.startswith("ARGS=") for word in words):
                parse(shlex.split(re.sub(r"\$\{.*?\}", "DATA", planned.splitlines()[-1]))[1:], monkeypatch)
        elif program == "opquant":
            target = getattr(cli._parsed(words), "target", None)
            assert target is None or get_target(target)
        elif program == "python":
            parse(words, monkeypatch)
        elif program == "pip":
            extras = set(re.search(r"\[(.*)\]", words[1])[1].split(","))
            assert extras <= set(importlib.metadata.metadata("opquant").get_all("Provides-Extra"))
        else:
            assert program == "pytest"
            assert all(importlib.util.find_spec(words[words.index(flag) + 1]) for flag in ("-p", "--pyargs"))
