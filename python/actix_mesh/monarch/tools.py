"""Importing from `monarch.tools` says what to use in its place."""

from . import _missing

raise _missing.import_error("actix_mesh.monarch", "tools", _missing.TOP_LEVEL)
