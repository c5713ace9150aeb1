"""What a vLLM that doesn't use us sees of us."""

import models
import pytest
from servers import Program, Server

UNTESTED = """
import sys, vllm
vllm.__version__ = "0.37.0"

from vllm.config.load import LoadConfig
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins

load_general_plugins()
assert "actix_mesh_vllm" in sys.modules and "actix_mesh" not in sys.modules

for use in (
    lambda: get_model_loader(LoadConfig(load_format="actix_mesh")),
    lambda: WeightTransferEngineFactory._resolve_engine("actix_mesh"),
):
    try:
        use()
    except ImportError as error:
        print(error)
"""


def test_importing_actix_mesh_imports_no_vllm(stack):
    script = "import sys, actix_mesh.actor, actix_mesh.store, actix_mesh_vllm; assert 'vllm' not in sys.modules"
    stack.enter_context(Program("-c", script)).finish()


def test_an_untested_vllm_runs_and_is_refused_by_name_only_where_it_names_us(stack):
    log = stack.enter_context(Program("-c", UNTESTED)).finish()
    assert log.count("has not been tested with vLLM 0.37.0") == 2


@pytest.mark.slow
def test_a_server_that_doesnt_name_us_loads_only_the_entry_point(stack, tmp_path):
    models.llama(0).save_pretrained(tmp_path)
    server = stack.enter_context(Server(tmp_path, "--skip-tokenizer-init", backend=None)).ready()
    assert server.call_workers("list_modules", "actix_mesh") == [["actix_mesh_vllm"]]
