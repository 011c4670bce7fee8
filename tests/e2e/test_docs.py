"""What the README, the manual and the comments in deploy/ tell a reader to type or open must exist."""

import ast
import json
import re
import shlex
import subprocess
from pathlib import PurePosixPath

import pytest

from proxy.cli import main
from tests.e2e.manual import blocks
from tests.outside import ROOT
from tests.serving import TOKENSIEVE, environment

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DEPLOYED = sorted(file for file in ROOT.glob("deploy/**/*") if file.is_file())
FOLDERS = ("proxy", "parsers", "engine_adapter", "tests", "deploy", "docs", ".ci")
SOURCES = [path for package in FOLDERS[:3] for path in (ROOT / package).glob("**/*.py")]
PARAMETERS = [param for command in main.commands.values() for param in command.params]

OTHER_PROGRAMS_FLAGS = {
    *("--exclude-tools-when-tool-choice-none", "--chat-template-file", "--incremental-streaming-output"),
    *("--k8s-port", "--model-server-metrics-port", "--reuse-values"),
}
OTHER_PROJECTS_FILES = {"generation_config.json", "config.json", "opencode.json"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
each_file = pytest.mark.parametrize("page", PAGES + DEPLOYED, ids=lambda page: page.name)


def spans(page):
    """Inline code."""
    return re.findall(r"`([^`\n]+)`", prose(page))


def prose(page):
    return re.sub(r"(?ms)^(```+).*?^\1$", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@each_page
def test_files_exist(page):
    """A path that does not start at the root may be the end of any."""
    paths = [PurePosixPath(path.relative_to(ROOT)) for top in FOLDERS for path in (ROOT / top).glob("**/*")]
    named = {span for span in spans(page) if re.fullmatch(r"\w[\w./-]*(/|\.(py|yaml|json|sh|md))", span)}
    named |= set(re.findall(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./-]*\w", page.read_text()))
    absent = [name for name in named if not (ROOT / name).exists() and not any(path.match(name) for path in paths)]
    assert sorted(set(absent) - OTHER_PROJECTS_FILES) == []


def test_the_architecture_names_only_what_the_source_defines():
    source = "".join(path.read_text() for path in SOURCES)
    classes = {
        node.name: ast.unparse(node)
        for path in SOURCES
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    }
    for span in spans(ROOT / "docs/architecture.md"):
        if found := re.fullmatch(r"([A-Z][a-z]\w+)(?:\.(\w+))?", span):
            assert re.search(rf"\b{found[2] or found[1]}\b", classes[found[1]]), span
        elif re.fullmatch(r"[a-z]+(_[a-z]+)+", span):
            assert re.search(rf"\b{span}\b", source) or any(path.stem == span for path in SOURCES), span


@each_file
def test_modules_exist(page):
    for name in re.findall(r"(?<![\w./-])(?:engine_adapter|tests)(?:\.[a-z_]+)+", page.read_text()):
        path = ROOT.joinpath(*name.split("."))
        assert path.is_dir() or path.with_suffix(".py").exists(), name


@each_file
def test_our_commands_take_the_flags_that_they_are_given(page):
    for name, rest in re.findall(
        r"(?m)(?:`|^ *)tokensieve ([a-z]+)((?: +--?[^`#\n]*)?)(?:`|$| +#| \S+/)", page.read_text()
    ):
        known = {flag for param in main.commands[name].params for flag in param.opts}
        assert {word for word in shlex.split(rest) if word.startswith("-")} <= known, rest


@each_page
def test_flags_exist(page):
    named = {found[0] for span in spans(page) if (found := re.match(r"--[\w-]+", span))}
    assert named - OTHER_PROGRAMS_FLAGS - {flag for param in PARAMETERS for flag in param.opts} == set()


@each_file
def test_variables_and_make_targets_exist(page):
    text = page.read_text()
    assert set(re.findall(r"TOKENSIEVE_[A-Z_]+", text)) <= {param.envvar for param in PARAMETERS}
    targets = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(re.findall(r"(?m)(?:`|^(?:    )?)make ([a-z-]+)(?=`|$| +[A-Z#])", text)) <= set(targets)


def test_the_parse_example_works():
    (example,) = blocks("docs/formats.md", "sh")
    command = example.replace("tokensieve", shlex.quote(TOKENSIEVE))
    result = subprocess.run(command, shell=True, env=environment(), capture_output=True, check=True, timeout=60)
    message = json.loads(result.stdout)
    assert (message["reasoning_content"], message["tool_calls"][0]["name"]) == ("Cold?", "weather")


def test_the_versions_of_clients_are_those_that_are_tested():
    pins = "".join(
        (ROOT / file).read_text() for file in ("tests/clients/requirements.txt", "tests/clients/package.json")
    )
    stated = re.findall(r"(?m)^\|[^|]+\| ([\d.]+) \|.*`make test", (ROOT / "docs/clients.md").read_text())
    assert stated and set(stated) <= set(re.findall(r"\d+(?:\.\d+)+", pins))
