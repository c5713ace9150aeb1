"""Importing from `monarch.job` says what to use in its place."""

from . import _missing

raise _missing.import_error("actix_mesh.monarch", "job", _missing.TOP_LEVEL)
