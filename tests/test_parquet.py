"""`--table FILE.parquet`, as Arrow reads it. DRIFTSCOPE names a binary that was built with the feature."""

import csv
import os
import subprocess
from pathlib import Path

import pyarrow.parquet


def test_the_table_has_the_csvs_rows_with_types(tmp_path):
    model = Path(__file__).parents[1] / "fixtures/models/llama-outlier.pt2"
    for name in ("table.csv", "table.parquet"):
        subprocess.run([os.environ["DRIFTSCOPE"], "diff", model, "--target=float:fp16", f"--table={tmp_path / name}"])
    table = pyarrow.parquet.read_table(tmp_path / "table.parquet")
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert table.column_names == list(rows[0])
    assert table["node"].to_pylist() == [row["node"] for row in rows]
    assert table["sqnr_db"].to_pylist() == [float(row["sqnr_db"]) for row in rows]
    assert (table["bits"].type, table["bits"].null_count) == (pyarrow.int64(), len(rows))
