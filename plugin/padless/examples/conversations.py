"""The schemas that chats come in, all turned into OpenAI's messages."""

import json
from typing import Any, NamedTuple

from padless.sources.json_rows import parse_json
from padless.sources.rows import Fields
from padless.util.errors import BadRow, suggest
from padless.util.templates import text_of

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_READ_KEYS = {"role", "from", "content", "value", "weight", "tool_calls", "function_call"}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    weights: list[bool]  # For each reply, whether it may be trained.

    @property
    def replies(self) -> list[int]:
        return [place for place, message in enumerate(self.messages) if message["role"] == "assistant"]


def read_conversation(turns: Any, fields: Fields, field: str) -> Conversation:
    turns = _decoded(turns, f"The field `{field}`")
    if not isinstance(turns, list):
        raise BadRow(f"The field `{field}` must be a list of messages.")
    messages, weights = [], []
    for number, turn in enumerate(turns, 1):
        where = f"message {number} of `{field}`"
        messages.append(_message(turn, where))
        if turn.get("weight") not in (None, 0, 1):
            raise BadRow(f"The `weight` of {where} is {turn['weight']!r}. Use 0 or 1.")
        if messages[-1]["role"] == "assistant":
            weights.append(turn.get("weight") != 0)
    if not weights:
        raise BadRow(f"The field `{field}` has no assistant message, so there is nothing to train on. Add a reply.")
    if field != "messages" and fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(fields, "system")})
    _name_calls(messages)
    return Conversation(messages, _tools(fields.get("tools") or fields.get("functions")), weights)


def alpaca_turns(fields: Fields, request: str) -> list[Message]:
    history = _decoded(fields.get("history") or [], "The field `history`")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("The field `history` must be a list of [instruction, output] pairs.")
    pairs = [*history, [request, text_of(fields, "output")]]
    return [{"role": role, "content": pair[at]} for pair in pairs for at, role in enumerate(("user", "assistant"))]


def _decoded(value: Any, what: str) -> Any:
    """Tables and APIs keep structure as JSON text, sometimes twice over."""
    for _ in range(2):
        if isinstance(value, str):
            value = parse_json(value, what, "Write it as JSON.")
    return value


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"The {where} must be an object with `role` and `content`.")
    speaker = turn.get("role", turn.get("from"))
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow(f"The `role` of {where} is {speaker!r}. {suggest(speaker, _ROLES)}")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    if content is None and not calls:
        raise BadRow(f"The {where} has no `content` and calls no tool. Give it text, or remove it.")
    others = {key: value for key, value in turn.items() if key not in _READ_KEYS and value is not None}
    # Templates print null content as "None", or fail on it.
    message = {"role": role, "content": "" if content is None else _text(content, role, where), **others}
    if calls:
        calls = _decoded(calls, f"The tool call in {where}")
        message["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _text(content: Any, role: str, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(_is_text_part(part) for part in content) and (content or role != "tool"):
        return "".join(part["text"] for part in content)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise BadRow(f"The `content` of {where} must be text or a list of text parts. Remove images, audio and the like.")


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and isinstance(part.get("text"), str) and str(part.get("type", "text")).endswith("text")
    )


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"A tool call in {where} has no function `name`. Give it one.")
    arguments = _decoded(function.get("arguments") or function.get("parameters") or {}, f"`arguments` in {where}")
    if not isinstance(arguments, dict):
        raise BadRow(f"The `arguments` of a tool call in {where} must be a JSON object.")
    own_id = {"id": call["id"]} if call.get("id") else {}
    return {**own_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _name_calls(messages: list[Message]) -> None:
    """Give ids to the calls that have none, and to their results. Mistral's template needs nine characters."""
    unanswered: list[str] = []
    count = 0
    for message in messages:
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        elif message["role"] == "assistant":
            unanswered = []
        for call in message.get("tool_calls", ()):
            count += 1
            unanswered.append(call.setdefault("id", f"call{count:05d}"))


def _tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = _decoded(tools or [], "The field `tools`")
    if not isinstance(tools, list):
        raise BadRow("The field `tools` must be a list of function descriptions.")
    described = [_decoded(tool, "A tool in `tools`") for tool in tools]
    if not all(isinstance(tool, dict) and isinstance(tool.get("function", tool), dict) for tool in described):
        raise BadRow("Each of `tools` must be an object that describes a function.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in described] or None
