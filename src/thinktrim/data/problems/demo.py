"""Seeded word problems of one to four steps, for a demonstration that needs no data."""

import random
from dataclasses import dataclass

from thinktrim.data.problems.problem import Problem

MOST_STEPS = 4
NAMES = (
    "Amina", "Ben", "Carla", "David", "Elena", "Farid", "Grace", "Hugo", "Ines", "Juma",
    "Kate", "Leo", "Maya", "Nina", "Omar", "Priya", "Rosa", "Sam", "Tara", "Victor",
)  # fmt: skip


@dataclass(frozen=True)
class Story:
    things: tuple[str, ...]
    opening: str
    gains: tuple[str, ...]
    losses: tuple[str, ...]
    groups: str
    question: str


STORIES = (
    Story(
        things=("marbles", "stickers", "stamps", "cards", "shells"),
        opening="At the start of the day, {name} has {n} {things}.",
        gains=("{name} finds {n} more {things}.", "{name} gets {n} more {things}."),
        losses=("{name} gives away {n} {things}.", "{name} loses {n} {things}."),
        groups="{name} buys {k} packs of {n} {things}.",
        question="How many {things} does {name} have {ending}?",
    ),
    Story(
        things=("muffins", "cookies", "pies", "rolls", "cakes"),
        opening="{name} runs a small bakery and has {n} {things}.",
        gains=("{name} bakes {n} more {things}.", "{name} makes {n} more {things}."),
        losses=("{name} sells {n} {things}.", "{name} gives away {n} {things}."),
        groups="{name} bakes {k} trays of {n} {things}.",
        question="How many {things} does {name} have {ending}?",
    ),
    Story(
        things=("books", "magazines", "comics", "folders", "notebooks"),
        opening="There are {n} {things} on the shelf in {name}'s room.",
        gains=("{name} adds {n} more {things}.", "A friend adds {n} more {things}."),
        losses=("{name} takes away {n} {things}.", "A friend removes {n} {things}."),
        groups="{name} adds {k} piles of {n} {things}.",
        question="How many {things} does the shelf have {ending}?",
    ),
    Story(
        things=("apples", "pears", "mangoes", "lemons", "plums"),
        opening="{name} has {n} {things} in a basket in the garden.",
        gains=("{name} picks {n} more {things}.", "{name} collects {n} more {things}."),
        losses=("{name} eats {n} {things}.", "{name} drops {n} {things}."),
        groups="{name} adds {k} bags of {n} {things}.",
        question="How many {things} does {name} have {ending}?",
    ),
)


def demo_problems(count: int, seed: int = 0) -> list[Problem]:
    rng = random.Random(seed)
    problems: dict[str, Problem] = {}
    while len(problems) < count:
        problem = _word_problem(rng, steps=rng.randint(1, MOST_STEPS))
        problems[problem.id] = problem
    return list(problems.values())


def _word_problem(rng: random.Random, steps: int) -> Problem:
    story = rng.choice(STORIES)
    cast = {"name": rng.choice(NAMES), "things": rng.choice(story.things)}
    total = rng.randint(4, 20 * steps)
    sentences = [story.opening.format(n=total, **cast)]
    remaining = steps
    while remaining:
        n, k = rng.randint(2, 9), rng.randint(2, 5)
        if remaining >= 2 and rng.random() < 0.3:  # two steps: a product, then a sum
            sentence, change, cost = story.groups, k * n, 2
        elif n < total and rng.random() < 0.5:
            sentence, change, cost = rng.choice(story.losses), -n, 1
        else:
            sentence, change, cost = rng.choice(story.gains), n, 1
        sentences.append(sentence.format(n=n, k=k, **cast))
        total, remaining = total + change, remaining - cost
    ending = "left" if change < 0 else "in total"
    text = " ".join([*sentences, story.question.format(ending=ending, **cast)])
    return Problem.from_text(text, str(total), str(steps))
