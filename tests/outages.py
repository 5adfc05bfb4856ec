"""What a server in this process would know during an outage. The simulation has the real ones."""

from unittest.mock import patch

from plait.log.archive import Archive, End


def stale_ends(topic):
    """As on a server that holds none of the topic, while no replica answers."""
    ends = Archive.ends

    async def last_known(archive, partitions, **options):
        return [
            End.of(partition, 0, 0, stale=True)
            if archive._state.topic_of(partition.key).name == topic
            else end
            for partition, end in zip(partitions, await ends(archive, partitions, **options), strict=True)
        ]

    return patch.object(Archive, "ends", last_known)
