"""The stream engines, and one running job. All read from and write to the same Plait server."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.errors import BenchmarkError
from benchmarks.usage import Usage

JOBS = Path(__file__).parent / "jobs"
ENVIRONMENTS = Path.home() / ".cache" / "plait-benchmarks"


@dataclass(frozen=True)
class Engine:
    """A peer gets an environment of its own.

    `windows` has, for each work, how many windows' worth of events a run has. They should take several times
    as long as the engine's start, whose own spread would otherwise decide the figure.
    """

    name: str
    key: str
    guarantee: str
    windows: dict[str, int] = field(hash=False)
    packages: tuple[str, ...] = ()
    takes_many_keys: bool = True

    def command(self) -> list[str]:
        script = str(JOBS / f"on_{self.key}.py")
        if not self.packages:
            return [sys.executable, "-m", "plait", "run", script]
        folder = ENVIRONMENTS / self.packages[0].replace("==", "-")
        if not (done := folder / "installed").exists():
            for step in (
                ["venv", "--clear", "--python", "3.11", folder],
                ["pip", "install", "--compile-bytecode", "--python", folder, *self.packages],
            ):
                if subprocess.run(["uv", "--quiet", *step], cwd=tempfile.gettempdir()).returncode:
                    raise BenchmarkError(f"{self.name} could not be installed")
            done.touch()
        return [str(folder / "bin" / "python"), script]


PLAIT = Engine("Plait", "plait", "exactly once", {"windows": 15, "function": 25})
ENGINES = [
    PLAIT,
    Engine("Quix Streams", "quix", "exactly once", {"windows": 1, "function": 2}, ("quixstreams==3.28.1",)),
    Engine(
        "Bytewax",
        "bytewax",
        "at least once",
        {"windows": 2, "function": 4},
        ("bytewax==0.21.1", "confluent-kafka", "msgspec"),
        takes_many_keys=False,  # with a million, a run had not ended after 100 s
    ),
    # It cannot be imported with the latest opentelemetry-sdk.
    Engine(
        "Pathway",
        "pathway",
        "at least once",
        {"windows": 2, "function": 15},
        ("pathway==0.33.0", "opentelemetry-sdk<1.40"),
    ),
]


@dataclass(frozen=True)
class RunningJob:
    process: subprocess.Popen[bytes]
    usage: Usage

    def check(self) -> None:
        if self.process.poll():
            raise BenchmarkError(f"the job exited with status {self.process.returncode}")


@contextmanager
def running(
    command: list[str], server: str, work: str, source: str, name: str, scratch: Path
) -> Iterator[RunningJob]:
    """It writes to the topic `name`. It inherits no setting, so none can turn telemetry on."""
    orders = {"PLAIT_SERVER": server, "JOB_WORK": work, "JOB_INPUT": source, "JOB_NAME": name}
    with tempfile.TemporaryDirectory(prefix="plait-job-", dir=scratch) as folder:
        with (output := Path(folder) / "output.log").open("wb") as file:
            environment = orders | {"PATH": os.environ["PATH"], "HOME": folder}
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        job = RunningJob(process, Usage(process.pid))
        try:
            yield job
        except BenchmarkError as error:
            error.add_note(f"--- the job's last output ---\n{output.read_text(errors='replace')[-2000:]}")
            raise
        finally:
            for each in job.usage.processes():
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
