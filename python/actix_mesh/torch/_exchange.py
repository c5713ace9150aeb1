"""Rounds of messages between the ranks of one join, through torch's store."""

import os
from datetime import timedelta

import torch.distributed as dist

from ..errors import GroupDeadlineError


def job_prefix() -> str:
    """What our keys start with. A store outlives torchrun's restarts."""
    return f"actix_mesh/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"


def root_of(store: dist.Store) -> dist.Store:
    """Each group gets the job's store under a prefix of its own. This is the store under all prefixes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


class Exchange:
    """One attempt to join. Every rank must go through the same topics, and use each of them once."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self._timeout = timeout

        # Torch uses a group's prefix again after destroy_process_group, so each attempt has keys of its own. Every rank
        # draws a ticket, and `size` tickets in a row make one attempt.
        self._counter = f"{job_prefix()}/{size}"
        self._attempt = (store.add(self._counter, 1) - 1) // size
        self.name = f"{self._counter}/{self._attempt}"

    def publish(self, topic: str, text: str) -> None:
        self.store.set(f"{self.name}/{topic}/{self.rank}", text)

    def all_gather(self, topic: str, text: str) -> list[str]:
        """Publishes this rank's text, and gives every rank's."""
        self.publish(topic, text)
        return self._wait_for({rank: f"{self.name}/{topic}/{rank}" for rank in range(self.size)})

    def receive(self, topic: str, sender: int) -> str:
        """What one rank has published."""
        return self._wait_for({sender: f"{self.name}/{topic}/{sender}"})[0]

    def _wait_for(self, keys_by_rank: dict[int, str]) -> list[str]:
        keys = list(keys_by_rank.values())
        try:
            self.store.wait(keys, self._timeout)
        except RuntimeError as error:
            missing = [rank for rank, key in keys_by_rank.items() if not self.store.check([key])]
            self._use_up_tickets()
            reason = f"ranks {missing} did not join within {self._timeout}; see their output, or raise the timeout"
            raise GroupDeadlineError(reason) from error

        return [self.store.get(key).decode() for key in keys]

    def _use_up_tickets(self) -> None:
        """Draws the tickets that are left of this failed attempt, so that all ranks of the next try are in one."""
        end = (self._attempt + 1) * self.size
        for _ in range(self.size):  # Each race that is lost here means that another rank has drawn one.
            drawn = self.store.add(self._counter, 0)
            if drawn >= end:
                return
            self.store.compare_set(self._counter, str(drawn), str(end))
