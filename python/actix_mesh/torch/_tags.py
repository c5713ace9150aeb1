"""The tags of sends and receives. Torch's have 32 bits, so the backend's own messages have ranges far from them."""

SPARSE = 1 << 62
MONITORED_BARRIER = 1 << 61


def of_user(tag: int) -> int:
    return tag & ((1 << 64) - 1)
