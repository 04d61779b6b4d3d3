"""Which problems are held out: those that no policy or adapter under test has learnt from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from thinktrim.data.problems import Problem
from thinktrim.data.problems.splits import fingerprint
from thinktrim.errors import UserError
from thinktrim.models.adapters import learnt_from
from thinktrim.report.sources import dpo_behind, sweep_behind
from thinktrim.store.folders import RunFolder
from thinktrim.store.rollouts import Shards


@dataclass(frozen=True)
class Learnt:
    keys: set[str] = field(default_factory=set)
    fingerprints: set[str] = field(default_factory=set)  # all that an adapter records

    @classmethod
    def of(cls, swept: Iterable[Problem], fingerprints: set[str] | None = None) -> Self:
        """Validation problems calibrate a policy, so only a sweep's test problems are held out."""
        return cls({p.key for p in swept if p.split != "test"}, fingerprints or set())

    def held_out(self, problems: Iterable[Problem]) -> list[Problem]:
        return [
            problem
            for problem in problems
            if problem.key not in self.keys and fingerprint(problem.text) not in self.fingerprints
        ]


def learnt_by(folder: RunFolder, folders: list[RunFolder]) -> Learnt:
    """What the policy and the adapter that generated in `folder` had learnt from."""
    sweep = sweep_behind(folder, folders)
    # With no --data a policy solves its sweep's test problems, which need no sweep to vouch.
    lost = folder.facts.get("trained_on") and sweep is None
    if lost and any(problem.split != "test" for problem in Shards(folder).problems()):
        raise UserError(
            f"The policy of {folder.path} may have learnt from these problems; add the sweep that"
            " it was fitted on, so that they can be left out."
        )
    return Learnt.of(Shards(sweep).problems() if sweep else [], adapter_record(folder, folders))


def adapter_record(scored: RunFolder, folders: list[RunFolder]) -> set[str] | None:
    """The fingerprints that its adapter learnt from; None where nothing records them."""
    if not (adapter := scored.facts["model"]["adapter"]):
        return set()
    places = [Path(adapter)]
    if dpo := dpo_behind(scored, folders):
        places.insert(0, dpo.path)
    # A distill run may have moved since its checkpoint was scored.
    places += [run.path / Path(adapter).name for run in folders if run.stage == "distill"]
    return next((record for record in map(learnt_from, places) if record is not None), None)
