"""A plain HTTP client, and servers that have an HTTP port."""

import json
import re
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPMessage, HTTPSConnection
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

WITH_HTTP = ("--http", "127.0.0.1:0")


class Answer(NamedTuple):
    status: int
    text: str
    headers: HTTPMessage


def get(address, path, tls=None, **headers):
    connect = partial(HTTPSConnection, context=tls) if tls else HTTPConnection
    with closing(connect(str(address), timeout=30)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return Answer(response.status, response.read().decode(), response.headers)


def get_json(address, path, **options):
    answer = get(address, path, **options)
    assert answer.status == 200, answer.text
    return json.loads(answer.text)


def http_of(server):
    return re.search(r"metrics at https?://(127\.0\.0\.1:\d+)", server.output())[1]


def scrape(address, **options):
    """Each sample's value, by its name and then its labels' values in the order of their names."""
    answer = get(address, "/metrics", **options)
    assert answer.status == 200, answer.text
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(answer.text)
        for sample in family.samples
    }


def register_job(log):
    """The job "totals", which reads "orders" and has no worker."""
    import polars as pl

    from plait.streams import Job, admin

    job = Job("totals", recover_within="2s")
    job.source("orders", schema={"amount": pl.Int64}).sink("copies")
    admin.register(job, log, until_end=False)
