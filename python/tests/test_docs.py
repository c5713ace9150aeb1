"""The manual's code and the examples, run as scripts."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import TORCHRUN, run_python, write_script
from programs import Program, free_address

ROOT = Path(__file__).parents[2]
PAGES = """
    getting-started python python-buffers ports monarch supervision weight-sync layouts collectives metrics watching
"""


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES.split())
def test_the_code_in_the_manual_runs(tmp_path, page):
    """A page's blocks form one script. One that needs a launcher starts with a comment that says so."""
    pytest.importorskip("torch")
    blocks = python_blocks(page)
    launched = [block for block in blocks if block.startswith("# torchrun")]
    assert blocks
    run_python(write_script(tmp_path, "\n".join(block for block in blocks if block not in launched)))
    for block in launched:
        run_python(*TORCHRUN, write_script(tmp_path, block))


def test_the_separate_programs_of_the_manual_find_each_other():
    pytest.importorskip("torch")
    address = free_address()
    trainer, generator = (block.replace("127.0.0.1:7000", address) for block in python_blocks("separate-programs"))

    with ExitStack() as stack:
        Program(stack, "-m", "actix_mesh", "serve", address)
        Program(stack, "-c", trainer)
        following = Program(stack, "-c", generator)
        versions = [int(following.line().split()[1]) for _ in range(2)]
        assert versions[0] < versions[1]


@pytest.mark.parametrize("name", ["hello", "parameter_server", "trainer_generator"])
def test_an_example_runs(name):
    if name != "hello":
        pytest.importorskip("torch")
    assert run_python(ROOT / f"examples/python/{name}.py").stdout
