"""Times a run's dynamic policy beside full thinking: one engine, and the run's test problems.

Each way is the `solve` stage, grading and writing included. Its folder is kept in the run, so that
`thinktrim report` can set it beside the rest.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

from thinktrim.configs.solve import SolveConfig
from thinktrim.engines import run_jobs
from thinktrim.models.model import Model
from thinktrim.regressor.policy import Policy
from thinktrim.regressor.solve import held_out, solve
from thinktrim.regressor.storage import FILE, load_regressor

WAYS = {
    "full-thinking": SolveConfig(type="full", reply="answer"),
    "dynamic": SolveConfig(type="dynamic", reply="answer"),
    "dynamic-full-reply": SolveConfig(type="dynamic", reply="full"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stopping", description=__doc__)
    parser.add_argument("run", type=Path, help="a folder that `thinktrim run` wrote")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    given = parser.parse_args()
    regressor = load_regressor(path := given.run / "regressor" / FILE)
    problems = held_out(regressor)
    if done := [name for name in given.ways if (given.run / "timed" / name).exists()]:
        parser.error(f"{given.run / 'timed' / done[0]} would be resumed, not timed; delete it")

    with Model(regressor.fill_in(SolveConfig())) as model:
        thinker = Policy.of(regressor, "full", model).thinker
        thinker.reserve(problems, regressor.budgets[-1])
        warm_up = (thinker.solve(problem, 8, 0) for problem in problems[:8])
        list(run_jobs(model.engine, warm_up))  # compiles the sampler, which no way should pay for
        for name in given.ways:
            config = replace(WAYS[name], regressor=path, out=given.run / "timed" / name)
            started = time.perf_counter()
            rollouts = solve(config, model, problems, regressor)
            figures = {"way": name, "seconds": time.perf_counter() - started}
            means = rollouts[["correct", "total_tokens", "thinking_tokens", "trial_tokens"]].mean()
            print(json.dumps(figures | means.to_dict()), flush=True)


if __name__ == "__main__":
    main()
