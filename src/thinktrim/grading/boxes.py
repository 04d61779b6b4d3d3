r"""Find the last ``\boxed{...}`` of a text."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escape is one token, so \{ is not a brace
_BARE = re.compile(r"(?:\\.|[^\s$\\])+")


def last_box(text: str) -> str | None:
    """Return what the last box holds, or None if there is none, or it is empty or cut off."""
    start = max((box.end() for box in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    if text.startswith("{", start):
        end = closing_brace(text, start)
        return None if end is None else text[start + 1 : end].strip() or None
    bare = _BARE.match(text, start)
    return bare[0].rstrip(".,") or None if bare else None


def closing_brace(text: str, opening: int) -> int | None:
    """Return the index of the brace that closes the one at `opening`."""
    depth = 0
    for token in _BRACE.finditer(text, opening):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return token.start()
    return None
