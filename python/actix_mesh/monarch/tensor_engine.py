"""Importing from `monarch.tensor_engine` says what to use in its place."""

from . import _missing

raise _missing.import_error("actix_mesh.monarch", "tensor_engine", _missing.TOP_LEVEL)
