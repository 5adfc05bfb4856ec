"""Which of Kafka's calls are served, and in which versions."""

from enum import IntEnum


class Api(IntEnum):
    """Named as in Kafka's schemas, which are looked up by these names."""

    Produce = 0
    Fetch = 1
    ListOffsets = 2
    Metadata = 3
    OffsetFetch = 9
    FindCoordinator = 10
    ApiVersions = 18
    CreateTopics = 19
    DeleteTopics = 20
    InitProducerId = 22
    OffsetForLeaderEpoch = 23


def _versions(first: int, last: int) -> range:
    return range(first, last + 1)


SERVED: dict[int, range] = {
    Api.Produce: _versions(3, 8),  # from record format v2 to the last one that is not flexible
    Api.Fetch: _versions(4, 11),  # likewise
    Api.ListOffsets: _versions(1, 7),  # 7 can ask for the highest timestamp
    # Clients trust leader epochs from 9 on, and need topic ids to accept that a new topic's epoch is 0 again.
    Api.Metadata: _versions(0, 12),
    Api.OffsetFetch: _versions(1, 5),
    Api.FindCoordinator: _versions(0, 2),  # without 0, librdkafka does not use lz4
    Api.ApiVersions: _versions(0, 4),
    Api.CreateTopics: _versions(2, 4),
    Api.DeleteTopics: _versions(1, 5),
    Api.InitProducerId: _versions(0, 4),
    Api.OffsetForLeaderEpoch: _versions(2, 4),
}

# librdkafka before 2.11.1 silently stops compressing unless Produce is offered from version 0.
ADVERTISED = SERVED | {Api.Produce: range(SERVED[Api.Produce].stop)}
