"""Follows README.md and each page of docs/ from top to bottom, in a new process and an empty folder.

A block whose first line is a comment with a file's name is saved as that file. Other Python blocks run in one
namespace. A shell block runs if all its commands are in `RUNNABLE`; the rest install, build or benchmark.
Blocks marked python3 download a model, and are left to tests/models/test_chat.py.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tolva

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNABLE = re.compile(r"(cc|tolva|python -m tolva|pytest test_\w+\.py)\b")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def follow(page):
    text = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code, "utf-8")
        elif language == "sh" and all(map(RUNNABLE.match, code.replace("\\\n", " ").splitlines())):
            subprocess.run(["sh", "-ec", re.sub(r"(?m)^(tolva|pytest) ", r"python -m \1 ", code)], check=True)
        elif language in ("python", "py"):
            lines_above = "\n" * text.count("\n", 0, block.start(2))  # A traceback then points into the page.
            exec(compile(lines_above + code, str(page), "exec"), namespace)


def run_page(page, folder):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(tolva.__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_tolva",
        "MPLBACKEND": "agg",
    }
    command = [sys.executable, "-P", __file__, page]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'(?:src|srcset|href)="([^"]+)"', text):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if "://" not in link and (not target.exists() or (anchor and anchor not in anchors(target))):
            yield link


@each_page
def test_the_examples_work_as_written(page, tmp_path):
    if any(language in ("python", "py", "sh") for language, _ in BLOCK.findall(page.read_text("utf-8"))):
        done = run_page(page, tmp_path)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@each_page
def test_links_resolve(page):
    assert list(broken_links(page)) == []


@each_page
def test_the_targets_that_are_named_exist(page):
    targets = re.findall(r"^([a-z\d-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    text = page.read_text("utf-8")
    commands = "".join(code for language, code in BLOCK.findall(text) if language == "sh")
    named = re.findall(r"`make ([a-z\d-]+)", text) + re.findall(r"^make ([a-z\d-]+)", commands, re.MULTILINE)
    assert set(named) <= set(targets)


@pytest.mark.parametrize(
    ("block", "message"),
    [("python\nx = 1\nassert x == 2", 'page.md", line 5'), ("sh\ntolva run absent.onnx", "absent.onnx")],
)
def test_a_failing_example_is_found(block, message, tmp_path):
    (tmp_path / "page.md").write_text(f"# Page\n\n```{block}\n```\n")
    done = run_page(tmp_path / "page.md", tmp_path)
    assert done.returncode != 0
    assert message in done.stderr


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "page.md").write_text("# A `page`\n[a](#a-page) [b](page.md#other) [c](absent.md)")
    assert list(broken_links(tmp_path / "page.md")) == ["page.md#other", "absent.md"]


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
