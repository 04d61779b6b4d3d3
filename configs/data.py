"""Where problems come from."""

from dataclasses import dataclass
from math import inf

from thinktrim.configs.options import Config, option


@dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    data: str | None = option(None, "problems: a file, a folder of files or a hub name")
    problem_column: str | None = option(None, "the column that holds the problems")
    answer_column: str | None = option(None, "the column that holds the answers")
    limit: int | None = option(None, "use only this many problems", within=(1, inf))
