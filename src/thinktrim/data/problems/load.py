"""From `--data` to a list of problems."""

from thinktrim.configs.data import DEMO_DATA, DEMO_PROBLEMS, DataConfig
from thinktrim.data.hub import dataset_files
from thinktrim.data.problems.demo import demo_problems
from thinktrim.data.problems.problem import Problem
from thinktrim.data.problems.sampling import sample
from thinktrim.errors import UserError


def load_problems(config: DataConfig, *, need_answers: bool = True) -> list[Problem]:
    """Distinct problems in file order. Every row that is left out or merged is logged."""
    if not config.data:
        raise UserError("No problems were named; give --data a file, a folder or a hub name.")
    if config.data == DEMO_DATA:
        size = config.limit or DEMO_PROBLEMS
        return sample(demo_problems(max(2 * size, DEMO_PROBLEMS)), size)
    paths = dataset_files(config.data)

    from thinktrim.data.problems.reader import (
        read_problems,  # a wrong path need not wait for pandas
    )

    return sample(read_problems(paths, config, need_answers), config.limit)
