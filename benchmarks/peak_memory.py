"""A sweep's peak memory at one size and at ten times that, on a tiny model.

python -m benchmarks.peak_memory [--problems 600] [flags of `thinktrim sweep`]
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.processes import measure
from benchmarks.random_models import make_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=600)
    arguments, flags = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        model = make_model(Path(scratch, "tiny"), style="r1")
        sweep = ["sweep", "--model", model, "--data", "demo", "--budgets", 10, 20, "--every", 20]
        figures = {
            count: measure(scratch, "thinktrim", *sweep, *flags, "--limit", count, "--out", count)
            for count in (arguments.problems, 10 * arguments.problems)
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
