"""How a group's leader shares out partitions. The names and results are those of Kafka's clients."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

from plait.wire.kafka.consumer import Assignment

# Takes each member's topics, in the members' order, and each topic's number of partitions.
Assignor = Callable[[Mapping[str, Sequence[str]], Mapping[str, int]], dict[str, Assignment]]


def round_robin(wishes: Mapping[str, Sequence[str]], counts: Mapping[str, int]) -> dict[str, Assignment]:
    shares: dict[str, Assignment] = {member: {} for member in wishes}
    turns = cycle([(member, set(topics)) for member, topics in wishes.items()])
    for topic in sorted(counts):
        for partition in range(counts[topic]):
            taker = next(member for member, topics in turns if topic in topics)
            shares[taker].setdefault(topic, []).append(partition)
    return shares


def ranges(wishes: Mapping[str, Sequence[str]], counts: Mapping[str, int]) -> dict[str, Assignment]:
    shares: dict[str, Assignment] = {member: {} for member in wishes}
    for topic, count in counts.items():
        takers = [member for member, topics in wishes.items() if topic in topics]
        each, extra = divmod(count, len(takers))
        for rank, member in enumerate(takers[:count]):
            first = rank * each + min(rank, extra)
            shares[member][topic] = list(range(first, first + each + (rank < extra)))
    return shares


ASSIGNORS: dict[str, Assignor] = {"roundrobin": round_robin, "range": ranges}
