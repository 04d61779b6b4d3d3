"""The languages to reason in. A new one needs an entry here and a `problem_<code>` column.

The Swahili and French sentences are model-written.
"""

from dataclasses import dataclass

from thinktrim.configs.options import UserError


@dataclass(frozen=True)
class Language:
    name: str
    short_code: str  # ISO 639-1, as PolyMath and the language identifier know it
    english_problem: str  # introduces the problem in English
    english_solution: str  # introduces the English solution
    instruction: str  # asks for reasoning in this language, and a boxed answer
    opening: str  # the first sentence of the thinking


LANGUAGES = {
    "swa": Language(
        "Swahili",
        "sw",
        english_problem="Swali hili kwa Kiingereza:",
        english_solution="Hili ni suluhisho sahihi kwa Kiingereza. Lielewe, kisha utatue mwenyewe:",
        instruction="Fikiri hatua kwa hatua kwa Kiswahili, kisha weka jibu ndani ya \\boxed{}.",
        opening="Nitaanza kufikiri kwa Kiswahili.",
    ),
    "fra": Language(
        "French",
        "fr",
        english_problem="Le même problème en anglais :",
        english_solution="Voici une solution correcte en anglais. Comprends-la, puis résous seul :",
        instruction="Raisonne étape par étape en français, puis mets la réponse dans \\boxed{}.",
        opening="Je vais raisonner en français.",
    ),
    "eng": Language(
        "English",
        "en",
        english_problem="The problem as it was first written:",
        english_solution="Here is a correct solution. Understand it, then solve it yourself:",
        instruction="Think step by step in English, then put the answer within \\boxed{}.",
        opening="I will think in English.",
    ),
}


def check_language(code: str) -> None:
    if code not in LANGUAGES:
        raise UserError(
            f"There are no prompts in the language {code!r}; use one of {', '.join(LANGUAGES)},"
            " or add it to configs/languages.py."
        )
