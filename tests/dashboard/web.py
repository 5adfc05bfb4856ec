"""A plain HTTP client, and servers that have an HTTP port."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection, HTTPMessage
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

WITH_HTTP = ("--http", "127.0.0.1:0")


class Answer(NamedTuple):
    status: int
    text: str
    headers: HTTPMessage


def get(address, path, method="GET", body=None, **headers):
    with closing(HTTPConnection(str(address), timeout=30)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return Answer(response.status, response.read().decode(), response.headers)


def get_json(address, path):
    answer = get(address, path)
    assert answer.status == 200, answer.text
    return json.loads(answer.text)


def http_of(server):
    return re.search(r"metrics at http://(127\.0\.0\.1:\d+)", server.output())[1]


def scrape(address):
    """Each sample's value, by its name and then its labels' values in the order of their names."""
    answer = get(address, "/metrics")
    assert answer.status == 200, answer.text
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(answer.text)
        for sample in family.samples
    }
