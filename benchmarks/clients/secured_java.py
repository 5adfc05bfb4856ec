"""Kafka's Java client, with TLS and login."""

from typing import Any

from benchmarks.clients.kafka_java import JavaClient
from benchmarks.secured import LOGIN_MODULE, PASSWORD, USER, secret

_COMMON = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-256"}


class SecuredJavaClient(JavaClient):
    def _settings(self, **settings: object) -> dict[str, Any]:
        login = {"ssl.ca.location": str(secret("ca.pem")), "sasl.username": USER, "sasl.password": PASSWORD}
        return super()._settings(**settings) | _COMMON | login

    def _java_settings(self, settings: dict[str, object]) -> dict[str, str]:
        login = {
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": secret("ca.pem"),
            "sasl.jaas.config": f'{LOGIN_MODULE} username="{USER}" password="{PASSWORD}";',
        }
        return super()._java_settings(settings | _COMMON | login)
