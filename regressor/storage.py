"""`regressor.pkl`: arrays and plain values, read by an unpickler that admits nothing else."""

import pickle
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from thinktrim.configs.model import ModelConfig
from thinktrim.configs.solve import PolicyName
from thinktrim.errors import UserError, first_line
from thinktrim.models.model import Identity
from thinktrim.regressor.calibration import Calibration
from thinktrim.regressor.network import Network
from thinktrim.regressor.policies import DynamicPolicy, StaticPolicy
from thinktrim.store.files import replacing

FORMAT = 1
FILE = "regressor.pkl"


@dataclass(frozen=True)
class Regressor:
    budgets: list[int]
    static: StaticPolicy
    dynamic: DynamicPolicy | None
    recommended: PolicyName
    # Labels made elsewhere leave these three unknown.
    model: Identity | None
    sweep: str | None
    settings: dict[str, Any]

    def fill_in[C: ModelConfig](self, config: C) -> C:
        """With no model named, the one that this was fitted for."""
        if config.model or not self.model:
            return config
        adapter = config.adapter or (Path(self.model.adapter) if self.model.adapter else None)
        style = config.style or self.model.style
        return replace(config, model=self.model.name, adapter=adapter, style=style)

    def check(self, model: Identity) -> None:
        if self.model is not None:
            self.model.require(model, "The regressor")
        elif (size := len(self.static.network.mean)) != model.hidden_size:
            raise UserError(
                f"The regressor was made for hidden size {size}, not {model.hidden_size}; use the"
                " model that its curves came from."
            )

    def save(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_bytes(pickle.dumps({"format": FORMAT} | asdict(self), protocol=5))


def load_regressor(path: Path) -> Regressor:
    def policy(kind: type, saved: dict[str, Any]) -> Any:
        network, calibration = Network(**saved["network"]), Calibration(**saved["calibration"])
        return kind(**saved | {"network": network, "calibration": calibration})

    with path.open("rb") as file:
        try:
            saved = ArrayUnpickler(file).load()
            if saved.pop("format") > FORMAT:
                raise UserError(f"{path} was written by a later thinktrim; upgrade to open it.")
            saved["static"] = policy(StaticPolicy, saved["static"])
            saved["dynamic"] = saved["dynamic"] and policy(DynamicPolicy, saved["dynamic"])
            saved["model"] = saved["model"] and Identity(**saved["model"])
            return Regressor(**saved)
        except UserError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(
                f"{path} is not a thinktrim regressor ({first_line(error)}); fit it again."
            ) from error


def load_rule(path: Path) -> DynamicPolicy | None:
    """For an engine in another process, which is sent this function's name and the path."""
    return load_regressor(path).dynamic


class ArrayUnpickler(pickle.Unpickler):
    """Rebuilds float32 arrays itself, so that the file reaches none of numpy's own constructors."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("dtype", "_frombuffer"):
            return _Float32 if name == "dtype" else _array
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


class _Float32:
    def __init__(self, code: str, *_: object) -> None:
        if code != "f4":
            raise pickle.UnpicklingError(f"it holds an array of type {code}")

    def __setstate__(self, _: object) -> None:
        pass


def _array(buffer: bytes, _: _Float32, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(buffer, "<f4").reshape(shape, order=order)
