"""`plait demo`: tells the story of a crash trial."""

import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

import plait
from plait.cli.trial import TOPIC, Trial, checks

WRITERS = {"ada": "cyan", "ben": "magenta", "cleo": "yellow", "dev": "blue"}
WRITING_SECONDS = 0.7
RECORDS_SHOWN = 5  # on each side of the crash


def demo() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that these clean up too
    console = Console(markup=False, highlight=False, soft_wrap=True)
    with tempfile.TemporaryDirectory(prefix="plait-demo-") as folder, Trial(Path(folder)) as trial:
        trial.start_server()
        console.print(f"1. A server runs on {trial.address}, with temporary data.")
        trial.start_clients(list(WRITERS))
        console.print(f"2. {len(WRITERS)} writers append, each to its own shard, and a reader follows them.")
        time.sleep(WRITING_SECONDS)
        process = trial.kill_server()
        before = trial.acknowledged()
        console.print(f"3. kill -9 {process}, in mid-write, after {len(before):,} records.", style="bold red")
        trial.start_server()
        console.print("4. The server starts again. The clients reconnect and go on by themselves.")
        trial.wait_for_writers()
        time.sleep(WRITING_SECONDS)
        followed = trial.finish()
        with plait.connect(trial.address) as log:
            records = list(log.read(TOPIC))
        acknowledged = trial.acknowledged()
    console.print(f"5. A second reader reads all {len(records):,} records. Around the crash it sees:\n")
    shards = {value: position.shard for value, position in acknowledged.items()}
    _show_crash(console, records, shards, max(before.values()))
    results = checks(acknowledged, records, followed)
    for claim, holds in results.items():
        console.print(Text.assemble(("   ok      ", "green") if holds else ("   FAILED  ", "red"), claim))
    if not all(results.values()):
        return 1
    console.print("\nThe order is intact. Next: plait serve, then plait append and plait read.")
    return 0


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
