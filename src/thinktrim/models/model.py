"""A model as every stage sees it: its prompts, its identity, and an engine started on demand."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from thinktrim.configs.model import ModelConfig, ScaleConfig, StyleName
from thinktrim.data.hub import model_folder
from thinktrim.engines import Engine, start_engine
from thinktrim.errors import UserError, first_line
from thinktrim.models.adapters import ADAPTER_FILES as ADAPTER_FILES
from thinktrim.models.adapters import check_adapter, check_adapter_fits
from thinktrim.models.prompts import Prompter, detect_style
from thinktrim.models.sizing import Footprint, token_bytes, weight_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Identity:
    """What a sweep or a regressor records of its model. Names may move; fingerprints do not."""

    name: str
    weights: str
    style: StyleName
    hidden_size: int
    adapter: str | None = None
    adapter_weights: str | None = None

    def wearing(self, adapter: Path | None) -> Self:
        path, weights = (str(adapter.resolve()), fingerprint(adapter)) if adapter else (None, None)
        return replace(self, adapter=path, adapter_weights=weights)

    def require(self, other: "Identity", what: str) -> None:
        """Refuses `other` unless `what`, which was made with this model, holds for it too."""
        differences = {
            f"hidden size {self.hidden_size}, not {other.hidden_size}": "hidden_size",
            f"the weights of {self.name}, not those of {other.name}": "weights",
            f"the adapter {self.adapter}, not {other.adapter}": "adapter_weights",
            f"the prompt style {self.style}, not {other.style}": "style",
        }
        for difference, field in differences.items():
            if getattr(self, field) != getattr(other, field):
                raise UserError(
                    f"{what} was made for {difference}; use that model, or sweep this one."
                )


class Model:
    """Reads only the tokenizer and the configuration, so that mistakes show before weights load."""

    def __init__(self, config: ModelConfig) -> None:
        if config.model is None:
            raise UserError("No model was named; give --model a hub name or a folder.")
        adapter = config.adapter and check_adapter(config.adapter)
        self.config, self.folder = config, model_folder(config.model)

        from transformers import AutoConfig, GenerationConfig

        trust = {"trust_remote_code": config.trust_remote_code}
        try:
            tokenizer = _load_tokenizer(self.folder, config.trust_remote_code)
            shape = AutoConfig.from_pretrained(self.folder, **trust).get_text_config()
        except (OSError, ValueError) as error:
            raise UserError(
                f"{config.model} cannot be read ({first_line(error)}); check its files."
            ) from error
        if not tokenizer.chat_template:
            raise UserError(f"{config.model} has no chat template; use a chat or reasoning model.")

        if not tokenizer.is_fast:
            raise UserError(f"{config.model} has no tokenizer.json; convert its tokenizer to one.")

        if adapter:
            check_adapter_fits(adapter, self.folder, config.trust_remote_code)

        ends = [tokenizer.eos_token_id]
        if (self.folder / "generation_config.json").exists():
            listed = GenerationConfig.from_pretrained(self.folder).eos_token_id
            ends += listed if isinstance(listed, list) else [listed]
        style = config.style or detect_style(Path(config.model).absolute().name, tokenizer)
        self.prompter = Prompter(tokenizer, style, (end for end in ends if end is not None))
        self.context: int = shape.max_position_embeddings
        self.shape = shape
        self.identity = Identity(
            name=str(self.folder.resolve()) if Path(config.model).is_dir() else config.model,
            weights=fingerprint(self.folder),
            style=style,
            hidden_size=shape.hidden_size,
        ).wearing(adapter)
        self.scale, self.longest = config.to(ScaleConfig), 0
        self.replicas = 1  # the engines on this one's GPU, if it is a worker's
        self.crew: Any = None  # engines in other processes, which `generate` starts
        self._engine: Engine | None = None

    def without_long_prompts[T](
        self, problems: Sequence[T], prompt: Callable[[T], list[int]]
    ) -> list[T]:
        """Obeys --max-prompt-tokens. No budget has a say, so every stage keeps the same ones."""
        if (most := self.config.max_prompt_tokens) is None:
            return list(problems)
        kept = [problem for problem in problems if len(prompt(problem)) <= most]
        if not kept:
            raise UserError(
                f"Every prompt has more than {most:,} tokens; raise --max-prompt-tokens."
            )
        if left_out := len(problems) - len(kept):
            share = f"{left_out:,} of {len(problems):,}"
            log.warning("%s problems are left out, with prompts over %d tokens.", share, most)
        return kept

    def reserve(
        self, prompts: Iterable[tuple[str, list[int]]], needed: int, spare: int = 0
    ) -> None:
        """Refuses a named prompt with no room for `needed` tokens; `spare` more are welcome."""
        lengths = sorted((len(prompt), name) for name, prompt in prompts)
        (length, name), room = lengths[-1], self.context - needed
        if length > room:
            remedy = "shorten it"
            if (too_long := sum(other > room for other, _ in lengths)) < len(lengths):
                remedy = f"leave out such problems ({too_long:,}) with --max-prompt-tokens {room}"
            raise UserError(
                f"{name} has a prompt of {length:,} tokens and needs {needed:,} more, but the"
                f" model's context is {self.context:,}; {remedy}, or allow fewer tokens."
            )
        if length + needed + spare > self.longest:
            # Rounded well up, so that a later stage seldom needs a new engine.
            self.longest = max(4096, 1 << (length + needed + spare).bit_length())
            self.close()

    @property
    def length(self) -> int:
        """The longest request that an engine must hold."""
        return min(self.context, self.longest or self.context)

    @property
    def footprint(self) -> Footprint:
        return Footprint(weight_bytes(self.folder), token_bytes(self.shape))

    @property
    def started(self) -> bool:
        return self._engine is not None or self.crew is not None

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            self._engine = start_engine(
                self.config, self.folder, self.prompter.markers, self.length, self.replicas
            )
        return self._engine

    def wearing(self, adapter: Path | None, engine: Engine) -> Self:
        """A copy that generates on the caller's engine, which already applies `adapter`."""
        model = copy(self)
        model.identity = self.identity.wearing(adapter)
        model._engine, model.crew = engine, None
        return model

    def close(self) -> None:
        if self.crew is not None:
            self.crew.close()
            self.crew = None
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # R1-Distill-Llama names a class whose own rules do not suit its byte-level vocabulary. Some
    # versions of transformers believe the name, and lose every space.
    words = "one two"
    read_back = tokenizer.decode(tokenizer.encode(words, add_special_tokens=False))
    if words not in read_back and (folder / "tokenizer.json").exists():
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer


def fingerprint(folder: Path) -> str:
    """A hash of slices from all over the weights: quick, and the same wherever they are copied."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as weights:
            for offset in range(0, size, max(4096, size // 512)):
                weights.seek(offset)
                digest.update(weights.read(4096))
    return digest.hexdigest()[:16]
