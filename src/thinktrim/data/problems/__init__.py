"""Problems and their gold answers, from a file, a folder, the hub or the built-in generator."""

from thinktrim.data.problems.load import load_problems
from thinktrim.data.problems.problem import Problem
from thinktrim.data.problems.splits import split_of

__all__ = ["Problem", "load_problems", "split_of"]
