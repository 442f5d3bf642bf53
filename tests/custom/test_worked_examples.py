"""Follows docs/custom-operators.md from top to bottom: saves its files, and runs its commands and code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import tolva

PAGE = Path(__file__).parents[2] / "docs" / "custom-operators.md"


def test_the_page_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(Path(tolva.__file__).parents[1]))
    namespace = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S):
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            exec(code, namespace)
    assert {"libmine.so", "add.tolva", "y.npz"} <= set(os.listdir())
