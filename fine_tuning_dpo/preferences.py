"""A run's pairs, with an account of the solutions that gave none."""

import hashlib
import logging
from dataclasses import dataclass

from thinktrim.configs.dpo import DpoConfig
from thinktrim.data.problems import Problem
from thinktrim.fine_tuning_dpo.pairs import Pair, Pairing
from thinktrim.fine_tuning_dpo.plan import NothingToLearn
from thinktrim.fine_tuning_dpo.solutions import Attempts
from thinktrim.models.model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preferences:
    pairs: list[Pair]
    problems: list[Problem]  # those that gave a pair
    counts: dict[str, dict[str, int]]

    def describe(self) -> str:
        digest = hashlib.sha256()
        for pair in self.pairs:
            digest.update(repr(pair).encode())
        return f"{len(self.pairs)} ({digest.hexdigest()[:12]})"


def pair_up(config: DpoConfig, model: Model, attempts: Attempts) -> Preferences:
    pairing = Pairing(model.prompter, min(model.context, config.max_length or model.context))
    pairs = pairing.pairs(attempts)
    reasons = [
        f"{kind}: {', '.join(f'{reason} {count:,}' for reason, count in counts.items())}"
        for kind, counts in pairing.counts().items()
        if counts
    ]
    if not pairs:
        remedy = "use more problems, or sweep with --samples 4"
        if config.pairing == "brief":
            remedy = "try another --brevity, or --pairing shortest, with a new --out"
        raise NothingToLearn(
            f"{config.source} gives no pairs ({'; '.join(reasons)}); a training problem needs a"
            f" right solution and a wrong or longer one, so {remedy}."
        )
    log.info("\n  ".join([f"{len(pairs):,} pairs from {len(attempts):,} problems", *reasons]))
    paired = {pair.problem_id for pair in pairs}
    return Preferences(pairs, [p for p in attempts if p.id in paired], pairing.counts())
