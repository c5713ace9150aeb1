"""The options of a collective, in both of the forms that a process group's methods take."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple


class _Options(NamedTuple):
    """It has the names that torch's own classes have."""

    reduceOp: Any
    rootRank: int
    timeout: timedelta | None


def options(given: Sequence[Any], named: dict[str, Any], *names: str) -> Any:
    """Torch passes one object. Direct callers may pass the values `names` and `timeout`, by position or by name."""
    if len(given) == 1 and not named and hasattr(given[0], "timeout"):
        return given[0]
    if not given and named.keys() == {"opts"}:
        return options([named["opts"]], {}, *names)

    names += ("timeout",)
    if len(given) > len(names) or not named.keys() <= set(names[len(given) :]):
        raise TypeError(f"after its tensors, this collective takes an options object, or else {', '.join(names)}")
    values = dict(zip(names, given, strict=False)) | named
    return _Options(values.get("op"), int(values.get("root") or 0), values.get("timeout"))
