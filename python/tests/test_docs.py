"""The manual's code and the examples, run as scripts."""

import re
from pathlib import Path

import pytest
from helpers import TORCHRUN, run_python, write_script

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["getting-started", "python", "weight-sync", "collectives"])
def test_the_code_in_the_manual_runs(tmp_path, page):
    """A page's blocks form one script. One that needs a launcher starts with a comment that says so."""
    pytest.importorskip("torch")
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL | re.MULTILINE)
    launched = [block for block in blocks if block.startswith("# torchrun")]
    assert blocks
    run_python(write_script(tmp_path, "\n".join(block for block in blocks if block not in launched)))
    for block in launched:
        run_python(*TORCHRUN, write_script(tmp_path, block))


@pytest.mark.parametrize("name", ["hello", "parameter_server", "trainer_generator"])
def test_an_example_runs(name):
    if name != "hello":
        pytest.importorskip("torch")
    assert run_python(ROOT / f"examples/python/{name}.py").stdout
