"""The package's exceptions. A bad argument is a plain `ValueError` or `TypeError`."""


class MeshError(Exception):
    """The base of them all."""


class DeadlineError(MeshError, TimeoutError):
    """A timeout passed."""


class ForkError(MeshError, RuntimeError):
    """A forked process used something that belongs to its parent's proc."""


class SpawnError(MeshError):
    """Procs or actors could not be started, or a launcher's ranks could not meet."""


class DeliveryError(MeshError):
    """A message got no reply, most often because its actor or its proc is gone."""

    actor: str | None = None
    """The actor's name, if the message was a call of an endpoint."""
    rank: int | None = None
    """That actor's rank in the mesh that it was spawned on."""

    def __init__(self, message: str, undelivered: bool = False) -> None:
        super().__init__(message)
        self.undelivered = undelivered
        """True if the endpoint has not run and never will. Otherwise that is unknown."""


class PortClosedError(DeliveryError):
    """A channel's receiver has been closed or dropped, or a port that takes one answer has had it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, undelivered=True)


class ActorError(MeshError):
    """An endpoint or a constructor raised. After an endpoint's exception, the actor lives on."""

    def __init__(
        self,
        place: str,
        type_name: str,
        message: str,
        remote_traceback: str,
        pickled: bytes,
        actor: str | None,
        rank: int | None,
    ) -> None:
        super().__init__(place, type_name, message, remote_traceback, pickled, actor, rank)
        self.actor = actor
        self.rank = rank
        """The actor's rank in the mesh that it was spawned on."""
        self.type_name = type_name
        self.message = message
        self.remote_traceback = remote_traceback
        self._place = place
        self._pickled = pickled

    @property
    def exception(self) -> BaseException | None:
        """A copy of what was raised, or None if it doesn't survive pickling."""
        import pickle

        try:
            original: BaseException = pickle.loads(self._pickled)
        except Exception:
            return None
        return original

    def __str__(self) -> str:
        return f"{self._place} raised {self.type_name}: {self.message}\n\n{self.remote_traceback.rstrip()}"

    def __repr__(self) -> str:
        return f"ActorError({self.type_name}: {self.message})"


class GroupError(MeshError, RuntimeError):
    """An op of the `torch.distributed` backend failed. The message names the rank at fault."""


class RankGoneError(GroupError):
    """A rank has died or left, so its group can run no more collectives."""


class GroupDeadlineError(GroupError, DeadlineError):
    """A rank did not make its call in time."""


class RdmaError(MeshError):
    """A transfer or an exposure failed."""


class RevokedError(RdmaError):
    """The buffer was dropped, or the actor that exposed it has stopped."""


class OwnerGoneError(RdmaError):
    """The buffer's proc has ended."""


class StaleError(RdmaError):
    """The owner was updating the buffer during the read. Read again."""


class AccessError(RdmaError, PermissionError):
    """The buffer is read-only, or only its owner may do that."""


class StoreError(MeshError):
    """The store, weight sync or a checkpoint failed."""


class StoreFullError(StoreError, MemoryError):
    """No volume has room for a put. Nothing was changed."""


class VersionGoneError(StoreError):
    """The publisher no longer keeps that version."""


class UpdateError(StoreError):
    """An inference engine has not taken a version. The message names the workers that failed, and why."""


class _SourceLostError(StoreError):
    """The trainer went while a version was being read. A pull then starts again."""


class MixedError(StoreError):
    """The weights hold no single version until another pull succeeds. After a failed pull, `__cause__` says why."""
