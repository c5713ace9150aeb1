"""Weight sync into vLLM: its weight transfer backend `actix_mesh`, and its load format of the same name.

A trainer needs only the names below. An engine needs no import, since vLLM finds the plug-in by its entry point.

| Process | Uses vLLM's API | Doesn't |
|---|---|---|
| each rank of the trainer | `_trainer.py` | `_replicas.py` drives the engines |
| an engine's core | `_calls.py`, `_core.py` | `_updates.py` fits an update between requests, with `_agreement.py` |
| each of its workers | `_worker.py`, `_model.py` | `_receiver.py` pulls into the tensors of `_landing.py` |
"""

import vllm

import actix_mesh_vllm

if not actix_mesh_vllm.is_tested(vllm.__version__):
    raise ImportError(
        f"actix_mesh has not been tested with vLLM {vllm.__version__}, and vLLM's weight API changes with each "
        f"release; install vLLM {actix_mesh_vllm.TESTED}"
    )

from ..errors import UpdateError
from ._trainer import TrainerEngine, TrainerInitInfo

# vLLM loads no plug-ins in a process that only trains.
actix_mesh_vllm.register()

__all__ = ["TrainerEngine", "TrainerInitInfo", "UpdateError"]
