"""Reading a row's messages, tools and system prompt into a `Conversation`."""

import json
import math
import re
from typing import Any

from padless.data.examples.chats.providers import Piece, read_part, read_tool
from padless.data.examples.chats.turns import Conversation, ToolCall, Turn
from padless.data.sources.json_rows import parse_json
from padless.data.sources.rows import Fields
from padless.util.errors import BadRow, suggest
from padless.util.templates import text_of

CHAT_FIELDS = ("messages", "conversations", "contents")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "systemInstruction", "system_instruction")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "train", "trainable", "training", "loss", "loss_mask", "step_loss_mask")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_READ_KEYS = {"role", "from", "content", "value", "parts", "tool_calls", "function_call", "weight"}
_READ_IN_REPLIES = {*_READ_KEYS, *_REASONING_KEYS, *_WEIGHT_KEYS, "masked"}
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def read_conversation(messages: Any, fields: Fields, field: str) -> Conversation:
    messages = decoded(messages, f"The field `{field}`")
    if not isinstance(messages, list):
        raise BadRow(f"The field `{field}` must be a list of messages.")
    turns = [turn for number, each in enumerate(messages, 1) for turn in _turns(each, f"message {number} of `{field}`")]
    if not any(turn.is_reply for turn in turns):
        raise BadRow(f"The field `{field}` has no assistant message, so there is nothing to train on. Add a reply.")
    if system := _system_prompt(fields):
        if turns[0].role != "system":
            turns.insert(0, Turn("system", system))
        elif turns[0].text != system:
            raise BadRow(f"The row has one system prompt in `{field}`, and another beside it. Keep one.")
    _name_calls(turns)
    variables = decoded(fields.get("chat_template_kwargs") or {}, "The field `chat_template_kwargs`")
    if not isinstance(variables, dict):
        raise BadRow("The field `chat_template_kwargs` must be an object.")
    return Conversation(turns, _tools(fields), {name: value for name, value in variables.items() if value is not None})


def is_reply(message: Any) -> bool:
    speaker = message.get("role", message.get("from", message.get("type"))) if isinstance(message, dict) else None
    return _ROLES.get(str(speaker).strip().lower()) == "assistant"


def alpaca_messages(fields: Fields, request: str) -> list[dict[str, Any]]:
    history = decoded(fields.get("history") or [], "The field `history`")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("The field `history` must be a list of [instruction, output] pairs.")
    pairs = [*history, [request, text_of(fields, "output")]]
    return [{"role": role, "content": pair[at]} for pair in pairs for at, role in enumerate(("user", "assistant"))]


def decoded(value: Any, what: str) -> Any:
    """Tables and APIs keep structure as JSON text, sometimes twice over."""
    for _ in range(2):
        if isinstance(value, str):
            value = parse_json(value, what, "Write it as JSON.")
    return value


def read_weight(value: Any, what: str) -> float:
    """A table's cells are text."""
    try:
        weight = float({"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight < 1e30:
        raise BadRow(f"{what} is {value!r}. Use true, false, or a number from 0.")
    return weight


def _system_prompt(fields: Fields) -> str:
    name = next((name for name in SYSTEM_FIELDS if fields.get(name)), None)
    if name is None:
        return ""
    value = fields[name]
    pieces = _pieces(value.get("parts", [value]) if isinstance(value, dict) else value, f"the field `{name}`")
    if any(piece.kind != "text" for piece in pieces):
        raise BadRow(f"The field `{name}` must hold text alone.")
    return "".join(piece.value for piece in pieces)


def _turns(message: Any, where: str) -> list[Turn]:
    """Several, where a user's message holds the results of tools."""
    if not isinstance(message, dict):
        raise BadRow(f"The {where} must be an object with `role` and `content`.")
    if "type" in message and not message.keys() & {"role", "from"}:  # LangChain.
        own = message["data"] if isinstance(message.get("data"), dict) else message
        message = {"role": message["type"], **{key: v for key, v in own.items() if key != "type" and v not in ({}, [])}}
    speaker = message.get("role", message.get("from"))
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow(f"The `role` of {where} is {speaker!r}. {suggest(speaker, _ROLES)}")
    content = next((message[key] for key in ("content", "value", "parts") if message.get(key) is not None), None)
    read = _READ_IN_REPLIES if role == "assistant" else _READ_KEYS
    # A flag that says what holds anyway, that this turn is not trained, is nothing to report.
    extras = {
        key: v for key, v in message.items() if key not in read and v is not None and (v or key not in _WEIGHT_KEYS)
    }
    if role == "assistant":
        return [_reply(message, content, extras, where, is_call=speaker == "function_call")]
    if content is None:
        raise BadRow(f"The {where} has no `content`. Give it text, or remove it.")
    if message.get("tool_calls") or message.get("function_call"):
        raise BadRow(f"The {where} calls a tool, which only the assistant can. Correct its `role`.")
    pieces = _result_pieces(content, where) if role == "tool" else _pieces(content, where)
    if any(piece.kind in ("call", "reasoning") for piece in pieces):
        raise BadRow(f"The {where} has a call or reasoning, which only the assistant can. Correct its `role`.")
    turns = [_result(piece, where) for piece in pieces if piece.kind == "result"]
    texts = [piece.value for piece in pieces if piece.kind == "text"]
    if texts or not turns:
        turns.append(Turn(role, "".join(texts)))
    turns[-1].extras.update(extras)
    return turns


def _pieces(content: Any, where: str) -> list[Piece]:
    if isinstance(content, str):
        return [Piece("text", content)]
    pieces = [read_part(part) for part in content] if isinstance(content, list) else [None]
    if None in pieces:
        raise BadRow(
            f"The `content` of {where} must be text or a list of text parts. Remove images, audio and the like."
        )
    return list(filter(None, pieces))


def _result_pieces(content: Any, where: str) -> list[Piece]:
    """A tool may return any JSON."""
    parts = content if isinstance(content, list) else []
    is_media = any(isinstance(each, dict) and str(each.get("type")).startswith(("image", "audio")) for each in parts)
    if isinstance(content, str) or is_media or (parts and all(map(read_part, parts))):
        return _pieces(content, where)
    return [Piece("text", json.dumps(content, ensure_ascii=False, default=str))]


def _result(piece: Piece, where: str) -> Turn:
    text = "".join(str(each.value) for each in _result_pieces(piece.value, where))
    return Turn(
        "tool", text, extras={key: v for key, v in (("tool_call_id", piece.call_id), ("name", piece.name)) if v}
    )


def _reply(message: dict[str, Any], content: Any, extras: dict[str, Any], where: str, *, is_call: bool) -> Turn:
    pieces = (
        [Piece("call", content)]
        if is_call and not isinstance(content, str)
        else _pieces("" if content is None else content, where)
    )
    if any(piece.kind == "result" for piece in pieces):
        raise BadRow(f"The {where} holds a tool's result. Move that to a message of its own.")
    turn = Turn("assistant", "".join(piece.value for piece in pieces if piece.kind == "text"), extras=extras)
    thoughts = [piece.value for piece in pieces if piece.kind == "reasoning"]
    for key in (key for key in _REASONING_KEYS if message.get(key)):
        if not isinstance(message[key], str):
            raise BadRow(f"The `{key}` of {where} must be text.")
        thoughts.append(message[key])
    if block := _THINK_BLOCK.match(turn.text):
        turn.think_block, turn.text = "" if thoughts else block[0], turn.text[block.end() :]
        thoughts.append(block[1].strip("\n"))
    # Some files have the same reasoning under two names.
    turn.reasoning = "\n\n".join({each.strip(): each for each in thoughts if each.strip()}.values())
    given = [piece.value for piece in pieces if piece.kind == "call"]
    if is_call and turn.text:
        given, turn.text = [turn.text], ""
    listed = message.get("tool_calls") or message.get("function_call")
    calls = [decoded(each, f"The tool call in {where}") for each in ([listed] if listed else given)]
    turn.calls = [_call(call, where) for each in calls for call in (each if isinstance(each, list) else [each])]
    if listed and given and len(given) != len(turn.calls):  # LangChain repeats a provider's own in the content.
        raise BadRow(f"The {where} has calls in its content, and others in `tool_calls`. Keep one list.")
    if content is None and not (turn.calls or turn.reasoning):
        raise BadRow(f"The {where} has no `content` and calls no tool. Give it text, or remove it.")
    for key in (key for key in _WEIGHT_KEYS if message.get(key) is not None):
        turn.weight *= read_weight(message[key], f"The `{key}` of {where}")
    if message.get("masked") is not None:
        turn.weight *= not read_weight(message["masked"], f"The `masked` of {where}")
    return turn


def _call(call: Any, where: str) -> ToolCall:
    call = decoded(call, f"The tool call in {where}")
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"A tool call in {where} has no function `name`. Give it one.")
    both = {key: value for key, value in {**call, **function}.items() if value is not None}
    extras = {key: v for key, v in both.items() if key not in ("function", "name", "id", "type", *_ARGUMENT_KEYS)}
    given = [both[key] for key in _ARGUMENT_KEYS if key in both]
    if not given and (unknown := [key for key, value in extras.items() if isinstance(value, dict | list | str)]):
        raise BadRow(
            f"A tool call in {where} has `{unknown[0]}`, but no `arguments`. Put its arguments under that name."
        )
    arguments = decoded(next(filter(None, given), {}), f"`arguments` in {where}")
    if not isinstance(arguments, dict):
        raise BadRow(f"The `arguments` of a tool call in {where} must be a JSON object.")
    return ToolCall(function["name"], arguments, call.get("id") or None, extras)


def _name_calls(turns: list[Turn]) -> None:
    """Give ids to the calls that have none, and to their results. Mistral's template needs nine characters."""
    unanswered: list[str | None] = []
    count = 0
    for turn in turns:
        if turn.role == "tool" and unanswered:
            turn.extras.setdefault("tool_call_id", unanswered.pop(0))
        elif turn.is_reply:
            turn.calls = [call._replace(id=call.id or f"call{count + at:05d}") for at, call in enumerate(turn.calls, 1)]
            unanswered, count = [call.id for call in turn.calls], count + len(turn.calls)


def _tools(fields: Fields) -> list[dict[str, Any]] | None:
    bedrock = decoded(fields.get("toolConfig") or {}, "The field `toolConfig`")
    given = fields.get("tools") or fields.get("functions") or (bedrock.get("tools") if isinstance(bedrock, dict) else 0)
    tools = decoded(given or [], "The field `tools`")
    if not isinstance(tools, list):
        raise BadRow("The field `tools` must be a list of function descriptions.")
    described = [decoded(tool, "A tool in `tools`") for tool in tools]
    read = [each for tool in described if isinstance(tool, dict) for each in read_tool(tool)]
    if not all(isinstance(each, dict) for each in (*described, *(tool["function"] for tool in read))):
        raise BadRow("Each of `tools` must be an object that describes a function.")
    return read or None
