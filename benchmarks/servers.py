"""How each server is configured, and what an acknowledgement from it promises."""

import json
import socket
import subprocess
import sysconfig
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from benchmarks import jars, kafka_jars

HOST = "127.0.0.1"
SYNCED = "synced"
COPIES = 2  # in a cluster
HAZELCAST_VERSION = "5.4.0"  # the last whose CP subsystem is free


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class Server(ABC):
    name: ClassVar[str]

    @property
    @abstractmethod
    def durability(self) -> str: ...

    def choose_port(self) -> int:
        return free_port()

    @abstractmethod
    def prepare(self, folder: Path, port: int) -> list[str]:
        """Do any one-time setup in `folder`, and return the command that serves from it."""


@dataclass(frozen=True)
class Plait(Server):
    name = "Plait"
    etcd: str = ""
    http: str = f"{HOST}:0"

    @property
    def durability(self) -> str:
        return SYNCED

    def prepare(self, folder: Path, port: int) -> list[str]:
        script = Path(sysconfig.get_path("scripts"), "plait")
        options = ["--listen", f"{HOST}:{port}", "--http", self.http]
        options += ["--etcd", self.etcd, "--replicas", str(COPIES)] if self.etcd else ["--shards", "4"]
        return [str(script), "serve", "--data", str(folder / "data"), *options]


@dataclass(frozen=True)
class Kafka(Server):
    name = "Kafka"
    sync: bool = False
    node: int = 0
    controllers: tuple[str, ...] = ()  # in a cluster, those of all its nodes
    format_options: tuple[str, ...] = ()
    # What kafka-server-start.sh and kafka-run-class.sh pass.
    jvm_options: tuple[str, ...] = (
        "-Xms1g",
        "-Xmx1g",
        "-XX:+UseG1GC",
        "-XX:MaxGCPauseMillis=20",
        "-XX:InitiatingHeapOccupancyPercent=35",
        "-XX:+ExplicitGCInvokesConcurrent",
        "-XX:MaxInlineLevel=15",
    )

    @property
    def durability(self) -> str:
        return SYNCED if self.sync else "not synced"

    def prepare(self, folder: Path, port: int) -> list[str]:
        config = folder / "server.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in self._settings(folder, port).items()))
        java = ["java", "-cp", kafka_jars.classpath()]
        storage_tool = [*java, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool"]
        options = [*self.format_options, *([] if self.controllers else ["--standalone"])]
        subprocess.run(
            [*storage_tool, "format", *options, "--cluster-id", "A" * 21 + "g", "--config", config],
            check=True,
            capture_output=True,
        )
        return [*java, *self.jvm_options, "kafka.Kafka", str(config)]

    def _settings(self, folder: Path, port: int) -> dict[str, object]:
        controller = self.controllers[self.node] if self.controllers else f"{HOST}:{free_port()}"
        listeners = f"PLAINTEXT://{HOST}:{port},CONTROLLER://{controller}"
        settings: dict[str, object] = {
            "process.roles": "broker,controller",
            "node.id": self.node,
            "listeners": listeners,
            "advertised.listeners": listeners,
            "controller.listener.names": "CONTROLLER",
            "log.dirs": folder / "data",
            # The kernel's own sizing beats the default 100 KB.
            "socket.send.buffer.bytes": -1,
            "socket.receive.buffer.bytes": -1,
            # Delete a finished run's files now, and not in the middle of a later run.
            "log.segment.delete.delay.ms": 50,
            "log.initial.task.delay.ms": 50,
            "group.initial.rebalance.delay.ms": 0,
            # A transaction that meets the last one's markers would wait 20 ms before it tried again.
            "add.partitions.to.txn.retry.backoff.ms": 1,
        }
        if self.controllers:
            settings["controller.quorum.voters"] = ",".join(
                f"{n}@{c}" for n, c in enumerate(self.controllers)
            )
            settings["replica.socket.receive.buffer.bytes"] = -1
        else:
            settings["controller.quorum.bootstrap.servers"] = controller
            settings["offsets.topic.replication.factor"] = 1
            settings["transaction.state.log.replication.factor"] = 1
            settings["transaction.state.log.min.isr"] = 1
        if self.sync:
            settings["log.flush.interval.messages"] = 1  # every topic's flush.messages
            if self.controllers:
                settings["min.insync.replicas"] = COPIES  # like Plait, it never acknowledges with fewer
        return settings


@dataclass(frozen=True)
class Hazelcast(Server):
    """One member. The CP subsystem needs three, and only the paid edition writes it to disk."""

    name = "Hazelcast"
    node: int = 0
    ports: tuple[int, ...] = ()  # of all members

    @property
    def durability(self) -> str:
        return "in memory only"

    def choose_port(self) -> int:
        return self.ports[self.node]

    def prepare(self, folder: Path, port: int) -> list[str]:
        network = {
            "port": {"port": port, "auto-increment": False},
            "interfaces": {"enabled": True, "interfaces": [HOST]},
            "join": {
                "auto-detection": {"enabled": False},
                "multicast": {"enabled": False},
                "tcp-ip": {"enabled": True, "member-list": [f"{HOST}:{each}" for each in self.ports]},
            },
        }
        properties = {
            "hazelcast.phone.home.enabled": "false",
            "hazelcast.socket.bind.any": "false",
            "hazelcast.local.localAddress": HOST,
            "hazelcast.wait.seconds.before.join": "0",
        }
        settings = {
            "network": network,
            "properties": properties,
            "cp-subsystem": {"cp-member-count": len(self.ports)},
            "metrics": {"enabled": False},
        }
        config = folder / "hazelcast.yaml"
        config.write_text(json.dumps({"hazelcast": settings}))
        return [
            *("java", "-cp", jars.classpath("com.hazelcast", ["hazelcast"], HAZELCAST_VERSION)),
            *("-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", f"-Dhazelcast.config={config}"),
            *(f"--add-opens={package}=ALL-UNNAMED" for package in _HAZELCAST_OPENS),
            "--add-exports=java.base/jdk.internal.ref=ALL-UNNAMED",
            "com.hazelcast.core.server.HazelcastMemberStarter",
        ]


# Hazelcast asks for these, for its best speed.
_HAZELCAST_OPENS = (
    *("java.base/java.lang", "java.base/sun.nio.ch", "java.management/sun.management"),
    "jdk.management/com.sun.management.internal",
)


@dataclass(frozen=True)
class Redis(Server):
    name = "Redis"
    sync: bool = False

    @property
    def durability(self) -> str:
        return SYNCED if self.sync else "synced each second"

    def prepare(self, folder: Path, port: int) -> list[str]:
        return [
            *("redis-server", "--bind", HOST, "--port", str(port), "--dir", str(folder)),
            *("--appendonly", "yes", "--appendfsync", "always" if self.sync else "everysec"),
            # Snapshots and rewrites would only take CPU from the measured work.
            *("--save", "", "--auto-aof-rewrite-percentage", "0"),
        ]


@dataclass(frozen=True)
class Nats(Server):
    name = "NATS"

    @property
    def durability(self) -> str:
        return "not synced"

    def prepare(self, folder: Path, port: int) -> list[str]:
        return ["nats-server", "--addr", HOST, "--port", str(port), "--jetstream", "--store_dir", str(folder)]
