"""A peer's jars, resolved once by Maven and kept in the user's cache folder."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.errors import BenchmarkError

_POM = """\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>plait</groupId><artifactId>benchmarks</artifactId><version>0</version>
  <dependencies>{}</dependencies>
</project>
"""
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
_COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"


def classpath(group: str, artifacts: list[str], version: str) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jars = cache / "plait-benchmarks" / f"{group.rpartition('.')[2]}-{version}"
    if not jars.is_dir():
        _download(jars, "".join(_DEPENDENCY.format(group, name, version) for name in artifacts))
    return os.pathsep.join(str(jar) for jar in sorted(jars.glob("*.jar")))


def _download(jars: Path, dependencies: str) -> None:
    print(f"Fetching {jars.name} into {jars.parent}", file=sys.stderr)
    jars.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place at the end, so that an interrupted download is never taken for a whole one.
    with tempfile.TemporaryDirectory(dir=jars.parent) as staging:
        Path(staging, "pom.xml").write_text(_POM.format(dependencies))
        command = ["mvn", "--batch-mode", "--quiet", _COPY_GOAL, "-DoutputDirectory=jars"]
        try:
            maven = subprocess.run(command, cwd=staging, capture_output=True, text=True)
        except FileNotFoundError:
            raise BenchmarkError(f"mvn is not installed; it is needed to fetch {jars.name}") from None
        if maven.returncode:
            raise BenchmarkError(f"Maven could not fetch {jars.name}:\n{maven.stdout}{maven.stderr}")
        Path(staging, "jars").rename(jars)
