"""Maps keys to partitions as Kafka's Java client does: murmur2, less its sign, modulo the count."""

from collections import defaultdict
from collections.abc import Sequence

_SEED = 0x9747B28C
_MULTIPLIER = 0x5BD1E995
_LANE_ONE = (1).to_bytes(8, "little")


def partitions_for(keys: Sequence[bytes], partitions: int) -> list[int]:
    distinct: defaultdict[int, list[bytes]] = defaultdict(list)
    for key in set(keys):
        distinct[len(key)].append(key)
    placed: dict[bytes, int] = {}
    for length, same in distinct.items():
        placed.update(zip(same, map(partitions.__rmod__, _murmur2(same, length)), strict=True))
    return list(map(placed.__getitem__, keys))


def _murmur2(keys: list[bytes], length: int) -> Sequence[int]:
    """The low 31 bits of the hashes of keys that have one length.

    Each key has a 64-bit lane of one long integer, which is room for the product of two 32-bit
    numbers. So each step of the hash is a single operation for all the keys.
    """
    padding = bytes(-length % 4)
    words_per_key = (length + 3) // 4
    words = memoryview(padding.join(keys) + padding).cast("I")
    lanes = bytearray(8 * len(keys))
    low_halves = memoryview(lanes).cast("I")[::2]
    ones = int.from_bytes(_LANE_ONE * len(keys), "little")
    mask = ones * 0xFFFFFFFF

    state = ones * (_SEED ^ length)
    for column in range(words_per_key):
        low_halves[:] = words[column::words_per_key]
        word = int.from_bytes(lanes, "little")
        if column < length // 4:
            word = word * _MULTIPLIER & mask
            word ^= word >> 24 & mask
            state = (state * _MULTIPLIER ^ word * _MULTIPLIER) & mask
        else:
            state = (state ^ word) * _MULTIPLIER & mask
    state ^= state >> 13 & mask
    state = state * _MULTIPLIER & mask
    state = (state ^ state >> 15) & ones * 0x7FFFFFFF
    return memoryview(state.to_bytes(len(lanes), "little")).cast("Q")
