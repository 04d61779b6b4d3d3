"""Whether two of a model's answers are the same, which needs no gold."""

from collections.abc import Iterable

import numpy as np

from thinktrim.grading.grader import Grader


def same_answers(
    grader: Grader, answers: Iterable[object], references: Iterable[object]
) -> np.ndarray:
    """Each is what a box held. Anything but text is no answer, and equals only no answer."""
    pairs = [(_text(a), _text(b)) for a, b in zip(answers, references, strict=True)]
    doubtful = list({(a, b) for a, b in pairs if a and b and a != b})
    verdicts = grader.grade((f"\\boxed{{{a}}}", b) for a, b in doubtful)
    equal = {pair for pair, verdict in zip(doubtful, verdicts, strict=True) if verdict.correct}
    return np.array([a == b or (a, b) in equal for a, b in pairs], bool)


def _text(answer: object) -> str:
    return answer if isinstance(answer, str) else ""
