"""The table of commands, and the one place where failures become exit statuses."""

import logging
import os
import signal
import sys
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

import plait
from plait.cli.environment import strays
from plait.cli.failures import Misuse, describe
from plait.errors import Error

# A command's module is imported only when it runs, so none pays for another's libraries.
COMMANDS = {
    "demo": ("demo:demo", "Write, kill -9 the server, and check the order, all on temporary data."),
    "serve": ("serve:serve", "Run a server until Ctrl-C or SIGTERM."),
    "cluster": ("cluster:cluster", "Run etcd and three servers on this machine, to try a cluster out."),
    "append": ("append:append", "Append files or standard input to a topic, one record a line."),
    "read": ("read:read", "Print records in the total order."),
    "export": ("export:export", "Write topics to a Parquet file, or as JSON lines."),
    "mirror": ("mirror:mirror", "Copy topics from Kafka into Plait, resumably and without duplicates."),
    "status": ("status:status", "Show the log's health. Exits 0 only if appends can succeed now."),
    "topic": ("topic:app", "Create, list, describe, configure, trim and delete topics."),
    "group": ("group:app", "List, describe, reset and delete consumer groups."),
    "run": ("run:run", "Run the stream job that a file defines."),
    "job": ("job:app", "List, describe and reset stream jobs, and switch their standby modes."),
    "lock": ("lock:lock", "Run a command while holding a lock."),
    "object": ("objects:app", "List, describe and delete shared objects: who holds a lock, and who waits."),
    "cache": ("cache:app", "Tell file caches of changes made without Plait, and show what they save."),
    "shard": ("shard:app", "List, add and finalize shards."),
    "server": ("server:app", "List, drain, undrain and remove a cluster's servers."),
    "init": ("init:init", "Make certificates and a first user, for one server or a cluster."),
    "user": ("user:app", "Add and remove users, and grant or revoke what they may do."),
    "recover": ("recover:recover", "Rebuild a lost or rolled-back etcd from the servers."),
    "backup": ("backup:app", "Back up a running log at one cut; list, verify and prune backups."),
    "restore": ("backup:restore", "Make a data directory from a backup."),
    "verify": ("verify:verify", "Check every checksum in a stopped server's data. Exits 1 on damage."),
    "truncate": ("truncate:truncate", "Give up a damaged journal from the damage on. This loses records."),
}


def main() -> NoReturn:
    logging.basicConfig(format="plait: %(message)s")
    if sys.argv[1:2] != ["serve"]:  # which is stricter, and has a log of its own
        for stray in strays():
            if stray.meant and not stray.meant_for_server:
                logging.getLogger("plait").warning("%s", stray)
    try:
        status = _app()(print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        _fail(f"{' '.join(str(error).split())} See --help.", 2)
    except Misuse as error:
        _fail(str(error), 2)
    except BrokenPipeError:
        _discard_output()
        sys.exit(0)  # the reader has all that it wants
    except (Error, OSError) as error:
        _fail(describe(error), 1)
    except KeyboardInterrupt:
        # Dying of the signal, unlike exiting, also stops the shell loop that ran this command.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        raise
    sys.exit(status)


def _app() -> App:
    app = App(
        name="plait",
        help="A durable, totally ordered log that speaks Kafka's protocol.",
        help_format="plaintext",
        version=plait.__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_int_as_exit_code_else_zero",
        suppress_keyboard_interrupt=False,
    )
    for place, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(f"plait.cli.{target}", name=name, help=summary, sort_key=place)
    return app


def _fail(message: str, status: int) -> NoReturn:
    try:
        sys.stdout.flush()
    except OSError:
        _discard_output()
    print(f"plait: {message}", file=sys.stderr)
    sys.exit(status)


def _discard_output() -> None:
    """Or else the interpreter's last flush would fail too, and say so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
