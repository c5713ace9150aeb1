"""Importing from `monarch.config` says what to use in its place."""

from . import _missing

raise _missing.import_error("actix_mesh.monarch", "config", _missing.TOP_LEVEL)
