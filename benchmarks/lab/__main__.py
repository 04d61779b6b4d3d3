"""Runs one study, and ends with a line of JSON: {arm: {"accuracy": 0..1, "tokens": mean}}."""

import argparse
import json
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lab", description=__doc__)
    parser.add_argument("study", choices=["budgets", "dpo", "rp_opsd"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="work in this folder, and resume from it")
    arguments = parser.parse_args()
    study = import_module(f"benchmarks.lab.{arguments.study}").study
    with TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with chdir(folder):
            print(json.dumps(study(arguments.seed, folder)))
