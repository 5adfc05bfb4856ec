"""A cache answers from memory, and yet never gives what another has overwritten."""

from contextlib import closing

from rich.console import Console

from plait.cache import PlaitFileSystem
from plait.cli.tour.trial import Trial

WRITES = 20
READS_PER_WRITE = 50


def show(trial: Trial, console: Console) -> dict[str, bool]:
    def cache(name: str) -> PlaitFileSystem:
        return PlaitFileSystem(
            target_protocol="file", server=trial.address, cache_dir=str(trial.folder / name)
        )

    path, stale = str(trial.folder / "price.txt"), 0
    with closing(cache("writer")) as writer, closing(cache("reader")) as reader:
        for price in (b"%02d" % number for number in range(WRITES)):
            writer.pipe(path, price)
            stale += sum(reader.cat(path) != price for _ in range(READS_PER_WRITE))
        saved = reader.stats().store_calls_saved
    console.print(f"   One cache overwrites a file {WRITES} times.")
    console.print(
        f"   Another reads it {WRITES * READS_PER_WRITE:,} times, and saves {saved:,} store calls.\n"
    )
    return {"no read was stale": stale == 0, "the cache answered by itself between writes": saved > 0}
