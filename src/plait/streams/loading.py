"""Finds the job that a file defines."""

import linecache
import sys
from pathlib import Path
from types import ModuleType

from plait import Invalid
from plait.streams.job import Job
from plait.streams.outputs import explain

MODULE = "plait_job"  # not "__main__", so the file may also call `job.run()` under the usual guard


def load(path: str, code: bytes) -> Job:
    """`code` is the file as it was at the launch, so that a worker that is restarted runs the same."""
    module = sys.modules[MODULE] = ModuleType(MODULE)
    module.__file__ = path
    if (folder := str(Path(path).parent)) not in sys.path:
        sys.path.insert(0, folder)
    linecache.cache[path] = (len(code), None, code.decode(errors="replace").splitlines(keepends=True), path)
    try:
        exec(compile(code, path, "exec"), vars(module))
    except Exception as error:
        raise Invalid(f"{path} has a mistake:\n{explain(error)}") from None
    found = list({id(value): value for value in vars(module).values() if isinstance(value, Job)}.values())
    if len(found) != 1:
        raise Invalid(f"{path} must define one plait.streams.Job at its top level, but has {len(found)}")
    found[0].check()
    return found[0]
