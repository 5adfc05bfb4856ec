"""`plait serve`."""

import logging
import resource
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from plait.cli.config import Config, choose
from plait.cli.environment import strays
from plait.cli.failures import Misuse
from plait.cli.logs import log_to_stderr
from plait.dashboard.service import HttpService
from plait.errors import Error, Removed, Unavailable
from plait.log.log import Log
from plait.runtime.heap import keep_heap_small
from plait.server.local import check_exposure, run_server
from plait.server.settings import Settings
from plait.wire.address import Address

# The second is the most that macOS grants, whatever its hard limit says.
WANTED_OPEN_FILES = (1 << 20, 10_240)

logger = logging.getLogger("plait")


def serve(
    *,
    given: Config | None = None,
    config: Annotated[Path | None, Parameter(env_var="PLAIT_CONFIG", metavar="FILE")] = None,
) -> int:
    """Run a server until Ctrl-C or SIGTERM.

    Args:
        config: A TOML file of these settings. Flags beat the environment, which beats the file.
    """
    chosen = choose(given, config)
    log_to_stderr(chosen.log_format or "text", chosen.log_level or "info")
    for stray in strays():
        if stray.meant_for_server:  # without it, the server might run with no login, or outside its cluster
            raise Misuse(str(stray))
        logger.warning("%s", stray)
    _raise_open_files_limit()
    keep_heap_small()
    try:
        _serve(chosen.data_directory(), chosen.settings(), chosen)
    except Error as failure:
        if chosen.log_format != "json" or isinstance(failure, Misuse):
            raise
        logger.error("%s", failure, extra={"event": "failed"})
        return 1
    logger.info("stopped", extra={"event": "stopped"})
    return 0


def _serve(data: Path, settings: Settings, chosen: Config) -> None:
    http = _open_http(chosen, settings)

    def ready(address: Address, log: Log) -> None:
        if http:
            http.watch(address, log)
            logger.info("dashboard and metrics at %s", http.url, extra={"event": "http", "url": http.url})
        fields = {"event": "listening", "address": str(address)}
        logger.info("listening on %s with data in %s", address, data.absolute(), extra=fields)

    try:
        run_server(data, settings, ready)
    except Removed as end:
        logger.info("%s", end, extra={"event": "removed"})
    finally:
        if http:
            http.close()


def _open_http(chosen: Config, settings: Settings) -> HttpService | None:
    """Only an address that was asked for must be had, since one machine may run several servers."""
    address, asked = chosen.http_address(), chosen.http is not None
    if not address or (not asked and address.port == settings.listen.port):
        return None
    check_exposure(address, settings.may_be_exposed)
    names = [socket.gethostname(), (settings.advertise or settings.listen).host, *chosen.http_host_names()]
    try:
        return HttpService(address, settings, names)
    except Unavailable as error:
        if asked:
            raise
        logger.info("no dashboard or metrics until --http names a free port (%s)", error)
        return None


def _raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in WANTED_OPEN_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return
