"""A Kafka Streams application with `exactly_once_v2`, a repartition and a state store, under kill -9."""

import random
import signal
import subprocess
import time
from collections import Counter, defaultdict

import pytest
from confluent_kafka import Producer

from tests.clients.foreign.topics import create_topics, everything
from tests.servers import wait_until

pytestmark = pytest.mark.timeout(900)  # the first build downloads

WORDS = [f"word-{n}" for n in range(12)]
PATIENCE_SECONDS = 180


class WordCount:
    """The application in `java/WordCount.java`, and its input."""

    def __init__(self, java, server, folder):
        self.fed = Counter()
        self._server = server
        self._command = [*java, "WordCount", server.address, folder / "state"]
        self._random = random.Random(4)
        self._producer = Producer(
            {"bootstrap.servers": server.address, "enable.idempotence": True, "log_level": 0}
        )

    def start(self):
        self._process = subprocess.Popen(self._command)  # pytest shows its log after a failure

    def kill(self):
        self._process.kill()
        self._process.wait()

    def counts(self, isolation="read_committed"):
        assert self._process.poll() is None, "the application has ended"
        return everything(self._server, "counts", isolation)

    def work(self):
        """Feed it until it has committed more counts."""
        before = len(self.counts())

        def has_committed():
            self._feed()
            return len(self.counts()) > before

        wait_until(has_committed, PATIENCE_SECONDS)

    def freeze_in_transaction(self):
        """Stop it at a moment when it has written counts, and not committed them."""

        def uncommitted():
            written = len(self.counts("read_uncommitted"))
            return written - len(self.counts())

        def is_caught():
            self._process.send_signal(signal.SIGCONT)
            self._feed()
            time.sleep(self._random.uniform(0, 0.3))
            self._process.send_signal(signal.SIGSTOP)
            return uncommitted() > aborted and uncommitted() > aborted  # twice: a commit may be on its way

        self.catch_up()
        aborted = uncommitted()
        wait_until(is_caught, PATIENCE_SECONDS)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def catch_up(self):
        wait_until(lambda: len(self.counts()) >= self.fed.total(), PATIENCE_SECONDS)

    def _feed(self):
        for _ in range(10):
            words = self._random.choices(WORDS, k=5)
            self.fed.update(words)
            self._producer.produce("lines", " ".join(words), key=str(self.fed.total()))
        assert self._producer.flush(PATIENCE_SECONDS) == 0


@pytest.fixture
def application(java, server, tmp_path):
    create_topics(server, "lines", "counts")
    application = WordCount(java, server, tmp_path)
    application.start()
    yield application
    application.kill()


def test_counts_are_exact_although_the_server_and_the_application_are_killed(application, server):
    application.work()

    application.freeze_in_transaction()
    assert "Traceback" not in server.output()
    server.kill()
    server.start()
    application.thaw()

    application.freeze_in_transaction()
    application.kill()
    application.start()  # it discards its store, and rebuilds it from the changelog

    application.work()
    application.catch_up()
    counts = defaultdict(list)
    for word, count in application.counts():
        counts[word].append(int(count))
    assert counts == {word: list(range(1, times + 1)) for word, times in application.fed.items()}
