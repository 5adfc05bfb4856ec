"""Real `plait run` processes, and what they have written."""

import json
import os
import subprocess
import textwrap
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import plait
from plait import streams
from tests.servers import PLAIT, wait_until

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 100


def job_file(folder, code, name="job.py"):
    path = folder / name
    path.write_text("import polars as pl\nfrom plait.streams import Job, agg\n" + textwrap.dedent(code))
    return path


def plait_command(address, *arguments):
    command = [*PLAIT, *map(str, arguments)]
    return subprocess.run(
        command, env=_environment(address), capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )


class Launched:
    def __init__(self, address, file, *arguments, prefix=()):
        self._output = file.with_suffix(".log")
        with self._output.open("a") as output:
            command = [*prefix, *PLAIT, "run", str(file), *arguments]
            self.process = subprocess.Popen(command, env=_environment(address), stdout=output, stderr=output)

    def output(self):
        return self._output.read_text()

    def wait(self):
        assert self.process.wait(PATIENCE_SECONDS) == 0, self.output()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def append(log, topic, rows, **options):
    return log.append_many(topic, [json.dumps(row) for row in rows], **options)


def rows_of(log, topic):
    with suppress(plait.NotFound):
        return [json.loads(record.value) for record in log.read(topic)]
    return []


def written(log, topics):
    return defaultdict(list, {topic: rows_of(log, topic) for topic in topics})


def await_job(log, name, condition, seconds=PATIENCE_SECONDS):
    def check():
        time.sleep(0.1)
        with suppress(plait.NotFound, plait.Unavailable):
            job = streams.describe(log, name)
            assert job.failure is None, job.failure
            return condition(job) and job

    return wait_until(check, seconds)


def _environment(address):
    return os.environ | {"PLAIT_SERVER": address, "PYTHONPATH": str(ROOT)}
