"""The built wheel works by itself, away from the checkout and without the development tools."""

import subprocess
import sys
from pathlib import Path

from tests.servers import require_program

ROOT = Path(__file__).parents[2]


def test_the_wheel_installs_and_runs_the_demo(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    uv = require_program("uv")
    run(uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run(uv, "venv", "--python", sys.executable, "env")
    run(uv, "pip", "install", "--python", "env", "--compile-bytecode", *tmp_path.glob("*.whl"))
    assert list(tmp_path.glob("env/lib/*/site-packages/plait/py.typed"))
    shown = run("env/bin/plait", "demo")
    assert "kill -9" in shown and "LockLost" in shown
    assert "pip install 'plait[streams]'" in shown and "pip install 'plait[cache]'" in shown
