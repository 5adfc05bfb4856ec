"""Kafka's own command-line tools, and so the Java producer, consumer and admin client."""

import json
import re
import subprocess

import pytest

pytestmark = pytest.mark.timeout(600)  # the first build downloads

CLASSES = {
    "topics": "org.apache.kafka.tools.TopicCommand",
    "configs": "org.apache.kafka.tools.ConfigCommand",
    "console-producer": "org.apache.kafka.tools.ConsoleProducer",
    "console-consumer": "org.apache.kafka.tools.consumer.ConsoleConsumer",
    "consumer-groups": "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
    "get-offsets": "org.apache.kafka.tools.GetOffsetShell",
    "delete-records": "org.apache.kafka.tools.DeleteRecordsCommand",
    "log-dirs": "org.apache.kafka.tools.LogDirsCommand",
    "cluster": "org.apache.kafka.tools.ClusterTool",
}
LINES = [f"key-{n % 7}\tvalue-{n}" for n in range(30)]


@pytest.fixture(scope="module")
def jvm(java):
    command = [*java, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "Tools"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


@pytest.fixture
def kafka(jvm, server):
    """`kafka("topics --list")` gives what `kafka-topics.sh --list` prints, and checks for errors."""

    def run(command, lines=(), fails=False):
        tool, *arguments = command.split()
        arguments += ["--bootstrap-server", server.address]
        call = {"tool": CLASSES[tool], "arguments": arguments, "stdin": "\n".join(lines)}
        print(json.dumps(call), file=jvm.stdin, flush=True)
        outcome = json.loads(jvm.stdout.readline())
        printed = outcome["stdout"] + outcome["stderr"]
        print(f"$ {command}\n{printed}")  # pytest shows it after a failure
        assert (outcome["status"] != 0) == fails
        assert fails or not re.search("Exception|Error|ERROR", printed)
        return printed if fails else outcome["stdout"]

    return run


def fill(kafka, partitions):
    kafka(f"topics --create --topic t --partitions {partitions}")
    kafka("console-producer --topic t --reader-property parse.key=true", LINES)


def consume(kafka, options, count):
    limits = f"--max-messages {count} --timeout-ms 60000"
    return kafka(f"console-consumer {options} {limits} --formatter-property print.key=true").splitlines()


def column(table, name):
    header, *rows = (line.split() for line in table.splitlines() if line.strip())
    return [row[header.index(name)] for row in rows]


def test_topics_are_created_described_grown_and_deleted(kafka):
    kafka("topics --create --topic t --partitions 2 --replication-factor 1 --config cleanup.policy=compact")
    assert "already exists" in kafka("topics --create --topic t", fails=True)
    assert kafka("topics --list").split() == ["t"]
    assert re.search(r"PartitionCount: 2\s.*cleanup.policy=compact", kafka("topics --describe --topic t"))

    kafka("topics --alter --topic t --partitions 4")
    assert "InvalidPartitions" in kafka("topics --alter --topic t --partitions 3", fails=True)
    led = re.findall(r"Partition: (\d)\s+Leader: \d", kafka("topics --describe --topic t"))
    assert led == ["0", "1", "2", "3"]

    kafka("topics --delete --topic t")
    assert kafka("topics --list").split() == []


def test_configs_are_set_described_and_removed(kafka):
    kafka("topics --create --topic t")
    kafka("configs --topic t --alter --add-config retention.ms=86400000,retention.bytes=1000000")
    kafka("configs --topic t --alter --delete-config retention.bytes")
    assert "no.such" in kafka("configs --topic t --alter --add-config no.such=1", fails=True)
    changed = kafka("configs --topic t --describe")
    assert "retention.ms=86400000" in changed and "retention.bytes" not in changed
    assert "retention.bytes=-1" in kafka("configs --topic t --describe --all")
    assert "num.partitions=" in kafka("configs --entity-type brokers --describe --all")


def test_a_group_consumes_and_is_described_reset_and_deleted(kafka):
    def lag():
        return sum(map(int, column(kafka("consumer-groups --describe --group g").split("\n\n")[-1], "LAG")))

    fill(kafka, partitions=3)
    first = consume(kafka, "--topic t --group g --from-beginning", 12)
    assert kafka("consumer-groups --list").split() == ["g"]
    assert column(kafka("consumer-groups --list --state"), "STATE") == ["Empty"]
    assert lag() == 18
    assert sorted(first + consume(kafka, "--topic t --group g", 18)) == sorted(LINES)
    assert lag() == 0

    kafka("consumer-groups --reset-offsets --group g --topic t --to-earliest --execute")
    assert lag() == 30
    assert sorted(consume(kafka, "--topic t --group g", 30)) == sorted(LINES)

    assert "Successful" in kafka("consumer-groups --delete-offsets --group g --topic t:0")
    assert "successful" in kafka("consumer-groups --delete --group g")
    assert kafka("consumer-groups --list").split() == []


def test_records_are_deleted_up_to_an_offset(kafka, tmp_path):
    fill(kafka, partitions=1)
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"version": 1, "partitions": [{"topic": "t", "partition": 0, "offset": 10}]}))
    assert "low_watermark: 10" in kafka(f"delete-records --offset-json-file {plan}")
    assert kafka("get-offsets --topic t --time earliest").split() == ["t:0:10"]
    assert kafka("get-offsets --topic t --time latest").split() == ["t:0:30"]
    assert consume(kafka, "--topic t --from-beginning", 20) == LINES[10:]


def test_the_cluster_and_its_disks_are_described(kafka):
    fill(kafka, partitions=1)
    assert re.fullmatch(r"Cluster ID: \S{8,}\n", kafka("cluster cluster-id"))
    (broker,) = json.loads(kafka("log-dirs --describe --topic-list t").splitlines()[-1])["brokers"]
    ((partition,),) = (folder["partitions"] for folder in broker["logDirs"])
    assert partition["partition"] == "t-0" and partition["size"] >= len("".join(LINES))


def test_the_console_consumer_reads_in_total_order(kafka):
    kafka("topics --create --topic t --partitions 3")
    kafka("console-producer --topic t --sync --timeout 0 --reader-property parse.key=true", LINES)
    assert consume(kafka, "--topic t.ordered --group g --from-beginning", 12) == LINES[:12]
    assert consume(kafka, "--topic t.ordered --group g", 18) == LINES[12:]
