"""Runs each Python and command example of the manual in a copy of docs/example."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from common import EXAMPLE

ROOT = EXAMPLE.parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def collect_code_blocks(language):
    blocks = [
        pytest.param(block, id=f"{page.name}-{index}")
        for page in PAGES
        for index, block in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]
    assert blocks
    return blocks


@pytest.fixture
def example_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "example"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("code", collect_code_blocks("python"))
def test_manual_python_example_runs(code, example_environment):
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("transcript", collect_code_blocks("console"))
def test_manual_command_example_prints_documented_output(transcript, example_environment):
    """Checks that each `$` command succeeds and prints the lines that follow it."""
    for part in re.split(r"(?m)^\$ ", transcript)[1:]:
        command, *expected_lines = part.splitlines()
        process = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        assert not expected_lines or process.stdout.splitlines() == expected_lines


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_links_resolve(page):
    links = re.findall(r"\]\(([^):#]+)[#)]", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
    assert [link for link in links if not (page.parent / link).exists()] == []
