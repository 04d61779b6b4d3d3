"""The words that bear on an answer's value: English, Swahili, and a few of other languages."""

import re

# A row is one unit; its first name stands for the rest. Plurals in -s are implied.
_UNIT_NAMES = """
    percent pct asilimia | degree deg digrii nyuzi | radian rad
    dollar usd dola | cent senti | euro eur yuro | shilling ksh kes tsh tzs sh shilingi
    pound lb gbp pauni ratili | yen | rupee | naira | baht บาท | ounce oz aunsi | ton tonne tani
    milligram mg | gram g gramu | kilogram kg kilo kilogramu 千克
    millimeter millimetre mm milimita | centimeter centimetre cm sentimita
    meter metre m mita | kilometer kilometre km kilomita 千米 | inch inches in inchi
    foot feet ft futi | yard yd yadi | mile mi maili | mph
    milliliter millilitre ml mililita | liter litre l lita | gallon gal galoni
    second sec s sekunde | minute min dakika | hour hr h saa | day siku | week wiki
    month mwezi miezi | year yr mwaka miaka | am | pm
    celsius | fahrenheit | newton | joule | watt | volt
"""
UNITS = {
    spelling: names[0]
    for names in map(str.split, _UNIT_NAMES.strip().replace("\n", "|").split("|"))
    for name in names
    for spelling in ([name, f"{name}s"] if len(name) > 1 else [name])
}

SCALES = {
    **dict.fromkeys(["hundred", "mia", "百", "ร้อย"], 10**2),
    **dict.fromkeys(["thousand", "elfu", "mille", "тысяч", "тысячи", "тыс", "千", "พัน"], 10**3),
    **dict.fromkeys(["mil", "tausend", "হাজার", "వేల", "వేలు"], 10**3),
    **dict.fromkeys(["万", "萬", "만", "หมื่น"], 10**4),
    **dict.fromkeys(["lakh", "lakhs", "laki", "लाख", "লাখ", "లక్ష", "లక్షలు", "แสน"], 10**5),
    **dict.fromkeys(["million", "milioni", "миллион", "миллиона", "миллионов"], 10**6),
    **dict.fromkeys(["millions", "millionen", "millón", "millones", "млн", "ล้าน"], 10**6),
    **dict.fromkeys(["crore", "crores", "करोड़"], 10**7),
    **dict.fromkeys(["亿", "億"], 10**8),
    **dict.fromkeys(["billion", "bilioni", "milliard", "milliards", "млрд"], 10**9),
    **dict.fromkeys(["milliarde", "milliarden"], 10**9),
    **dict.fromkeys(["trillion", "trilioni"], 10**12),
}

NUMERALS = {
    name: str(value)
    for names in (
        "zero one two three four five six seven eight nine ten",
        "sifuri moja mbili tatu nne tano sita saba nane tisa kumi",
    )
    for value, name in enumerate(names.split())
}

_HEDGES = """
    no not never cannot isn don neither nor wrong incorrect false if unless otherwise
    maybe perhaps possibly might could guess assume suppose
    si sio siyo hapana ikiwa labda huenda
    pas nicht kein keine vielleicht quizás не нет নয় కాదు ไม่ 不是 ない ません
"""
_MODIFIERS = """
    than least most over under above below between beyond exceeds up except when negative minus
    plus times twice double half halves third thirds quarter fourths fifths tenths hundredths
    dozen hundreds thousands billions cubed factorial root power mod modulo multiple
    divisible infinity undefined
    zaidi chini angalau kati hasi nusu robo
    moins ou entre oder als mindestens höchstens zwischen menos más
    или более менее больше меньше หรือ กว่า 以上 以下 或 多 半 倍
"""
HEDGES = frozenset(_HEDGES.split())  # a sentence with one of these commits to nothing
QUALIFIERS = HEDGES.union(_MODIFIERS.split())  # beside a value, these are never dropped

# An alternative stands beside the value before it; a conclusion or a correction replaces it.
ALTERNATIVES = frozenset(
    ["or", "au", "alternatively", "maybe", "perhaps", "possibly", "might", "could", "labda"]
)
_CONCLUSIONS = """
    so thus hence therefore then finally final total answer which hivyo jibu
"""
CONCLUSIONS = frozenset(_CONCLUSIONS.split())
CORRECTIONS = frozenset(["no", "rather", "actually", "wait", "correction", "wrong", "incorrect"])

# These say nothing of what is counted, or of which values a variable takes.
_FILLERS = """
    the an of in and is are that such all any each every some arbitrary fixed constant constants
    number numbers value values function functions polynomial polynomials solution solutions form
    about approximately roughly exactly only total per unit units square cubic sq so thus therefore
"""
FILLERS = frozenset(_FILLERS.split())

PROPERTIES = frozenset(["even", "odd", "prime", "composite"])
DOMAINS = {
    **{word: {word} for word in ["positive", "nonnegative", "nonzero", "complex"]},
    **{word + end: {word} for word in ["real", "rational", "integer"] for end in ["", "s"]},
    "natural": {"positive", "integer"},
}

CONJUNCTIONS = ("and", "or", "na", "au")
COPULAS = ("is", "are", "was", "be", "equals", "ni")
YES_NO = {"yes": True, "ndiyo": True, "ndio": True, "no": False, "hapana": False}


def is_unspaced(word: str) -> bool:
    """Whether it is of a script, such as Thai or Chinese, that puts no space between words."""
    return word >= "\u0e00"


def words_of(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
