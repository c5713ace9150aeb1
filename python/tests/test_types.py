"""What mypy and pyright make of a user's program."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import run_python

from actix_mesh.actor import Endpoint

SOURCE = Path(__file__).with_name("typed_program.py")
WRONG = {number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if line.endswith("  # wrong")}


def test_mypy_infers_results_and_finds_mistakes(tmp_path):
    pytest.importorskip("mypy")
    shutil.copy(SOURCE, tmp_path)

    # The package's optional libraries take long to read, and don't change the outcome.
    (tmp_path / "mypy.ini").write_text("[mypy]\nstrict = True\n[mypy-torch.*,numpy.*]\nfollow_imports = skip\n")
    report = run_python("-m", "mypy", SOURCE.name, cwd=tmp_path, status=1).stdout
    assert {int(number) for number in re.findall(rf"^{SOURCE.name}:(\d+): error", report, re.M)} == WRONG, report


def test_pyright_infers_results_and_finds_mistakes(tmp_path):
    pytest.importorskip("pyright")
    shutil.copy(SOURCE, tmp_path)

    # With --outputjson, it doesn't ask PyPI for its latest version.
    command = ["-m", "pyright", "--outputjson", "--pythonpath", sys.executable, SOURCE.name]
    report = run_python(*command, cwd=tmp_path, status=1).stdout

    errors = [found for found in json.loads(report)["generalDiagnostics"] if found["severity"] == "error"]
    assert {error["range"]["start"]["line"] + 1 for error in errors} == WRONG, report


def test_an_endpoints_type_can_be_written_in_a_running_program():
    assert Endpoint[[int], str].__origin__ is Endpoint
