"""Runs the manual's examples."""

import re
import shlex
import sys

import pytest
import typer

from tzoo.cli.main import app
from tzoo.comparison.experiment import Experiment, read_experiment
from tzoo.core.documents import read_yaml
from tzoo.core.shipped import ROOT
from tzoo.decoding.options import Generation
from tzoo.training.config import read_run
from tzoo.training.settings import Train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?( skip)?\n(.*?)^```$', re.S | re.M)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    names = {"__name__": "example"}
    for language, title, skip, text in FENCE.findall(page.read_text()):
        file = tmp_path / (title or "untitled")
        file.write_text(text)
        if language == "python":
            code = compile(text, page.name, "exec")
            if not (title or skip):
                exec(code, names)
        elif language == "yaml":
            document = read_yaml(file)
            if {"model", "task", "data"} <= document.keys():
                read_run(file)
            elif "base" in document:
                read_experiment(file)


@each_page
def test_commands_exist_and_take_their_arguments(page):
    commands = typer.main.get_command(app).commands
    for language, _, _, text in FENCE.findall(page.read_text()):
        lines = text.replace("\\\n", " ").splitlines() if language in ("sh", "bash") else []
        for line in (line for line in lines if line.startswith("tzoo ")):
            _, name, *arguments = shlex.split(re.sub(r"--registry \S+| > \S+", "", line), True)
            commands[name].make_context(name, arguments)


@pytest.mark.parametrize(
    ("options", "pages"),
    [(Train, "training devices"), (Experiment, "comparing"), (Generation, "generation")],
)
def test_options_without_a_generated_page_have_a_row(options, pages):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages.split())
    first_cells = " ".join(re.findall(r"^\| ([^|]+)", text, re.M))
    assert [name for name in options.model_fields if f"`{name}`" not in first_cells] == []


@each_page
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
