"""The English and Swahili words that bear on an answer's value."""

# A row is one unit; its first name stands for the rest. Plurals in -s are implied.
_UNIT_NAMES = """
    percent pct asilimia | degree deg digrii nyuzi | radian rad
    dollar usd dola | cent senti | euro eur yuro | shilling ksh kes tsh tzs sh shilingi
    pound lb gbp pauni ratili | yen | rupee | ounce oz aunsi | ton tonne tani
    milligram mg | gram g gramu | kilogram kg kilo kilogramu
    millimeter millimetre mm milimita | centimeter centimetre cm sentimita
    meter metre m mita | kilometer kilometre km kilomita | inch inches in inchi
    foot feet ft futi | yard yd yadi | mile mi maili | mph
    milliliter millilitre ml mililita | liter litre l lita | gallon gal galoni
    second sec s sekunde | minute min dakika | hour hr h saa | day siku | week wiki
    month mwezi miezi | year yr mwaka miaka | am | pm
"""
UNITS = {
    spelling: names[0]
    for names in map(str.split, _UNIT_NAMES.strip().replace("\n", "|").split("|"))
    for name in names
    for spelling in ([name, f"{name}s"] if len(name) > 1 else [name])
}

SCALES = {
    **dict.fromkeys(["hundred", "mia"], 10**2),
    **dict.fromkeys(["thousand", "elfu"], 10**3),
    **dict.fromkeys(["million", "milioni"], 10**6),
    **dict.fromkeys(["billion", "bilioni"], 10**9),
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
"""
_MODIFIERS = """
    than least most over under above below between beyond exceeds up except when negative minus
    plus times twice double half halves third thirds quarter fourths fifths tenths hundredths
    dozen hundreds thousands millions billions cubed factorial root power mod modulo multiple
    divisible infinity undefined
    zaidi chini angalau kati hasi nusu robo laki
"""
HEDGES = frozenset(_HEDGES.split())  # a sentence with one of these commits to nothing
QUALIFIERS = HEDGES.union(_MODIFIERS.split())  # beside a value, these are never dropped

CONJUNCTIONS = ("and", "or", "na", "au")
COPULAS = ("is", "are", "was", "be", "equals", "ni")
YES_NO = {"yes": True, "ndiyo": True, "ndio": True, "no": False, "hapana": False}
