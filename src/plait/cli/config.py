"""A server's settings. Each field of `Config` is a flag, an environment variable and a key of the file."""

import os
import re
import tomllib
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from cyclopts import Parameter

from plait.cli.failures import Misuse, describe
from plait.cli.logs import LogFormat, LogLevel
from plait.cli.units import parse_duration
from plait.clocks.detectors import DeadlineDetector
from plait.cluster.settings import ClusterSettings
from plait.errors import Invalid
from plait.runtime.bucket import open_bucket
from plait.runtime.etcd_settings import EtcdSettings
from plait.runtime.paths import expanded
from plait.runtime.secret_files import Reloaded, check_private, read_password
from plait.runtime.tls import Contexts, server_contexts
from plait.server.access import first_user
from plait.server.settings import DEFAULT_CONNECTIONS, EVERY_INTERFACE, Settings
from plait.storage.cold.tier import BucketSettings
from plait.wire.address import DEFAULT_ADDRESS, Address

DEFAULT_DATA = "plait-data"
DEFAULT_HTTP = "127.0.0.1:9093"
DEADLINE_SECONDS = 1.5  # what the phi detector allows a steady server

_PATHS = (
    "data",
    "tls_cert",
    "tls_key",
    "tls_ca",
    "first_user",
    "etcd_ca",
    "etcd_cert",
    "etcd_key",
    "etcd_password_file",
)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Config:
    """None means that the setting was not given."""

    data: Annotated[str | None, Parameter(env_var="PLAIT_DATA", metavar="DIR")] = None
    """The data directory; ./plait-data by default."""
    listen: Annotated[str | None, Parameter(env_var="PLAIT_LISTEN", metavar="HOST:PORT")] = None
    """Where clients connect; 127.0.0.1:9092 by default. Port 0 picks a free one."""
    advertise: Annotated[str | None, Parameter(env_var="PLAIT_ADVERTISE", metavar="HOST:PORT")] = None
    """The address at which Kafka clients and other servers reach this one, if it is not --listen."""
    http: Annotated[str | None, Parameter(env_var="PLAIT_HTTP", metavar="HOST:PORT|off")] = None
    """Where to serve the dashboard, metrics and probes; 127.0.0.1:9093 by default, if it is free."""
    http_names: Annotated[str | None, Parameter(env_var="PLAIT_HTTP_NAMES", metavar="NAME[,...]")] = None
    """More host names by which the dashboard and /metrics may be reached, such as a proxy's."""
    log_format: Annotated[LogFormat | None, Parameter(env_var="PLAIT_LOG_FORMAT")] = None
    """Log lines of text (the default), or of JSON."""
    log_level: Annotated[LogLevel | None, Parameter(env_var="PLAIT_LOG_LEVEL")] = None
    """The least that is logged; info by default."""
    shards: Annotated[int | None, Parameter(env_var="PLAIT_SHARDS", metavar="N")] = None
    """Be primary of at least this many shards; 4 for a new single server, and 1 in a cluster."""
    max_connections: Annotated[int | None, Parameter(env_var="PLAIT_MAX_CONNECTIONS", metavar="N")] = None
    """How many clients may be connected at once; 10,000 by default."""
    tls_cert: Annotated[str | None, Parameter(env_var="PLAIT_TLS_CERT", metavar="FILE")] = None
    """This server's certificate, as `plait init` makes one. With it, every connection uses TLS."""
    tls_key: Annotated[str | None, Parameter(env_var="PLAIT_TLS_KEY", metavar="FILE")] = None
    """That certificate's key."""
    tls_ca: Annotated[str | None, Parameter(env_var="PLAIT_TLS_CA", metavar="FILE")] = None
    """The authority that signed it, and by which a cluster's servers know each other."""
    first_user: Annotated[str | None, Parameter(env_var="PLAIT_FIRST_USER", metavar="FILE")] = None
    """The administrator, as `plait init` makes one. With it, every client must log in."""
    insecure: Annotated[bool | None, Parameter(env_var="PLAIT_INSECURE", negative="--no-insecure")] = None
    """Allow addresses beyond loopback without TLS and login. Whoever reaches one can do anything."""
    bucket: Annotated[str | None, Parameter(env_var="PLAIT_BUCKET", metavar="URL")] = None
    """Move old data to this bucket: s3://, gs://, az:// or a path. Credentials come from the environment."""
    bucket_after: Annotated[str | None, Parameter(env_var="PLAIT_BUCKET_AFTER", metavar="AGE|never")] = None
    """When data is old; 1d by default. With never, all of it comes back to the disk."""
    etcd: Annotated[str | None, Parameter(env_var="PLAIT_ETCD", metavar="URL[,...]")] = None
    """Join the cluster that this etcd orders, or found it."""
    replicas: Annotated[int | None, Parameter(env_var="PLAIT_REPLICAS", metavar="N")] = None
    """How many copies a new cluster keeps, from 1 to 3; 2 by default."""
    zone: Annotated[str | None, Parameter(env_var="PLAIT_ZONE", metavar="NAME")] = None
    """Where this server stands. A shard's copies are spread over zones."""
    detector: Annotated[Literal["phi", "deadline"] | None, Parameter(env_var="PLAIT_DETECTOR")] = None
    """When to suspect a silent server: phi (the default) adapts to it, and deadline waits 1.5 s."""
    icmp_probe: Annotated[bool | None, Parameter(env_var="PLAIT_ICMP_PROBE", negative="--no-icmp-probe")] = (
        None
    )
    """Ping a late server's host, to notice a dead host sooner."""
    etcd_ca: Annotated[str | None, Parameter(env_var="PLAIT_ETCD_CA", metavar="FILE")] = None
    """The authority that signed etcd's certificate; by default, the public ones."""
    etcd_cert: Annotated[str | None, Parameter(env_var="PLAIT_ETCD_CERT", metavar="FILE")] = None
    """A client certificate to show etcd."""
    etcd_key: Annotated[str | None, Parameter(env_var="PLAIT_ETCD_KEY", metavar="FILE")] = None
    """That certificate's key."""
    etcd_user: Annotated[str | None, Parameter(env_var="PLAIT_ETCD_USER", metavar="NAME")] = None
    """Log in to etcd as this user, with $PLAIT_ETCD_PASSWORD or --etcd-password-file."""
    etcd_password_file: Annotated[
        str | None, Parameter(env_var="PLAIT_ETCD_PASSWORD_FILE", metavar="FILE")
    ] = None
    """A file that holds that user's password."""
    # Never a flag, since every user of the machine can read a command line.
    etcd_password: Annotated[str | None, Parameter(parse=False)] = field(default=None, repr=False)

    def over(self, weaker: "Config") -> "Config":
        if self.etcd_password or self.etcd_password_file:  # two ways to give one setting
            weaker = replace(weaker, etcd_password=None, etcd_password_file=None)
        return replace(weaker, **{name: value for name, value in vars(self).items() if value is not None})

    def data_directory(self) -> Path:
        if self.data == "":  # more likely an unset shell variable than a wish to use this directory
            raise Misuse("data: the directory's name is empty")
        return expanded(self.data or DEFAULT_DATA)

    def http_address(self) -> Address | None:
        return None if self.http == "off" else _address("http", self.http) or Address.parse(DEFAULT_HTTP)

    def http_host_names(self) -> list[str]:
        names = (self.http_names or "").replace(",", " ").split()
        if wrong := [name for name in names if not re.fullmatch(r"[\w.-]+", name, re.ASCII)]:
            raise Misuse(f"http-names: {wrong[0]!r} is not a host name; give no scheme, port or wildcard")
        return names

    def settings(self) -> Settings:
        listen = _address("listen", self.listen) or Address.parse(DEFAULT_ADDRESS)
        advertise = _address("advertise", self.advertise)
        tls = self._tls((advertise or listen).host)
        admin = None if self.first_user is None else first_user.watch(self.first_user)
        try:
            return Settings(
                listen=listen,
                advertise=advertise,
                shards=self.shards,
                insecure=bool(self.insecure),
                tls=tls,
                first_user=admin,
                connections=DEFAULT_CONNECTIONS if self.max_connections is None else self.max_connections,
                cluster=self._cluster(),
                bucket=self._bucket(),
            )
        except Invalid as error:
            raise Misuse(str(error)) from None

    def _tls(self, host: str) -> Reloaded[Contexts] | None:
        if self.tls_cert is self.tls_key is self.tls_ca is None:
            return None
        if not (self.tls_cert and self.tls_key):
            raise Misuse("TLS needs both --tls-cert and --tls-key")
        if self.etcd is not None and not self.tls_ca:
            raise Misuse("a cluster with TLS needs --tls-ca, by which its servers know each other")
        is_reached = self.etcd is not None and host not in EVERY_INTERFACE  # or else Settings refuses it
        return server_contexts(self.tls_cert, self.tls_key, self.tls_ca or None, host if is_reached else None)

    def _bucket(self) -> BucketSettings | None:
        if self.bucket is None:
            if self.bucket_after is not None:
                raise Misuse("bucket-after says when data moves to a bucket, so it needs --bucket")
            return None
        if self.bucket_after is None:
            return BucketSettings(open_bucket(self.bucket))
        age = None if self.bucket_after == "never" else parse_duration(self.bucket_after)
        return BucketSettings(
            open_bucket(self.bucket), None if age is None else age // timedelta(milliseconds=1)
        )

    def _cluster(self) -> ClusterSettings | None:
        if self.etcd is None:
            for name, value in vars(self).items():
                for_cluster = name.startswith("etcd_") or name in (
                    "replicas",
                    "zone",
                    "detector",
                    "icmp_probe",
                )
                if for_cluster and value is not None and value is not False:
                    raise Misuse(f"{name.replace('_', '-')} is a setting of a cluster, so it needs --etcd")
            return None
        if self.etcd_key:
            check_private(self.etcd_key, "the key for etcd")
        etcd = EtcdSettings(
            [self.etcd], self.etcd_ca, self.etcd_cert, self.etcd_key, self.etcd_user, self._etcd_password()
        )
        if not self.insecure and (url := etcd.exposed()):
            raise Misuse(
                f"refusing to reach etcd at {url} without TLS: anyone on the way could control the cluster,"
                " and read its users' password hashes; use https://, or pass --insecure"
            )
        from plait.runtime import icmp
        from plait.runtime.etcd import Etcd  # it loads grpc, which a single server does without

        cluster = ClusterSettings(partial(Etcd, etcd), self.replicas, self.zone or "")
        if self.detector == "deadline":
            cluster = replace(cluster, detector=partial(DeadlineDetector, DEADLINE_SECONDS))
        if self.icmp_probe:
            icmp.require_icmp()
            cluster = replace(cluster, probe=icmp.host_answers)
        return cluster

    def _etcd_password(self) -> str | None:
        if self.etcd_password_file is None:
            return self.etcd_password
        return read_password(self.etcd_password_file, "the password for etcd")


def choose(given: Config | None, path: Path | None) -> Config:
    """`given` has the flags, and the environment variables that stand for flags."""
    secrets = Config(etcd_password=os.environ.get("PLAIT_ETCD_PASSWORD") or None)
    return (given or Config()).over(secrets).over(load(path) if path else Config())


def load(path: Path) -> Config:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        known = [setting.name for setting in fields(Config)]
        if unknown := [name for name in table if name not in known]:
            raise ValueError(f"there is no setting {unknown[0]!r}; the settings are {', '.join(known)}")
        config = msgspec.convert(table, Config)
        if config.etcd_password:
            check_private(path, "the password for etcd")
    except OSError as error:
        raise Invalid(f"cannot read the settings in {describe(error)}") from None
    except UnicodeError:
        raise Misuse(f"{path} is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Misuse(f"{path}: {str(error).replace(' | null', '').replace('`$.', '`')}") from None
    paths: dict[str, Any] = {
        name: str(path.parent / expanded(table[name])) for name in _PATHS if table.get(name)
    }
    if config.bucket and "://" not in config.bucket:
        paths["bucket"] = str(path.parent / expanded(config.bucket))
    return replace(config, **paths)


def _address(name: str, text: str | None) -> Address | None:
    try:
        return None if text is None else Address.parse(text)
    except Invalid as error:
        raise Misuse(f"{name}: {error}") from None
