"""Finding the messages in a row's fields, and joining a prompt's to an answer's, for fine-tuning and pairs alike."""

import re

from padless.data.examples.chats.providers import first_given
from padless.data.examples.chats.reading import is_reply, read_message_list
from padless.data.examples.chats.turns import Json
from padless.data.examples.fields import unread_field
from padless.data.sources.json_rows import parse_json
from padless.util.corrections import note_correction
from padless.util.errors import BadRow

Messages = list[Json]

_SAME_ROLES = {"human": "user", "developer": "system", "observation": "tool", "tool_response": "tool"}
_BEGINS_AS_JSON = re.compile(r"""\s*"?(\[\s*(\\?")?)?\{\s*\\*["']""")
_NAMES_A_SPEAKER = re.compile(
    r"""["'](role|from)\\*["']\s*:\s*\\*["'](system|developer|user|human|assistant|gpt|model)"""
)
_CONTENT_KEYS = ("content", "value", "parts", "tool_calls")


def messages_in(value: Json, name: str) -> Messages | None:
    """Returns the messages of a field that has a list of them, one alone, or either as JSON text. Else None."""
    if isinstance(value, str):
        return _messages_in_text(value, name)
    if isinstance(value, dict):
        return [value]
    return read_message_list(value, name) if isinstance(value, list) else None


def _messages_in_text(text: str, name: str) -> Messages | None:
    if not (_BEGINS_AS_JSON.match(text) and _NAMES_A_SPEAKER.search(text)):
        return None
    try:
        value = parse_json(text, f"The field `{name}`", "")
        messages = read_message_list([value] if isinstance(value, dict) else value, name)
    except BadRow:
        if not (text.lstrip().startswith("[") and text.rstrip().endswith("}]")):
            return None
        note_correction("messages that are not valid JSON are refused")
        raise BadRow(
            f"The field `{name}` looks like messages, but is not valid JSON. Write it with `json.dumps`. To feed it "
            "as text, name it in a template, such as `prompt_template`."
        ) from None
    if not all(isinstance(message, dict) for message in messages):
        return None
    if not any(role_of(message) and first_given(message, *_CONTENT_KEYS) is not None for message in messages):
        return None
    note_correction("messages that are written as JSON text are read as a chat")
    return messages


def as_messages(value: str | Messages, role: str) -> Messages:
    """Returns messages as they are, and a text as one message of this role."""
    if isinstance(value, list) and value:
        return value
    return [{"role": role, "content": value or ""}]


def role_of(message: Json) -> str:
    """Returns the usual name of a message's role, or an empty string if it names none."""
    if is_reply(message):
        return "assistant"
    if not isinstance(message, dict):
        return ""
    speaker = str(first_given(message, "role", "from") or "").strip().lower()
    if not speaker and message.get("type") in ("human", "system", "tool"):  # As LangChain has it.
        speaker = message["type"]
    return _SAME_ROLES.get(speaker, speaker)


def text_in(message: Json) -> str:
    """Returns a message's text without the space around it, to tell whether two messages say the same."""
    if not isinstance(message, dict):
        return str(message)
    content = first_given(message, "content", "value", "parts", "data", "output", "arguments")
    if isinstance(content, dict) and "content" in content:
        content = content["content"]
    if isinstance(content, list):
        content = "".join(str(part.get("text") or part) if isinstance(part, dict) else str(part) for part in content)
    return str(content or "").strip()


def are_same(first: Messages, second: Messages) -> bool:
    """Whether two lists have the same speakers and texts, however each spells them."""
    if len(first) != len(second):
        return False
    return all(role_of(a) == role_of(b) and text_in(a) == text_in(b) for a, b in zip(first, second, strict=True))


def opens_with_request(messages: Messages) -> bool:
    """Whether messages begin as a prompt does, and not as an answer."""
    return role_of(messages[0]) in ("system", "user")


def holds_prompt(answer: Messages, prompt: Messages) -> bool:
    """Whether an answer is a whole chat that begins with the prompt, perhaps after a system turn of its own."""
    if role_of(answer[0]) == "system" and role_of(prompt[0]) != "system":
        answer = answer[1:]
    return len(answer) > len(prompt) and are_same(answer[: len(prompt)], prompt)


def split_at_answer(prompt: Messages, answer: Messages, prompt_name: str, name: str) -> tuple[Messages, Messages]:
    """Returns the prompt and what follows it, so that the turns that an answer repeats stand only once."""
    if not prompt or not opens_with_request(answer):
        return prompt, answer
    if role_of(answer[0]) == "system" and role_of(prompt[0]) != "system":
        prompt = [answer[0], *prompt]
    for repeated in range(min(len(prompt), len(answer) - 1), 0, -1):
        if are_same(prompt[-repeated:], answer[:repeated]):
            note_correction("a prompt that its answer repeats is fed once")
            return prompt, answer[repeated:]
    is_next_request = role_of(prompt[-1]) != "user" and role_of(answer[0]) == "user"
    begins_again = any(are_same([message], answer[:1]) for message in prompt[:2])
    if is_next_request and not begins_again:
        return prompt, answer
    raise other_prompt(prompt_name, name)


def other_prompt(prompt_name: str, name: str) -> BadRow:
    """Returns the error for an answer that is a whole chat, whose prompt is not the row's."""
    return unread_field(prompt_name, f"differs from the prompt that `{name}` begins with. Give both the same prompt.")


def with_request(history: Messages, request: Json) -> Messages:
    """Returns the history with the row's question as its last turn, unless it has that turn already."""
    if not isinstance(request, str) or not request.strip() or (history and role_of(history[-1]) == "user"):
        return history
    if any(request.strip() == text_in(message) for message in history):
        return history
    note_correction("a `prompt` that follows the history in `messages` is fed")
    return [*history, {"role": "user", "content": request}]
