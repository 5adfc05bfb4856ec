"""Apache Kafka's jars, resolved once by Maven and kept in the user's cache folder."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.errors import BenchmarkError

KAFKA_VERSION = "4.4.0"

_POM = """\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>plait</groupId><artifactId>benchmarks</artifactId><version>0</version>
  <dependencies>{}</dependencies>
</project>
"""
_DEPENDENCY = (
    "<dependency><groupId>org.apache.kafka</groupId><artifactId>{}</artifactId>"
    f"<version>{KAFKA_VERSION}</version></dependency>"
)
_COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"


def classpath() -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jars = cache / "plait-benchmarks" / f"kafka-{KAFKA_VERSION}"
    if not jars.is_dir():
        _download(jars)
    return os.pathsep.join(str(jar) for jar in sorted(jars.glob("*.jar")))


def _download(jars: Path) -> None:
    print(f"Fetching Kafka {KAFKA_VERSION} into {jars}", file=sys.stderr)
    jars.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place at the end, so that an interrupted download is never taken for a whole one.
    with tempfile.TemporaryDirectory(dir=jars.parent) as staging:
        dependencies = "".join(_DEPENDENCY.format(name) for name in ("kafka_2.13", "kafka-tools"))
        Path(staging, "pom.xml").write_text(_POM.format(dependencies))
        command = ["mvn", "--batch-mode", "--quiet", _COPY_GOAL, "-DoutputDirectory=jars"]
        try:
            maven = subprocess.run(command, cwd=staging, capture_output=True, text=True)
        except FileNotFoundError:
            raise BenchmarkError("mvn is not installed; it is needed to fetch Kafka") from None
        if maven.returncode:
            raise BenchmarkError(f"Maven could not fetch Kafka:\n{maven.stdout}{maven.stderr}")
        Path(staging, "jars").rename(jars)
