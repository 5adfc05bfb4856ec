import os
import subprocess
from pathlib import Path

import pytest

from benchmarks import kafka_jars
from tests.servers import require_program

SOURCES = Path(__file__).parent
QUICK_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
_CLASSPATH_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath"


def build(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="session")
def java(tmp_path_factory):
    """The command that runs a class of Kafka's, or one from the folder `java`."""
    java, javac, maven = map(require_program, ("java", "javac", "mvn"))
    built = tmp_path_factory.mktemp("java")
    build(
        *(maven, "--batch-mode", "--quiet", "--file", SOURCES / "java/pom.xml", _CLASSPATH_GOAL),
        *(f"-Dkafka.version={kafka_jars.KAFKA_VERSION}", f"-Dmdep.outputFile={built / 'jars'}"),
    )
    classpath = os.pathsep.join([str(built), kafka_jars.classpath(), (built / "jars").read_text()])
    quickly = [f"-J{option}" for option in QUICK_JVM]
    build(javac, *quickly, "-proc:none", "-cp", classpath, "-d", built, *SOURCES.glob("java/*.java"))
    # A JVM that is killed leaves the native libraries that it unpacked.
    return [java, *QUICK_JVM, "-Xmx256m", f"-Djava.io.tmpdir={built}", "-cp", classpath]


@pytest.fixture(scope="session")
def franz_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("go") / "franz"
    build(
        *(require_program("go"), "build", "-buildvcs=false", "-o", program),
        cwd=SOURCES / "go",
        env=os.environ | {"CGO_ENABLED": "0"},  # so that it needs no C compiler
    )
    return program
