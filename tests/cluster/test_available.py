"""Available objects and flake ids on real servers, which are killed, and which lose etcd."""

import threading

import plait
from tests.cluster.clusters import run_plait
from tests.servers import wait_until


def totals(server):
    with plait.connect(server.address) as log:
        return log.available.counter("hits").get(), log.available.set("tags").members()


class Writer(threading.Thread):
    def __init__(self, server):
        super().__init__(daemon=True)
        self.log = plait.connect(server.address)
        self.working, self.added, self.unknown, self.tags, self.ids, self.reads = True, 0, 0, set(), [], []
        self.start()

    def run(self):
        hits, tags, ids = (
            self.log.available.counter("hits"),
            self.log.available.set("tags"),
            self.log.ids("tags"),
        )
        while self.working:
            self.ids.append(ids.next())
            tags.add(self.ids[-1])
            self.tags.add(self.ids[-1])
            try:
                self.reads.append(hits.add())
                self.added += 1
            except plait.OutcomeUnknown:
                self.unknown += 1


def test_nothing_is_lost_through_kills_while_etcd_is_down(cluster):
    writers = [Writer(server) for server in cluster.servers]

    def make_progress():
        for writer, before in [(writer, writer.added) for writer in writers]:
            wait_until(lambda writer=writer, before=before: writer.added > before + 20)

    make_progress()
    cluster.etcd.kill(0)
    for victims in (cluster.servers[:2], cluster.servers[1:]):
        for server in victims:
            server.kill()
        make_progress()
        for server in victims:
            server.launch()
        for server in victims:
            server.wait_listening()
    for writer in writers:
        writer.working = False
        writer.join()
        writer.log.close()
        assert writer.reads == sorted(writer.reads)

    tags = set().union(*(writer.tags for writer in writers))
    assert len(tags) == sum(len(writer.ids) for writer in writers)
    added, unknown = sum(w.added for w in writers), sum(w.unknown for w in writers)

    def converged():
        first, *others = map(totals, cluster.servers)
        return first[1] == tags and added <= first[0] <= added + unknown and others == [first, first]

    wait_until(converged)
    cluster.servers[0].kill()
    assert "intact" in run_plait("verify", cluster.servers[0].data)[0]
