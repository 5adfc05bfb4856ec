"""The log keeps its order through a crash."""

import time
from collections.abc import Sequence

from rich.console import Console

import plait
from plait.cli.tour.trial import TOPIC, Trial, checks

WRITERS = {"ada": "cyan", "ben": "magenta", "cleo": "yellow", "dev": "blue"}
WRITING_SECONDS = 0.7
RECORDS_SHOWN = 5  # on each side of the crash


def show(trial: Trial, console: Console) -> dict[str, bool]:
    trial.start_clients(list(WRITERS))
    console.print(f"   {len(WRITERS)} writers append, each to its own shard, and a reader follows them.")
    time.sleep(WRITING_SECONDS)
    process = trial.kill_server()
    before = trial.acknowledged()
    console.print(f"   kill -9 {process}, the server, after {len(before):,} records.", style="bold red")
    trial.start_server()
    console.print("   The server starts again. The clients reconnect and go on by themselves.")
    trial.wait_for_writers()
    time.sleep(WRITING_SECONDS)
    followed = trial.finish()
    with plait.connect(trial.address) as log:
        records = list(log.read(TOPIC))
    acknowledged = trial.acknowledged()
    console.print(f"   A second reader reads all {len(records):,} records. Around the crash it sees:\n")
    shards = {value: position.shard for value, position in acknowledged.items()}
    _show_crash(console, records, shards, max(before.values()))
    return checks(acknowledged, records, followed)


def _show_crash(
    console: Console, records: Sequence[plait.Record], shards: dict[bytes, int], last_before: int
) -> None:
    console.print("   position  shard  record", style="bold")
    for record in records:
        if -RECORDS_SHOWN < record.position - last_before <= RECORDS_SHOWN:
            value = record.value or b""
            row = f"   {record.position:8}  {shards.get(value, '?'):5}  {value.decode()}"
            console.print(row, style=WRITERS.get(value.decode().partition(" ")[0]))
        if record.position == last_before:
            console.print("   ------- kill -9 -------", style="bold red")
    console.print()
