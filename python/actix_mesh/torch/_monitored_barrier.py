"""A barrier that names the ranks that didn't come. A collective's timeout names only those that it was waiting for."""

import contextlib

import torch

from .. import _native
from ..errors import GroupDeadlineError


def monitored_barrier(group: _native.Group, rank: int, size: int, tag: int, timeout: float | None) -> None:
    """Each rank reports to rank 0, which waits for at most `timeout`, and then tells all of them who was late."""
    nothing = torch.empty(0, device="cpu")
    is_late = torch.zeros(size, dtype=torch.bool, device="cpu")

    if rank == 0:
        reports = {other: group.recv(other, tag, nothing, timeout) for other in range(1, size)}
        for other, report in reports.items():
            try:
                report.wait()
            except RuntimeError:
                is_late[other] = True

        verdicts = {other: group.send(other, tag, is_late, None) for other in reports}
        for other, verdict in verdicts.items():
            # A rank that has gone since it reported did come.
            if not is_late[other]:
                with contextlib.suppress(RuntimeError):
                    verdict.wait()
    else:
        group.send(0, tag, nothing, None).wait()
        group.recv(0, tag, is_late, None).wait()

    if late := is_late.nonzero().flatten().tolist():
        raise GroupDeadlineError(f"ranks {late} did not reach the monitored barrier in time, or are gone")
