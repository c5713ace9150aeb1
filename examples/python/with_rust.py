"""The other half of examples/with_python.rs, which says how to run the two."""

import numpy as np

from actix_mesh import store
from actix_mesh.rdma import RDMABuffer

random = np.random.default_rng()
memory = random.integers(0, 256, 100_000, dtype=np.uint8)
weight = random.standard_normal((300, 200), dtype=np.float32)

store.put("greeting", b"hello").get()
store.put("python-buffer", RDMABuffer(memory).to_bytes()).get()
store.put_state_dict({"layer": {"weight": weight}, "tag": b"v1", "step": 7}, "state").get()
publisher = store.publisher("from-python", {"weight": weight}).get()

# Rust publishes last too.
doubled = np.zeros_like(weight)
store.subscriber("from-rust", {"weight": doubled}).get().pull().get()
assert np.array_equal(doubled, 2 * weight)

assert store.get("reply").get() == b"HELLO"

reversed_memory = np.zeros_like(memory)
RDMABuffer.from_bytes(store.get("rust-buffer").get()).read_into(reversed_memory).get()
assert np.array_equal(reversed_memory, memory[::-1])

state = store.get_state_dict("state-without-pickles").get()
assert state.keys() == {"layer.weight", "tag"} and state["tag"] == b"v1"
assert np.array_equal(state["layer.weight"], weight)

store.put("done", True).get()
print("feeds, keys, bytes and handles have crossed both ways")
