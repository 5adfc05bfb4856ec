"""Plait and Kafka with TLS and login: one certificate, SCRAM-SHA-256, and an ordinary user."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import plait
from benchmarks.servers import HOST, Kafka, Plait, free_port
from plait.cli.init import init

USER, PASSWORD = "benchmark", "only-on-loopback"
LOGIN_MODULE = "org.apache.kafka.common.security.scram.ScramLoginModule required"
_VARIABLE = "BENCHMARK_SECRETS"


@contextmanager
def new_secrets() -> Iterator[None]:
    """The clients that are started within it find them through the environment."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, {_VARIABLE: folder}):
        init(Path(folder))
        yield


def secret(name: str) -> Path:
    return Path(os.environ[_VARIABLE], name)


def add_user(address: str) -> None:
    with plait.connect(address, login=secret("client.toml")) as log:
        log.users.add(USER, PASSWORD)
        log.users.grant(USER, "manage", "topic:topic-*")


@dataclass(frozen=True)
class SecuredPlait(Plait):
    def prepare(self, folder: Path, port: int) -> list[str]:
        return [*super().prepare(folder, port), "--config", str(secret("plait.toml"))]


@dataclass(frozen=True)
class SecuredKafka(Kafka):
    """It has no authorizer, and so does less than Plait."""

    format_options: tuple[str, ...] = ("--add-scram", f"SCRAM-SHA-256=[name={USER},password={PASSWORD}]")

    def _settings(self, folder: Path, port: int) -> dict[str, object]:
        settings = super()._settings(folder, port)
        listeners = str(settings["listeners"]).replace("PLAINTEXT", "SASL_SSL")
        (keys := folder / "keys.pem").write_text(
            secret("server.key").read_text() + secret("server.pem").read_text()
        )
        return settings | {
            **dict.fromkeys(
                ("listeners", "advertised.listeners"), f"{listeners},PLAINTEXT://{HOST}:{free_port()}"
            ),
            "listener.security.protocol.map": "SASL_SSL:SASL_SSL,PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms": "SCRAM-SHA-256",
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": f"{LOGIN_MODULE};",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keys,
        }
