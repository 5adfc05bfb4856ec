"""The campaign: python -m tests.simulation --seeds 10000 [--first N] [--jobs N]"""

import argparse
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import count, islice

from tests.simulation.scenario import MODES, Result, mode_of, simulate, uses_bucket

PROGRESS_SEEDS = 100


def attempt(seed: int) -> Result | str:
    try:
        return simulate(seed)
    except Exception:
        return traceback.format_exc()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description="Run the simulation.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--digests", action="store_true", help="print a hash of each seed's history")
    parser.add_argument("--only", default="", help="skip the seeds whose mode lacks this, such as 'cluster'")
    parser.add_argument("--bucket", action="store_true", help="skip the seeds that use no bucket")
    options = parser.parse_args()
    if not any(options.only in mode for mode in MODES):
        parser.error(f"the modes are: {', '.join(dict.fromkeys(MODES))}")

    wanted = (seed for seed in count(options.first) if options.only in mode_of(seed))
    seeds = list(islice(filter(uses_bucket, wanted) if options.bucket else wanted, options.seeds))
    began, failed, paths = time.monotonic(), [], Counter()
    with ExitStack() as stack:
        each = stack.enter_context(ProcessPoolExecutor(options.jobs)).map if options.jobs > 1 else map
        for done, (seed, result) in enumerate(zip(seeds, each(attempt, seeds), strict=True), 1):
            if isinstance(result, str):
                failed.append(seed)
                print(f"seed {seed} ({mode_of(seed)}) failed:\n{result}", end="")
                print(f"replay it with: {parser.prog} --first {seed} --seeds 1\n", flush=True)
            else:
                paths.update(result.seen.keys())
                if options.digests:
                    print(f"digest {seed} {result.digest}")
            if done % PROGRESS_SEEDS == 0:
                print(f"{done} of {len(seeds)} seeds, {len(failed)} failed", file=sys.stderr)
    for path, reached in sorted(paths.items()):
        print(f"{reached:7} seeds reached: {path}")
    print(f"{len(seeds)} seeds in {time.monotonic() - began:.0f} s; failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
