"""The sample that `--limit` takes."""

from collections import Counter

from thinktrim.configs.data import SPLIT_PERCENT
from thinktrim.data.problems.problem import Problem


def sample(problems: list[Problem], size: int | None) -> list[Problem]:
    """Keeps splits and levels in proportion. Row order is kept, and has no say in the choice."""
    if size is None or size >= len(problems):
        return problems
    piles: dict[str, dict[str | None, list[str]]] = {split: {} for split in SPLIT_PERCENT}
    for problem in sorted(problems, key=lambda problem: problem.id):
        piles[problem.split].setdefault(problem.difficulty, []).append(problem.id)
    level_sizes = Counter(problem.difficulty for problem in problems)
    from_split: Counter[str] = Counter()
    from_level: Counter[str | None] = Counter()
    chosen = set()
    for _ in range(size):
        # Each draw goes to the split, and then the level, that is furthest behind its share.
        split = min(filter(piles.get, piles), key=lambda s: from_split[s] / SPLIT_PERCENT[s])
        levels = piles[split]
        level = min(levels, key=lambda level: (from_level[level] + 0.5) / level_sizes[level])
        chosen.add(levels[level].pop())
        if not levels[level]:
            del levels[level]
        from_split[split] += 1
        from_level[level] += 1
    return [problem for problem in problems if problem.id in chosen]
