"""The Parquet shards of solutions and states that every generating stage writes."""

import logging
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from thinktrim.data.problems import Problem
from thinktrim.errors import UserError
from thinktrim.store.files import replacing
from thinktrim.store.folders import RunFolder

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

type Row = dict[str, Any]

KEY = [("problem_id", pa.string()), ("sample", pa.int32())]
OUTCOME = [
    ("text", pa.string()),
    ("total_tokens", pa.int32()),
    ("correct", pa.bool_()),
    ("timed_out", pa.bool_()),
]
ROLLOUTS = pa.schema(
    [
        *KEY,
        ("budget", pa.int32()),
        *OUTCOME,
        ("thinking_tokens", pa.int32()),
        ("prediction", pa.string()),
        ("ended", pa.string()),
        ("split", pa.string()),
        ("difficulty", pa.string()),
    ]
)
STATES = pa.schema([*KEY, ("position", pa.int32()), *OUTCOME])  # and `state`, sized by the model
PROBLEMS = "_problems.parquet"


class Shards:
    """States are written before their twin shard of rollouts, and count only once it is there."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        states = folder.facts.get("states")
        self.states_path = None if states is None else folder.path.resolve() / states

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.path.glob("part-*.parquet"))

    def twins(self, name: str) -> list[Path]:
        return [path / name for path in (self.states_path, self.folder.path) if path is not None]

    def write(self, rollouts: pa.Table, states: pa.Table | None) -> None:
        name = f"part-{uuid.uuid4().hex[:16]}.parquet"
        if self.states_path is not None:
            write_shard(states, self.states_path / name)
        write_shard(rollouts, self.folder.path / name)

    def recover(self) -> set[tuple[str, int]]:
        """The finished (problem, sample) pairs. Damaged shards are set aside, to be made again."""
        finished: set[tuple[str, int]] = set()
        for name in self.names():
            try:
                *_, table = (read_shard(path) for path in self.twins(name))
            except UserError:
                log.warning("%s is damaged; its problems will be solved again.", name)
                (self.folder.path / name).rename(self.folder.path / f"_damaged-{name}")
            else:
                finished |= _keys(table)
        if self.states_path is not None:
            for path in self.states_path.glob("part-*.parquet"):
                if not (self.folder.path / path.name).exists():
                    path.rename(path.with_name(f"_unused-{path.name}"))
        return finished

    def rollouts(
        self, columns: Sequence[str] | None = None, problem_ids: Collection[str] | None = None
    ) -> "pd.DataFrame":
        """The rows, in an order that does not depend on how the run went.

        Other columns and other problems are dropped shard by shard, and so take no memory.
        """
        tables, finished = [ROLLOUTS.empty_table().select(columns or ROLLOUTS.names)], set()
        for name in self.names():
            table = read_shard(self.folder.path / name, columns)
            finished |= _keys(table)
            if problem_ids is not None:
                table = table.filter(pc.field("problem_id").isin(list(problem_ids)))
            tables.append(table)
        frame, done = pa.concat_tables(tables).to_pandas(), len(finished)
        if done != (wanted := self.folder.facts.get("tasks")):
            raise UserError(
                f"{self.folder.path} is unfinished ({done} of {wanted or 'its'} solutions); run its"
                " command again to finish it."
            )
        return frame.sort_values(["problem_id", "sample", "budget"], ignore_index=True)

    def states(self) -> Iterator[np.ndarray]:
        """Each shard's vectors, as one matrix."""
        for name in self.names():
            column = read_shard(self.twins(name)[0], ["state"])["state"]
            yield column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)

    def stops(self) -> "pd.DataFrame":
        """What is known of each state, numbered in the order of `states`."""
        columns = [name for name in STATES.names if name != "text"]
        tables = [read_shard(self.twins(name)[0], columns) for name in self.names()]
        return pa.concat_tables(tables).to_pandas()

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        """The vectors of these rows of `stops`. Only one shard is in memory beside them."""
        chosen = np.empty((len(rows), self.folder.facts["model"]["hidden_size"]), np.float16)
        start = 0
        for vectors in self.states():
            here = (start <= rows) & (rows < start + len(vectors))
            chosen[here] = vectors[rows[here] - start]
            start += len(vectors)
        return chosen

    def save_problems(self, problems: Sequence[Problem]) -> None:
        table = pa.Table.from_pylist([asdict(problem) for problem in problems])
        write_shard(table, self.folder.path / PROBLEMS)

    def problems(self) -> list[Problem]:
        return [Problem(**row) for row in read_shard(self.folder.path / PROBLEMS).to_pylist()]


def _keys(table: pa.Table) -> set[tuple[str, int]]:
    return set(zip(table["problem_id"].to_pylist(), table["sample"].to_pylist(), strict=True))


def rollouts_table(rows: list[Row]) -> pa.Table:
    return pa.Table.from_pylist(rows, ROLLOUTS)


def states_table(rows: list[Row]) -> pa.Table:
    vectors = np.stack([row["state"] for row in rows])
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.Table.from_pylist(rows, STATES).append_column("state", column)


def write_shard(table: pa.Table, path: Path) -> None:
    with replacing(path) as partial:
        pq.write_table(
            table,
            partial,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,  # of the states' values, they take most of the time
            write_page_checksum=True,
        )


def read_shard(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read(columns)
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(
            f"{path} is missing or damaged; run the command that made it again to mend it."
        ) from error
