"""Settings that pick or change tensors' names."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Rename = Callable[[str], str | None]
"""Gives the published name for one of the caller's own, or None to leave that out."""

Choice = str | Iterable[str] | Callable[[str], object]
"""Patterns as a shell has them, or a test of a name."""


def renamer(rename: Rename | Mapping[str, str | None] | None) -> Rename:
    if rename is None:
        return lambda name: name
    if not callable(rename) and not isinstance(rename, Mapping):
        raise TypeError(f"rename is a function of a name, or a mapping of names, not a {type(rename).__name__}")

    def checked(name: str) -> str | None:
        new: Any = rename.get(name, name) if isinstance(rename, Mapping) else rename(name)
        if new is not None and not isinstance(new, str):
            raise TypeError(f"rename gave {new!r} for {name!r}; give a name, or None to leave it out")
        return new

    return checked


def chooser(setting: str, choice: Choice) -> Callable[[str], object]:
    if callable(choice):
        return choice

    patterns = list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{setting} is a pattern such as '*_proj.weight', several, or a test of a name, not {choice!r}")

    # A list of all a model's names must not take the square of its length.
    names = set(patterns)
    wild = [pattern for pattern in patterns if not set("*?[").isdisjoint(pattern)]
    return lambda name: name in names or any(fnmatch.fnmatchcase(name, pattern) for pattern in wild)
