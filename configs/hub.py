"""The hub's names for the models and data sets, and where they land."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from thinktrim.configs.options import Config, option

L1_MODEL = "l3lab/L1-Qwen-1.5B-Exact"
R1_MODEL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

MATH_DATASET = "qwedsacf/competition_math"
MATH500_DATASET = "HuggingFaceH4/MATH-500"
AIME_DATASET = "di-zhang-fdu/AIME_1983_2024"

MODELS_DIR = Path("models")
DATA_DIR = Path("data")
DATASET_FILES = {
    MATH_DATASET: DATA_DIR / "math.parquet",
    MATH500_DATASET: DATA_DIR / "math500.parquet",
    AIME_DATASET: DATA_DIR / "aime.parquet",
}


@dataclass(frozen=True, kw_only=True)
class DownloadConfig(Config):
    """Fetch data sets into data/ and models into models/."""

    what: Literal["data", "models", "all"] = option("all", "what to fetch", positional=True)
    models: tuple[str, ...] = option(
        (L1_MODEL, R1_MODEL), "models, as owner/name", aliases=("--model",)
    )
    datasets: tuple[str, ...] = option(
        tuple(DATASET_FILES), "data sets, as owner/name or owner/name:subset", aliases=("--data",)
    )
