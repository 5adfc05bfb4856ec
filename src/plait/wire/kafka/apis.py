"""Which of Kafka's calls are served, and in which versions."""

from enum import IntEnum


class Api(IntEnum):
    """Named as in Kafka's schemas, which are looked up by these names."""

    Produce = 0
    Fetch = 1
    ListOffsets = 2
    Metadata = 3
    OffsetCommit = 8
    OffsetFetch = 9
    FindCoordinator = 10
    JoinGroup = 11
    Heartbeat = 12
    LeaveGroup = 13
    SyncGroup = 14
    DescribeGroups = 15
    ListGroups = 16
    SaslHandshake = 17
    ApiVersions = 18
    CreateTopics = 19
    DeleteTopics = 20
    DeleteRecords = 21
    InitProducerId = 22
    OffsetForLeaderEpoch = 23
    AddPartitionsToTxn = 24
    AddOffsetsToTxn = 25
    EndTxn = 26
    TxnOffsetCommit = 28
    DescribeAcls = 29
    DescribeConfigs = 32
    AlterConfigs = 33
    DescribeLogDirs = 35
    SaslAuthenticate = 36
    CreatePartitions = 37
    DeleteGroups = 42
    IncrementalAlterConfigs = 44
    ListPartitionReassignments = 46
    OffsetDelete = 47
    DescribeCluster = 60
    DescribeTransactions = 65
    ListTransactions = 66


def _versions(first: int, last: int) -> range:
    return range(first, last + 1)


SERVED: dict[int, range] = {
    Api.Produce: _versions(3, 8),  # from record format v2 to the last one that is not flexible
    Api.Fetch: _versions(4, 11),  # likewise
    Api.ListOffsets: _versions(1, 7),  # 7 can ask for the highest timestamp
    # Clients trust leader epochs from 9 on, and need topic ids to accept that a new topic's epoch is 0 again.
    Api.Metadata: _versions(0, 12),
    Api.OffsetCommit: _versions(0, 8),
    Api.OffsetFetch: _versions(1, 7),  # 7 can wait out a transaction's offsets
    Api.FindCoordinator: _versions(0, 4),  # without 0, librdkafka does not use lz4
    Api.JoinGroup: _versions(0, 9),
    Api.Heartbeat: _versions(0, 4),
    Api.LeaveGroup: _versions(0, 5),
    Api.SyncGroup: _versions(0, 5),
    Api.DescribeGroups: _versions(0, 5),
    Api.ListGroups: _versions(0, 5),
    Api.SaslHandshake: _versions(1, 1),  # after version 0, the login is outside Kafka's framing
    Api.ApiVersions: _versions(0, 4),
    Api.CreateTopics: _versions(0, 7),  # Faust sends 1, whatever is offered
    Api.DeleteTopics: _versions(0, 6),
    Api.DeleteRecords: _versions(0, 2),
    Api.InitProducerId: _versions(0, 4),
    Api.OffsetForLeaderEpoch: _versions(2, 4),
    Api.AddPartitionsToTxn: _versions(0, 3),  # later ones are for brokers
    Api.AddOffsetsToTxn: _versions(0, 3),
    Api.EndTxn: _versions(0, 3),
    Api.TxnOffsetCommit: _versions(0, 3),  # 3 fences by the group's generation
    Api.DescribeAcls: _versions(0, 3),  # to say, as Kafka does, that there are none
    Api.DescribeConfigs: _versions(0, 4),
    Api.AlterConfigs: _versions(0, 2),
    Api.DescribeLogDirs: _versions(0, 4),
    Api.SaslAuthenticate: _versions(0, 2),
    Api.CreatePartitions: _versions(0, 3),
    Api.DeleteGroups: _versions(0, 2),
    Api.IncrementalAlterConfigs: _versions(0, 1),
    Api.ListPartitionReassignments: _versions(0, 0),
    Api.OffsetDelete: _versions(0, 0),
    Api.DescribeCluster: _versions(0, 2),
    Api.DescribeTransactions: _versions(0, 0),
    Api.ListTransactions: _versions(0, 0),
}

# librdkafka before 2.11.1 silently stops compressing unless Produce is offered from version 0, and
# does not log in unless SaslHandshake is.
ADVERTISED = SERVED | {api: range(SERVED[api].stop) for api in (Api.Produce, Api.SaslHandshake)}
