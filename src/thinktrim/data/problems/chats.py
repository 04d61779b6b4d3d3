"""A cell that holds a chat: the problem that it asks, or the reply that it ends with."""

from typing import Any

from thinktrim.data.problems.texts import cell_text, unprinted
from thinktrim.errors import UserError

ROLES = {"developer": "system", "human": "user", "gpt": "assistant"}


def system_and_question(cell: Any) -> tuple[str | None, str | None]:
    """A cell that is no chat is the question itself."""
    if not (turns := _turns(cell)):
        return None, cell_text(cell)
    if turns[-1][0] == "assistant":  # the reply, which is not asked
        turns.pop()
    asked = [text for role, text in turns if role != "system"]
    if len(asked) > 1:
        raise UserError(
            "the chat has several turns, and a problem is one user turn;"
            " write the earlier turns into it, or remove the row."
        )
    system = "\n\n".join(text for role, text in turns if role == "system")
    return cell_text(system), next((cell_text(t) for role, t in turns if role == "user"), None)


def reply_of(cell: Any) -> Any:
    """A chat stands for the assistant's turn that ends it, and a list of one for its member."""
    if turns := _turns(cell):
        return turns[-1][1] if turns[-1][0] == "assistant" else ""
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _turns(cell: Any) -> list[tuple[str, str]]:
    """Each role and text, in OpenAI's layout or ShareGPT's."""
    cell = unprinted(cell)
    turns = []
    for turn in cell if isinstance(cell, list) else [cell]:
        if not isinstance(turn, dict) or not (role := turn.get("role", turn.get("from"))):
            return []
        role = str(role).lower()
        turns.append((ROLES.get(role, role), _content(turn.get("content", turn.get("value")))))
    return turns


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else cell_text(content) or ""
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("the chat holds an image or another part that is not text; remove the row.")
    return "\n".join(map(str, texts))
