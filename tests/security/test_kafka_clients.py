"""Real Kafka clients, over TLS and with each mechanism."""

import subprocess

import confluent_kafka
import kafka
import pytest

from tests.clients.foreign.conftest import java  # noqa: F401
from tests.security.secured import PASSWORD, unique
from tests.servers import require_program

MECHANISMS = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"]


@pytest.fixture
def name():
    return unique("kafka")


@pytest.fixture
def user(secured, name):
    return secured.new_user(f"read,write topic:{name}", f"write group:{name}", f"write transaction:{name}")


def librdkafka(secured, user, mechanism=MECHANISMS[0], **changed):
    return {
        "bootstrap.servers": secured.address,
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(secured.ca),
        "sasl.mechanism": mechanism,
        "sasl.username": user,
        "sasl.password": PASSWORD,
    } | {setting.replace("_", "."): value for setting, value in changed.items()}


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_confluent_kafka_writes_a_transaction_and_reads_it_in_a_group(secured, user, name, mechanism):
    producer = confluent_kafka.Producer(librdkafka(secured, user, mechanism, transactional_id=name))
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(name, b"value")
    producer.commit_transaction(60)
    consumer = confluent_kafka.Consumer(
        librdkafka(secured, user, mechanism, group_id=name, auto_offset_reset="earliest")
    )
    consumer.subscribe([name])
    assert consumer.poll(60).value() == b"value"
    consumer.commit(asynchronous=False)
    consumer.close()


def test_confluent_kafka_is_told_of_a_grant_that_it_lacks(secured, user):
    errors = []
    producer = confluent_kafka.Producer(librdkafka(secured, user))
    producer.produce("not-mine", b"value", on_delivery=lambda error, _: errors.append(error.name()))
    producer.flush(60)
    assert errors == ["TOPIC_AUTHORIZATION_FAILED"]
    with pytest.raises(confluent_kafka.KafkaException, match="TRANSACTIONAL_ID_AUTHORIZATION_FAILED"):
        confluent_kafka.Producer(librdkafka(secured, user, transactional_id="not-mine")).init_transactions(60)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"sasl_password": "wrong"}, "the user or the password is wrong"),
        ({"security_protocol": "SASL_PLAINTEXT"}, "takes only TLS"),
    ],
)
def test_confluent_kafka_is_told_why_it_cannot_log_in(secured, user, changed, words):
    errors = []
    producer = confluent_kafka.Producer(librdkafka(secured, user, **changed), error_cb=errors.append)
    while not errors:
        producer.poll(0.05)
    assert words in errors[0].str()


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_kafka_python_writes(secured, admin, user, name, mechanism):
    producer = kafka.KafkaProducer(
        bootstrap_servers=secured.address,
        security_protocol="SASL_SSL",
        ssl_cafile=str(secured.ca),
        sasl_mechanism=mechanism,
        sasl_plain_username=user,
        sasl_plain_password=PASSWORD,
    )
    producer.send(name, b"value").get(60)
    producer.close()
    assert [record.value for record in admin.read(name)] == [b"value"]


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_kcat_reads_the_ordered_view_of_what_it_may(secured, admin, user, name, mechanism):
    admin.append(unique("hidden"), "hidden")
    admin.append(name, "shown")
    settings = [f"-X{setting}={value}" for setting, value in librdkafka(secured, user, mechanism).items()]
    command = [require_program("kcat"), *settings, "-C", "-e", "-t", "__ordered", "-o", "beginning"]
    assert subprocess.run(command, capture_output=True, timeout=60).stdout == b"shown\n"


@pytest.mark.timeout(600)  # the first build downloads
def test_the_java_client_writes(java, secured, admin, name, tmp_path):  # noqa: F811
    admin.users.add(name, "an ascii password")
    admin.users.grant(name, "write", f"topic:{name}")
    (tmp_path / "client.properties").write_text(
        "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\n"
        f"ssl.truststore.type=PEM\nssl.truststore.location={secured.ca}\n"
        "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required"
        f' username="{name}" password="an ascii password";\n'
    )
    arguments = ["--bootstrap-server", secured.address, "--command-config", tmp_path / "client.properties"]
    command = [*java, "org.apache.kafka.tools.ConsoleProducer", *arguments, "--topic", name]
    subprocess.run(command, input=b"value\n", check=True, timeout=120)
    assert [record.value for record in admin.read(name)] == [b"value"]
