"""`plait mirror`."""

import asyncio
import logging
import os
import signal
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import plait
from plait.cli.failures import Misuse, describe
from plait.cli.mirroring import marks
from plait.cli.mirroring.brokers import Brokers, Login
from plait.cli.mirroring.copying import Mirror, Task
from plait.cli.options import CONNECT_TIMEOUT_SECONDS, Flag, Json, Server, misuse_if_invalid
from plait.cli.output import print_json, say
from plait.cli.progress import Progress
from plait.cli.units import counted
from plait.client.login import as_login
from plait.client.session import parse_servers
from plait.runtime.secret_files import check_private, read_password
from plait.wire.scram import SHA_256
from plait.wire.topics import check_topic_name

PASSWORD_VARIABLE = "PLAIT_MIRROR_PASSWORD"

File = Annotated[Path | None, Parameter(metavar="FILE")]
Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]


def mirror(
    source: Annotated[str, Parameter(metavar="HOST:PORT[,...]")],
    /,
    *topics: str,
    once: Flag = False,
    skip_removed: Flag = False,
    tls: Flag = False,
    tls_ca: File = None,
    tls_cert: File = None,
    tls_key: File = None,
    sasl: Mechanism | None = None,
    sasl_user: Annotated[str | None, Parameter(metavar="NAME")] = None,
    sasl_password_file: File = None,
    server: Server = None,
    json: Json = False,
) -> None:
    """Copy topics from Kafka into Plait, and follow them. Run it again to go on where it stopped.

    Args:
        source: One or more of Kafka's brokers.
        topics: By default all, with those that are made later.
        once: Stop at the source's present end.
        skip_removed: Pass over records that the source removed before they were copied, instead of failing.
        tls: Reach the source over TLS.
        tls_ca: Who signed the source's certificate; by default, the public authorities.
        tls_cert: A client certificate, in PEM.
        tls_key: Its key, if that is in a file of its own.
        sasl: Log in to the source with this mechanism.
        sasl_user: Who logs in.
        sasl_password_file: Holds the password; by default it is $PLAIT_MIRROR_PASSWORD.
    """
    with misuse_if_invalid():
        seeds, servers = parse_servers(source), parse_servers(server)
        for topic in topics:
            check_topic_name(topic)
    if marks.TOPIC in topics:
        raise Misuse(f"{marks.TOPIC!r} cannot be copied: it is where mirrors keep their progress")
    if key := tls_key or tls_cert:
        check_private(key, "the certificate's key")
    context = _tls_context(tls_ca, tls_cert, tls_key) if tls or tls_ca or tls_cert or tls_key else None
    login = Login(context, sasl, sasl_user, _password(sasl, sasl_user, sasl_password_file))
    if sasl == "PLAIN" and not context:
        say("without --tls, the password is sent in the clear")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # the mirror words each failure itself
    task = Task(list(dict.fromkeys(topics)), not once, skip_removed)
    done = asyncio.run(
        _run(task, Brokers("the source", seeds, login), Brokers("Plait", servers, _own_login()), server)
    )
    if json:
        print_json({"topics": done.topics, "records": done.records})
    else:
        say(f"copied {counted(done.records, 'record')} of {counted(len(done.topics), 'topic')}")


async def _run(task: Task, source: Brokers, target: Brokers, server: str | None) -> Mirror:
    def report(mirror: Mirror) -> None:
        done, behind = mirror.records, mirror.behind
        progress.show(f"copied {counted(done, 'record')}; {behind} to go", done, done + behind)

    async with plait.aconnect(server, connect_timeout=CONNECT_TIMEOUT_SECONDS) as log:
        mirror = Mirror(task, source, target, log, report)
        running = asyncio.create_task(mirror.run())
        if task.follow:  # then there is no other way to end, so this is no failure
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        with Progress() as progress:
            try:
                await asyncio.wait([running])
            finally:
                running.cancel()
                with suppress(asyncio.CancelledError):
                    await running
    return mirror


def _own_login() -> Login:
    """The mirror writes to Plait as a Kafka client."""
    login = as_login(None)
    contexts = login.tls_contexts()
    return Login(contexts() if contexts else None, SHA_256, login.user, login.password)


def _tls_context(ca: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext:
    def no_passphrase() -> str:
        raise Misuse("the client's key is encrypted; give one without a passphrase")

    if key and not cert:
        raise Misuse("--tls-key needs --tls-cert")
    loading = f"--tls-ca {ca}"
    try:
        context = ssl.create_default_context(cafile=ca)
        loading = f"--tls-cert {cert} with its key"
        if cert:
            context.load_cert_chain(cert, key, no_passphrase)
    except OSError as error:
        raise Misuse(f"cannot load {loading}: {describe(error)}") from None
    return context


def _password(mechanism: str | None, user: str | None, file: Path | None) -> str | None:
    if not (mechanism or user or file):
        return None
    password = read_password(file) if file else os.environ.get(PASSWORD_VARIABLE)
    if not (mechanism and user and password):
        raise Misuse(f"a login needs --sasl, --sasl-user, and --sasl-password-file or ${PASSWORD_VARIABLE}")
    return password
