"""`plait serve`."""

import logging
import resource
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from plait.cli.config import Config, choose
from plait.errors import Removed
from plait.log.log import Log
from plait.server.local import run_server
from plait.wire.address import Address

# The second is the most that macOS grants, whatever its hard limit says.
WANTED_OPEN_FILES = (1 << 20, 10_240)

logger = logging.getLogger("plait")


def serve(
    *,
    given: Config | None = None,
    config: Annotated[Path | None, Parameter(env_var="PLAIT_CONFIG", metavar="FILE")] = None,
) -> None:
    """Run a server until Ctrl-C or SIGTERM.

    Args:
        config: A TOML file of these settings. Flags beat the environment, which beats the file.
    """
    chosen = choose(given, config)
    data, settings, http = chosen.data_directory(), chosen.settings(), chosen.http_address()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO, force=True)
    _raise_open_files_limit()
    with ExitStack() as resources:
        health = None
        if http:
            from plait.server.health import HealthServer

            health = resources.enter_context(closing(HealthServer(http, settings.insecure)))

        def ready(address: Address, log: Log) -> None:
            if health:
                health.watch(log)
                logger.info("health checks at http://%s/healthz and /readyz", health.address)
            logger.info("listening on %s with data in %s", address, data.absolute())

        try:
            run_server(data, settings, ready)
        except Removed as end:
            logger.info("%s", end)
    logger.info("stopped")


def _raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in WANTED_OPEN_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return
