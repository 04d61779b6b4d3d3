"""Times the refusal of a file past each limit, under a cap on memory. It needs Linux's `prlimit`.

python -m benchmarks.limits
"""

import json
import os
import resource
import subprocess
import sys
import time
import zipfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from thinktrim.configs.data import (
    MAX_CELLS,
    MAX_FILE_BYTES,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    MAX_ROWS,
    MAX_WORKBOOK_BYTES,
)

MEMORY_BYTES = 2 * 2**30  # of address space


def write_files() -> None:
    long, wide = "x" * (MAX_ROW_CHARACTERS + 1), 1000
    nested: Any = "x"
    for _ in range(MAX_NESTING + 1):
        nested = {"problem": nested}
    texts = {
        "bytes.csv": "problem,answer\n",
        "rows.csv": "problem,answer\n" + "Sum?,12\n" * (MAX_ROWS + 1),
        "rows.jsonl": '{"problem": "Sum?", "answer": 12}\n' * (MAX_ROWS + 1),
        "cells.csv": "problem,answer\n" + ("1," * wide + "\n") * (MAX_CELLS // wide),
        "cells.jsonl": "".join(f'{{"{n}": 1}}\n' for n in range(int(MAX_CELLS**0.5) + 1)),
        "row.csv": f"problem,answer\n{long},1\n",
        "row.json": json.dumps({"problem": long}),
        "nesting.json": json.dumps(nested),
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    os.truncate("bytes.csv", MAX_FILE_BYTES + 1)

    repeats = [0] * (MAX_FILE_BYTES // 2**20 + 1)
    for name, columns in {
        "unpacked": [pa.DictionaryArray.from_arrays(repeats, ["x" * 2**20])],
        "rows": [pa.nulls(MAX_ROWS + 1, pa.int8())],
        "cells": [pa.nulls(MAX_ROWS, pa.int8())] * (MAX_CELLS // MAX_ROWS + 1),
        "row": [[long]],
        "nesting": [[nested]],
    }.items():
        table = pa.table({f"column {n}": column for n, column in enumerate(columns)})
        pq.write_table(table, f"{name}.parquet", store_schema=False)
    with zipfile.ZipFile("unpacked.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", bytes(MAX_WORKBOOK_BYTES + 1))


def refused(path: Path) -> bool:
    command = ["prlimit", f"--as={MEMORY_BYTES}", sys.executable, "-m", "thinktrim", "problems"]
    before, started = cpu_seconds(), time.monotonic()
    said = subprocess.run([*command, path], capture_output=True, text=True).stderr.strip()
    print(f"{time.monotonic() - started:5.1f} s, {cpu_seconds() - before:4.1f} s of CPU: {said}")
    return "past the limit" in said and "\n" not in said


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, chdir(scratch):
        write_files()
        sys.exit(sum(not refused(path) for path in sorted(Path().iterdir())))
