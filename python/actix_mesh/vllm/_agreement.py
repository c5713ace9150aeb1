"""How all the workers that compute together end on one version."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, Protocol

from ..errors import UpdateError
from ._receiver import Receiver, Report
from ._settings import UpdateInfo

_MIXED = "The weights are mixed, so the engine serves nothing until an update succeeds."
_UNCHANGED = "No weight has changed."


class Ask(Protocol):
    """Calls a method on each worker's receiver, and gives all the answers."""

    def __call__(self, method: Callable[..., Any], *args: Any) -> list[Any]: ...


def settle(ask: Ask, update: UpdateInfo, reports: list[Report]) -> Generator[None, None, None]:
    """Ends once all have prepared the same version, and yields before each further poll. Nothing is written."""
    while True:
        _check_none_failed(reports)
        versions = {report.version for report in reports}

        if None in versions:
            yield
            reports = ask(Receiver.poll)
        elif len(versions) == 1:
            return
        elif len({trainer for _, trainer in filter(None, versions)}) > 1:
            raise UpdateError(f"the trainer has restarted between two workers' reads; update again. {_state(reports)}")
        else:
            newest, _ = max(filter(None, versions))
            reports = ask(Receiver.catch_up, replace(update, version=newest))


def without_state(error: UpdateError) -> str:
    """Its causes alone."""
    return str(error).removesuffix(_MIXED).removesuffix(_UNCHANGED).rstrip()


def check_written(reports: list[Report]) -> int:
    """The version that all now have."""
    _check_none_failed(reports, is_mixed(reports))
    if is_mixed(reports):
        found = ", ".join(f"{report.worker} has {report.version and report.version[0]}" for report in reports)
        raise UpdateError(f"the workers have ended on different versions or trainers: {found}. {_MIXED}")

    assert reports[0].version is not None
    return reports[0].version[0]


def is_mixed(reports: list[Report]) -> bool:
    """From the reports of a write: whether it has left the workers with no single version between them."""
    return any(report.is_mixed for report in reports) or len({report.version for report in reports}) > 1


def _state(reports: list[Report], has_mixed: bool = False) -> str:
    if has_mixed or any(report.is_mixed for report in reports):
        return _MIXED
    return _UNCHANGED


def _check_none_failed(reports: list[Report], has_mixed: bool = False) -> None:
    by_error: dict[str, list[str]] = {}
    for report in reports:
        if report.error is not None:
            by_error.setdefault(report.error, []).append(report.worker)

    if by_error:
        causes = "; ".join(f"on {', '.join(workers)}: {error}" for error, workers in by_error.items())
        raise UpdateError(f"the update has failed {causes.rstrip('.')}. {_state(reports, has_mixed)}")
