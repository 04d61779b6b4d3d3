"""Times `evaluate` and a forced `sweep` beside the stock scripts, on a file's test problems.

Each side is one process with one engine, which does every work at every size, the smallest first.
`seconds` has the grading and the writing, and `with_start_up` adds the time from the launch of the
process until its engine was ready. Each result is a line of JSON.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from benchmarks.sides import OURS, VLLM_VARIANTS, Json, may_fail, own_process, show
from thinktrim.configs.evaluate import EvaluateConfig
from thinktrim.configs.model import Sampling
from thinktrim.configs.sweep import EVERY_IN_LONG_TRACES, SweepConfig, longest_reply

if TYPE_CHECKING:
    from thinktrim.data.problems import Problem
    from thinktrim.generation.thinking import Thinker

type Work = Callable[[Sequence[Problem], Path], Json]
type Side = tuple[dict[str, Work], Callable[[], object]]  # its works, and what empties its cache

WORKS = ("evaluate", "sweep")


@contextmanager
def our_side(config: SweepConfig, thinker: "Thinker", length: int) -> Iterator[Side]:
    from thinktrim.generation.runtime import Runtime
    from thinktrim.stages.evaluate import evaluate
    from thinktrim.stages.sweep import sweep
    from thinktrim.store.folders import read_folder
    from thinktrim.store.rollouts import Shards

    def evaluating(problems: Sequence["Problem"], out: Path) -> Json:
        evaluate(config.to(EvaluateConfig, budget=config.max_budget, out=out), runtime, problems)
        return figures(out)

    def sweeping(problems: Sequence["Problem"], out: Path) -> Json:
        sweep(config.to(SweepConfig, generated_dir=out), runtime, problems)
        return figures(out)

    def figures(out: Path) -> Json:
        folder, columns = read_folder(out), ["problem_id", "sample", "budget", "correct"]
        right = Shards(folder).rollouts(columns, picked=False)["correct"]
        return {"tokens": folder.facts["tokens"], "accuracy": float(right.mean())}

    with Runtime(thinker.model) as runtime:
        runtime.reserve(length)
        core = getattr(runtime.engine, "core", None)  # only vLLM keeps prompts between jobs
        works: dict[str, Work] = {"evaluate": evaluating, "sweep": sweeping}
        yield works, lambda: core and core.reset_prefix_cache()


@contextmanager
def stock_side(name: str, config: SweepConfig, thinker: "Thinker", length: int) -> Iterator[Side]:
    from benchmarks.stock import Script
    from benchmarks.stock_engines import start_stock

    assert config.max_budget and config.every
    engine = start_stock(name, thinker.model, thinker.sampling, length)
    script = Script(engine, thinker, config.max_budget, config.every)
    yield {"evaluate": script.evaluate, "sweep": script.sweep}, engine.forget


def time_side(name: str, flags: argparse.Namespace, launched: float) -> list[Json]:
    from thinktrim.data.problems import load_data
    from thinktrim.data.problems.sampling import sample
    from thinktrim.generation.thinking import Thinker
    from thinktrim.models.model import read_model
    from thinktrim.models.weights import best_device, describe

    config = SweepConfig(
        model=flags.model,
        data=flags.data,
        task="math",
        control="forced",
        max_budget=flags.budget,
        every=flags.every,
    )
    task, problems = load_data(config)
    tests = [problem for problem in problems if problem.split == "test"]
    reply_tokens = longest_reply(flags.budget)
    thinker = Thinker(read_model(config, task), config.to(Sampling), reply_tokens=reply_tokens)
    sets = [sample(tests, size) for size in sorted(flags.problems)]
    longest = max(thinker.longest_request(each, flags.budget) for each in sets)
    given = config, thinker, min(longest, thinker.model.context)

    results = []
    with our_side(*given) if name == OURS else stock_side(name, *given) as (works, forget):
        start_up = time.time() - launched
        show({"side": name, "device": describe(best_device()), "start_up": start_up})
        for chosen, work in product(sets, flags.works):
            with may_fail(name), TemporaryDirectory() as out:
                forget()
                started = time.perf_counter()
                figures = works[work](chosen, Path(out))
                seconds = time.perf_counter() - started
                about = {"side": name, "work": work, "problems": len(chosen), "seconds": seconds}
                results.append(show(about | {"with_start_up": start_up + seconds} | figures))
    return results


def ratios(results: list[Json]) -> Iterator[Json]:
    """Each against the quickest stock side, which need not be the same with start-up."""
    for ours in (result for result in results if result["side"] == OURS):
        work = {name: ours[name] for name in ("work", "problems")}
        stock = [r for r in results if r is not ours and work.items() <= r.items()]
        for measure in ("seconds", "with_start_up") if stock else ():
            seconds, side = min((result[measure], result["side"]) for result in stock)
            yield work | {"measure": measure, "against": side, "ratio": seconds / ours[measure]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="problems with mathematical answers")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--problems", type=int, nargs="+", default=[40, 400])
    parser.add_argument("--budget", type=int, default=4000, help="the most thinking tokens")
    parser.add_argument("--every", type=int, default=EVERY_IN_LONG_TRACES)
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=[OURS, *VLLM_VARIANTS],
        default=[OURS, "stock", "stock-ngram"],
        help="without vLLM, every stock side is `transformers.generate`",
    )
    flags, results = parser.parse_args(), []
    for name in flags.sides:
        with may_fail(name), own_process() as process:
            results += process.submit(time_side, name, flags, time.time()).result()
    for ratio in ratios(results):
        show(ratio)


if __name__ == "__main__":
    main()
