"""The example application runs as its README says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SHOP = Path(__file__).parents[2] / "examples/shop"


def test_the_shop_runs_as_its_readme_says(plait_log, tmp_path):
    folder = shutil.copytree(SHOP, tmp_path / "shop")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PLAIT_SERVER": plait_log.address,
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", (SHOP / "README.md").read_text(), re.MULTILINE)
    assert len(steps) == 4
    for command, shown in steps:
        done = subprocess.run(
            command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert not shown or done.stdout == shown
