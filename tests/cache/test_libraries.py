"""The libraries that people reach fsspec through."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def machines(s3):
    """Storage options for the URLs of two machines."""
    caches = [s3.cache(), s3.cache()]
    own = [{k: v for k, v in fs.storage_options.items() if not k.startswith("target")} for fs in caches]
    return [{"plait": options, "s3": s3.options["target_options"]} for options in own]


def test_pandas(s3, machines):
    import pandas as pd

    for value in (1, 2):
        frame = pd.DataFrame({"x": [value] * 10})
        frame.to_parquet(f"plait::{s3.url}/t.parquet", storage_options=machines[0])
        frame.to_csv(f"plait::{s3.url}/t.csv.gz", index=False, storage_options=machines[0])
        assert pd.read_parquet(f"plait::{s3.url}/t.parquet", storage_options=machines[1]).equals(frame)
        assert pd.read_csv(f"plait::{s3.url}/t.csv.gz", storage_options=machines[1]).equals(frame)
    assert not s3.open_intents()


def test_pyarrow_datasets(world):
    import pyarrow as pa
    import pyarrow.parquet as pq

    reader, writer = world.cache(), world.cache()
    for rows in (2, 4):
        table = pa.table({"part": ["a", "b"], "x": [rows, rows]})
        pq.write_to_dataset(table, f"{world.root}/set", partition_cols=["part"], filesystem=writer)
        assert pq.read_table(f"{world.root}/set", filesystem=reader).num_rows == rows
    assert reader.stats().hits


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_and_zarr(s3, machines):
    import xarray as xr

    for value in (1, 2):
        dataset = xr.Dataset({"t": ("x", [value] * 6)})
        dataset.to_zarr(f"plait::{s3.url}/z", mode="w", storage_options=machines[0])
        assert xr.open_zarr(f"plait::{s3.url}/z", storage_options=machines[1], chunks=None).equals(dataset)


def test_the_manuals_examples_run(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_SERVER", s3.options["server"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["target_options"]["endpoint_url"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    page = (Path(__file__).parents[2] / "docs/cache.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    code = code.replace("my-bucket", s3.root).replace("127.0.0.1:9092", s3.options["server"])
    subprocess.run([sys.executable, "-c", code], check=True)
    assert s3.store.exists(f"{s3.root}/table.parquet")


def test_plait_does_not_load_fsspec_and_names_the_missing_extra():
    code = """
import sys, plait, plait.cli
assert "fsspec" not in sys.modules
sys.modules["fsspec"] = None
sys.argv[1:] = ["cache", "stats"]
plait.cli.main()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("pip install 'plait[cache]'\n") and done.stderr.count("\n") == 1
