"""The manual says what the product does."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from docs import cli, operators
from tests.support.servers import Server, without_torch
from tophub_server.service.settings import Settings

ROOT = Path(__file__).parent.parent
PATTERNS = "*.md", "docs/*.md", "benchmarks/*.md", "schedules/*.md"
PAGES = {path: path.read_text() for pattern in PATTERNS for path in ROOT.glob(pattern)}


def test_every_setting_is_documented():
    manual = "".join(PAGES.values())
    assert [name for name in Settings.model_fields if f"TOPHUB_{name.upper()}" not in manual] == []


@pytest.mark.parametrize("writer", [cli, operators])
def test_a_reference_is_what_the_code_says(writer):
    page = Path(writer.__file__).with_suffix(".md")
    assert PAGES[page] == writer.reference(), f"run `python -m {writer.__name__}`"


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, file, anchor)


def steps(page):
    """Each command of a page's console blocks, with the lines that it is shown to print."""
    session = "".join(re.findall(r"```console\n(.*?)```", PAGES[ROOT / page], re.DOTALL))
    return re.findall(r"^\$ (?!source)(.*(?:\n    .*)?)\n((?:[^$].*\n)*)", session, re.MULTILINE)


def assert_prints(command, shown, server, folder):
    """Spacing is free, and an ellipsis stands for any text."""
    program, *arguments = shlex.split(command, comments=True)
    start = {"tophub": [sys.executable, "-m", "tophub_server"], "python": [sys.executable]}[program]
    run = subprocess.run(
        [*start, *arguments],
        env=without_torch(server.env),
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    for line in shown.splitlines():
        pattern = ".*".join(re.escape(" ".join(part.split())) for part in line.split("…"))
        assert re.search(pattern, " ".join(run.stdout.split())), (line, run.stdout)


@pytest.mark.slow
def test_the_readmes_first_commands_print_what_it_shows(server, tmp_path):
    assert len(steps("README.md")) == 3
    for command, shown in steps("README.md"):
        assert_prints(command, shown, server, tmp_path)


@pytest.mark.slow
def test_the_tutorial_leads_from_a_miss_to_a_hit(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with Server(tmp_path / "server") as server:
        for command, shown in steps("docs/tutorial.md"):
            assert_prints(command.replace("--minutes 1", "--minutes 0"), shown, server, tmp_path)
        assert server.get("/v1/packages/tutorial/versions/newest").json()["records"] == 2


def test_the_clients_example_prints_a_suggestion(server):
    example = PAGES[ROOT / "docs/clients.md"].split("```python\n")[-1].split("```")[0]
    printed = subprocess.check_output([sys.executable, "-c", example], env=server.env, text=True)
    assert printed.startswith("miss the template's usual tiles")
