import importlib.util
from contextlib import ExitStack

import pytest

if importlib.util.find_spec("vllm") is None:
    reason = "there is no vLLM, whose CPU build needs micromamba and a processor with AVX2"

    def pytest_pycollect_makemodule(module_path, parent):
        return Skipped.from_parent(parent, path=module_path)

    class Skipped(pytest.Module):
        def collect(self):
            pytest.skip(reason, allow_module_level=True)

else:
    from servers import Store


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def served():
    """This process can attach to only one store."""
    from actix_mesh import store

    with Store() as served:
        store.connect(served.address).get()
        yield served
