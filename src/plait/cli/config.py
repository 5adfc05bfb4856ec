"""A server's settings. Each field of `Config` is a flag, an environment variable and a key of the file."""

import tomllib
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from plait.cli.failures import Misuse, describe
from plait.cluster.settings import ClusterSettings
from plait.errors import Invalid
from plait.runtime.etcd_settings import EtcdSettings
from plait.server.settings import Settings
from plait.wire.address import DEFAULT_ADDRESS, Address

DEFAULT_DATA = "plait-data"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Config:
    """None means that the setting was not given."""

    data: Annotated[str | None, Parameter(env_var="PLAIT_DATA", metavar="DIR")] = None
    """The data directory; ./plait-data by default."""
    listen: Annotated[str | None, Parameter(env_var="PLAIT_LISTEN", metavar="HOST:PORT")] = None
    """Where clients connect; 127.0.0.1:9092 by default. Port 0 picks a free one."""
    advertise: Annotated[str | None, Parameter(env_var="PLAIT_ADVERTISE", metavar="HOST:PORT")] = None
    """The address that Kafka clients are told; by default, the one they reached."""
    http: Annotated[str | None, Parameter(env_var="PLAIT_HTTP", metavar="HOST:PORT|off")] = None
    """Where to serve /healthz and /readyz; off by default."""
    shards: Annotated[int | None, Parameter(env_var="PLAIT_SHARDS", metavar="N")] = None
    """Keep at least this many shards open; a new log gets 4."""
    insecure: Annotated[bool | None, Parameter(env_var="PLAIT_INSECURE", negative="--no-insecure")] = None
    """Allow addresses beyond loopback. Whoever reaches one can read and delete everything."""
    etcd: Annotated[str | None, Parameter(env_var="PLAIT_ETCD", metavar="URL[,...]")] = None
    """Join the cluster that this etcd orders, or found it."""
    replicas: Annotated[int | None, Parameter(env_var="PLAIT_REPLICAS", metavar="N")] = None
    """How many copies a new cluster keeps, from 1 to 3; 2 by default."""
    zone: Annotated[str | None, Parameter(env_var="PLAIT_ZONE", metavar="NAME")] = None
    """Where this server stands. A shard's copies are spread over zones."""

    def over(self, weaker: "Config") -> "Config":
        return replace(weaker, **{name: value for name, value in vars(self).items() if value is not None})

    def data_directory(self) -> Path:
        if self.data == "":  # more likely an unset shell variable than a wish to use this directory
            raise Misuse("data: the directory's name is empty")
        return Path(self.data or DEFAULT_DATA).expanduser()

    def http_address(self) -> Address | None:
        return None if self.http == "off" else _address("http", self.http)

    def settings(self) -> Settings:
        listen = _address("listen", self.listen) or Address.parse(DEFAULT_ADDRESS)
        advertise = _address("advertise", self.advertise)
        try:
            return Settings(
                listen=listen,
                advertise=advertise,
                shards=self.shards,
                insecure=bool(self.insecure),
                cluster=self._cluster(),
            )
        except Invalid as error:
            raise Misuse(str(error)) from None

    def _cluster(self) -> ClusterSettings | None:
        if self.etcd is None:
            return None
        from plait.runtime.etcd import Etcd

        return ClusterSettings(partial(Etcd, EtcdSettings([self.etcd])), self.replicas, self.zone or "")


def load(path: Path) -> Config:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        known = [field.name for field in fields(Config)]
        if unknown := [name for name in table if name not in known]:
            raise ValueError(f"there is no setting {unknown[0]!r}; the settings are {', '.join(known)}")
        config = msgspec.convert(table, Config)
    except OSError as error:
        raise Invalid(f"cannot read the settings in {describe(error)}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise Misuse(f"{path}: {str(error).replace(' | null', '').replace('`$.', '`')}") from None
    if config.data:
        return replace(config, data=str(path.parent / Path(config.data).expanduser()))
    return config


def _address(name: str, text: str | None) -> Address | None:
    try:
        return None if text is None else Address.parse(text)
    except Invalid as error:
        raise Misuse(f"{name}: {error}") from None
