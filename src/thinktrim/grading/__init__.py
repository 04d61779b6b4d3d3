"""One grader for every stage."""

from thinktrim.grading.grader import Grader, Verdict

__all__ = ["Grader", "Verdict"]
