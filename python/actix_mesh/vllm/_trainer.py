"""The trainer's side of vLLM's weight transfer API."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch.distributed as dist
from vllm.distributed import weight_transfer
from vllm.distributed.weight_transfer import base

from actix_mesh_vllm import NAME

from .. import store
from ..errors import UpdateError
from ..store._dtensor import chunk
from ..store._pulls import DEFAULT_TIMEOUT
from ._replicas import Replicas
from ._settings import InFlight, InitInfo, UpdateInfo

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")


@dataclass(kw_only=True)
class TrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """`rank` is this process's own in `torch.distributed`, and rank 0 calls the engines."""

    backend: ClassVar[str] = NAME

    name: str
    """The feed's."""
    address: str | None = None
    """The store's, as the engines reach it too. By default it is the one that this process is attached to."""
    world_size: int | None = None
    """By default, all ranks of `torch.distributed` publish. With 1, rank 0 alone makes the calls."""
    cast: Any = None
    """The dtype in which float32 tensors are published."""
    publisher_options: Mapping[str, Any] = field(default_factory=dict)
    """Any other arguments of `store.publisher`."""

    # The engines get these, in their init info and in each update info.
    relay: bool | None = None
    overlap: bool = False
    in_flight: InFlight = "wait"
    timeout: float = DEFAULT_TIMEOUT


class TrainerEngine(base.TrainerWeightTransferEngine):  # type: ignore[misc]
    """Publishes each rank's own shards, and has the engines pull them. `trainer_init` makes one."""

    init_info_cls = TrainerInitInfo

    def __init__(self, info: TrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._world_size = _world_size(info)
        self._update = UpdateInfo(None, info.overlap, info.in_flight, info.timeout)

        address = InitInfo(info.name, info.address, info.relay).store_address()
        init_info = dataclasses.asdict(InitInfo(info.name, address, info.relay))
        self._replicas = Replicas(init_info, lambda client: isinstance(client, weight_transfer.LLMWeightSyncClient))

        options = {"cast": info.cast, **info.publisher_options, "rank": info.rank, "world_size": self._world_size}
        if options.get("direct"):
            raise ValueError("send_weights() comes after the step, and so needs snapshots; leave direct=True out")

        def start() -> store.Publisher:
            store.connect(address, timeout=info.timeout).get()
            return store.publisher(info.name, _weights_of(source, info.rank), **options).get()

        self._publisher = self._on_all_ranks(start)

    @classmethod
    def trainer_init(cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None) -> "Self":
        """Publishes the first version, and changes no engine. `client` may be a list, with one for each engine."""
        engine = cls(init_info, client, source)
        clients = list(client) if isinstance(client, list | tuple) else [client]

        try:
            engine._on_all_ranks(lambda: engine._replicas.add(clients if engine.is_sender else []))
        except BaseException:
            engine.shutdown()
            raise
        return engine

    def send_weights(self) -> None:
        """Publishes the next version, and returns on all ranks once every engine that lives has it."""
        self._replicas.look_for_dropped()
        version = self._on_all_ranks(lambda: self._publisher.publish().get())

        update = dataclasses.replace(self._update, version=version)
        self._on_all_ranks(lambda: self._replicas.update(dataclasses.asdict(update)))

    @property
    def version(self) -> int:
        """The last that was published."""
        return self._publisher.version

    @property
    def clients(self) -> list[Any]:
        """Those of the engines that have taken the last `send_weights()`. Only rank 0 has any."""
        return list(self._replicas.current)

    def add(self, client: Any) -> None:
        """Has one more engine take each version from the next on. It does nothing except on rank 0."""
        if self.is_sender:
            self._replicas.add([client])

    def remove(self, client: Any) -> None:
        self._replicas.remove(client)

    def shutdown(self) -> None:
        """The engines keep their weights, and new replicas can still start from them."""
        self._publisher.close()

    def _on_all_ranks(self, step: Callable[[], _T]) -> _T:
        """No rank goes on before all have taken the step, and all raise if one does."""
        if self._world_size == 1:
            return step()

        errors: list[str | None] = [None] * self._world_size
        try:
            result = step()
        except Exception as error:
            dist.all_gather_object(errors, str(error) or repr(error))
            raise

        dist.all_gather_object(errors, None)
        for rank, message in enumerate(errors):
            if message is not None:
                raise UpdateError(f"on the trainer's rank {rank}: {message}")
        return result


def _world_size(info: TrainerInitInfo) -> int:
    own = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    given = (info.rank, own[1] if info.world_size is None else info.world_size)

    if type(info.rank) is not int:
        raise TypeError(f"rank is a whole number, not {info.rank!r}")
    if given[1] == 1 and own[0] != 0 and info.rank != 0:
        raise ValueError("with world_size=1, only rank 0 calls trainer_init and send_weights")
    if given not in (own, (0, 1)):
        raise ValueError(
            f"this is rank {own[0]} of {own[1]} in torch.distributed, and not {given[0]} of {given[1]}; initialize "
            "that first, and give its rank. For other groups of ranks, use store.publisher"
        )
    return given[1]


def _weights_of(source: Any, rank: int) -> Any:
    """What `store.publisher` takes for it."""
    if source is None:
        raise ValueError("give a source, such as ModuleSource(model)")

    # A module's own state also has its buffers and adapters, and shards that this source would gather.
    if type(source) is weight_transfer.ModuleSource:
        return source._module
    if not isinstance(source, weight_transfer.WeightSource):
        return source
    if not source.implements_iter_local():
        return source.iter_full

    metadata = {meta.name: meta for meta in source.metadata}

    def shards() -> Iterator[tuple[str, Any]]:
        for name, local in source.iter_local():
            yield name, _shard_of(local, metadata[name], rank)

    return shards


def _shard_of(local: Any, meta: Any, rank: int) -> Any:
    """vLLM's placements cut as `torch.chunk` does, along the mesh's outer axis first."""
    if meta.placements is None:
        return local

    kept: list[Sequence[int]] = [range(size) for size in meta.shape]
    coordinates = _coordinates(meta.owners.index(rank), meta.mesh_shape)
    for placement, ranks, coordinate in zip(meta.placements, meta.mesh_shape, coordinates, strict=True):
        if isinstance(placement, weight_transfer.Shard):
            kept[placement.dim] = chunk(kept[placement.dim], ranks, coordinate)

    expected = tuple(map(len, kept))
    if 0 in expected and not local.numel():
        return store.Shard(local.new_empty(expected), meta.shape, [0] * len(kept))
    if tuple(local.shape) != expected:
        raise ValueError(f"{meta.name!r} has the shape {tuple(local.shape)} here, and by its placements {expected}")
    return store.Shard(local, meta.shape, [indices[0] for indices in kept])


def _coordinates(index: int, mesh_shape: Sequence[int]) -> list[int]:
    coordinates = []
    for size in reversed(mesh_shape):
        index, coordinate = divmod(index, size)
        coordinates.append(coordinate)
    return coordinates[::-1]
