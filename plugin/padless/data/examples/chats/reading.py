"""Reading a row's messages, tools and system prompt into a `Conversation`."""

import json
import math
import re
from collections.abc import Collection

from padless.data.examples.chats.message_keys import (
    MASK_KEYS,
    REASONING_KEYS,
    WEIGHT_KEYS,
    drop_ignored_extras,
    extras_of,
    without_ignored_keys,
)
from padless.data.examples.chats.providers import (
    Part,
    as_message,
    first_given,
    holds_media,
    is_whole_part,
    read_part,
    read_tool,
    without_nulls,
)
from padless.data.examples.chats.results import match_results
from padless.data.examples.chats.turns import Conversation, Json, JsonObject, ToolCall, Tools, Turn
from padless.data.sources.json_rows import parse_json
from padless.data.sources.rows import Fields
from padless.util.corrections import note_correction
from padless.util.errors import BadRow, suggest
from padless.util.templates import text_of

CHAT_FIELDS = ("messages", "conversations", "contents")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "systemInstruction", "system_instruction")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "function_call", "tool_call", "reasoning"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"function", "name", "id", "call_id", "type", *_ARGUMENT_KEYS}
_MESSAGE_KEYS = {"role", "from", "content", "value", "parts", "tool_calls", "function_call"}
_REPLY_KEYS = {*_MESSAGE_KEYS, *REASONING_KEYS, *WEIGHT_KEYS, *MASK_KEYS}
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def read_conversation(messages: Json, fields: Fields, field: str, ignored: Collection[str] = ()) -> Conversation:
    """Reads messages, with the tools and the system prompt that their row has. Errors name them by `field`.

    The keys of messages and calls that `ignored` names are left out.
    """
    turns = _read_turns(read_message_list(messages, field), field, ignored)
    if not any(turn.is_reply for turn in turns):
        raise BadRow(f"The field `{field}` has no assistant message, so there is nothing to train on. Add a reply.")
    if system := _read_system_prompt(fields):
        if turns[0].role != "system":
            turns.insert(0, Turn("system", system))
        elif turns[0].text != system:
            raise BadRow(f"The row has one system prompt in `{field}`, and another beside it. Keep one.")
    if ignored:
        drop_ignored_extras(turns, ignored)
    match_results(turns)
    variables = _decode(fields.get("chat_template_kwargs") or {}, "The field `chat_template_kwargs`")
    if not isinstance(variables, dict):
        raise BadRow("The field `chat_template_kwargs` must be an object.")
    variables = {name: value for name, value in variables.items() if value is not None}
    return Conversation(turns, _read_tools(fields), variables)


def read_message_list(messages: Json, field: str) -> list[Json]:
    """Returns the value of a field as a list, whether the row has it as one or as JSON text."""
    messages = _decode(messages, f"The field `{field}`")
    if not isinstance(messages, list):
        raise BadRow(f"The field `{field}` must be a list of messages.")
    return messages


def is_reply(message: Json) -> bool:
    """Whether a message, as the row has it, is the assistant's."""
    if not isinstance(message, dict):
        return False
    return _role_of(_speaker_of(message)) == "assistant"


def alpaca_messages(fields: Fields, request: str) -> list[JsonObject]:
    """Returns the messages of an Alpaca row: its `history`, this request, and its `output`."""
    history = _decode(fields.get("history") or [], "The field `history`")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("The field `history` must be a list of [instruction, output] pairs.")
    messages = []
    for instruction, output in [*history, [request, text_of(fields, "output")]]:
        messages += [{"role": "user", "content": instruction}, {"role": "assistant", "content": output}]
    return messages


def read_weight(value: Json, what: str) -> float:
    """Reads a weight from a number, a boolean, or either as text, which is how a table's cells come."""
    number = value
    if isinstance(value, str):
        number = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    try:
        weight = float(number)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight < 1e30:
        raise BadRow(f"{what} is {value!r}. Use true, false, or a number from 0.")
    return weight


def _decode(value: Json, what: str) -> Json:
    """Parses a value that is text. Tables and APIs keep structure as JSON text, sometimes twice over."""
    for _ in range(2):
        if isinstance(value, str):
            value = parse_json(value, what, "Write it as JSON.")
    return value


def _role_of(speaker: Json) -> str | None:
    return _ROLES.get(str(speaker).strip().lower())


def _values_of(parts: list[Part], kind: str) -> list[Json]:
    return [part.value for part in parts if part.kind == kind]


def _read_system_prompt(fields: Fields) -> str:
    name = next((name for name in SYSTEM_FIELDS if fields.get(name)), None)
    if name is None:
        return ""
    content = fields[name]
    if isinstance(content, dict):
        content = content.get("parts", [content])
    parts = _read_parts(content, f"the field `{name}`")
    if any(part.kind != "text" for part in parts):
        raise BadRow(f"The field `{name}` must hold text alone.")
    return "".join(part.value for part in parts)


def _read_turns(messages: list[Json], field: str, ignored: Collection[str]) -> list[Turn]:
    """Reads messages, and joins the pieces of a reply, which the Responses API and ms-swift list one by one."""
    turns: list[Turn] = []
    previous_speaker = ""
    for number, given in enumerate(messages, 1):
        where = f"message {number} of `{field}`"
        if not isinstance(given, dict):
            raise BadRow(f"The {where} must be an object with `role` and `content`.")
        message = as_message(without_nulls(given))
        if ignored:
            message = without_ignored_keys(message, ignored)
        speaker = _speaker_of(message)
        new_turns = _read_message(message, where)
        goes_on = speaker == "tool_call" or previous_speaker in ("reasoning", "tool_call")
        if goes_on and turns and turns[-1].is_reply and new_turns[0].is_reply:
            _join(turns[-1], new_turns[0], where)
        else:
            turns += new_turns
        previous_speaker = speaker
    return turns


def _speaker_of(message: JsonObject) -> str:
    return str(first_given(message, "role", "from", "type")).strip().lower()


def _join(reply: Turn, piece: Turn, where: str) -> None:
    """Adds a piece to the reply that it belongs to. A weight on any piece is that of the whole reply."""
    stated_weights = {turn.weight for turn in (reply, piece) if turn.is_marked or turn.weight == 0}
    if len(stated_weights) > 1:
        raise BadRow(f"The {where} is one reply with the message before it, but has another weight. Give both one.")
    reply.weight = min(stated_weights, default=1.0)
    reply.is_marked |= piece.is_marked
    if piece.reasoning:
        reply.think_block = "" if reply.reasoning else piece.think_block
    reply.reasoning = "\n\n".join(filter(None, (reply.reasoning, piece.reasoning)))
    reply.text = "\n\n".join(filter(None, (reply.text, piece.text)))
    reply.calls += piece.calls
    reply.extras |= piece.extras


def _read_message(message: JsonObject, where: str) -> list[Turn]:
    """Returns the turn of a message, or several turns where a user's message holds the results of tools."""
    speaker = first_given(message, "role", "from")
    role = _role_of(speaker)
    if role is None:
        raise BadRow(f"The `role` of {where} is {speaker!r}. {suggest(speaker, _ROLES)}")
    content = first_given(message, "content", "value", "parts")
    if _speaker_of(message) == "reasoning":
        return [_read_reasoning_item(message, content, where)]
    if role == "assistant":
        return [_read_reply(message, content, where, is_call=_speaker_of(message) in ("function_call", "tool_call"))]
    if content is None:
        raise BadRow(f"The {where} has no `content`. Give it text, or remove it.")
    if message.get("tool_calls") or message.get("function_call"):
        raise BadRow(f"The {where} calls a tool, which only the assistant can. Correct its `role`.")
    parts = _read_result_parts(content, where) if role == "tool" else _read_parts(content, where)
    if any(part.kind in ("call", "reasoning") for part in parts):
        raise BadRow(f"The {where} has a call or reasoning, which only the assistant can. Correct its `role`.")
    turns = [_read_result(part, where) for part in parts if part.kind == "result"]
    texts = _values_of(parts, "text")
    if texts or not turns:
        turns.append(Turn(role, "".join(texts)))
    turns[-1].extras.update(extras_of(message, _MESSAGE_KEYS))
    return turns


def _read_parts(content: Json, where: str) -> list[Part]:
    if isinstance(content, str):
        return [Part("text", content)]
    parts = [read_part(given) for given in content] if isinstance(content, list) else [None]
    if None in parts:
        raise BadRow(
            f"The `content` of {where} must be text or a list of text parts. Remove images, audio and the like."
        )
    return [part for part in parts if part is not None]


def _read_result_parts(content: Json, where: str) -> list[Part]:
    """Reads what a tool returned, which may be any JSON."""
    if isinstance(content, str):
        return [Part("text", content)]
    if holds_media(content):
        note_correction("a part of a message that is not text is refused")
        raise BadRow(f"The result in {where} must be text or JSON. Remove images, audio and the like.")
    if isinstance(content, list) and content:
        if all(map(is_whole_part, content)):
            return _read_parts(content, where)
        if all(map(read_part, content)):
            note_correction("a tool's result that is a list of records keeps all their fields")
    return [Part("text", json.dumps(content, ensure_ascii=False, default=str))]


def _read_result(result: Part, where: str) -> Turn:
    turn = Turn("tool", "".join(str(part.value) for part in _read_result_parts(result.value, where)))
    if result.call_id:
        turn.extras["tool_call_id"] = result.call_id
    if result.name:
        turn.extras["name"] = result.name
    return turn


def _read_reasoning_item(message: JsonObject, content: Json, where: str) -> Turn:
    parts = _read_parts(content or "", where)
    if any(part.kind in ("call", "result") for part in parts):
        raise BadRow(f"The {where} is reasoning, and must hold text alone.")
    reasoning = "\n\n".join(part.value for part in parts)
    return _read_reply({**message, "reasoning_content": reasoning}, "", where, is_call=False)


def _read_reply(message: JsonObject, content: Json, where: str, *, is_call: bool) -> Turn:
    """Reads an assistant's message. With `is_call`, its role says that its whole content is a tool call."""
    if is_call and not isinstance(content, str):
        parts = [Part("call", content)]
    else:
        parts = _read_parts("" if content is None else content, where)
    if any(part.kind == "result" for part in parts):
        raise BadRow(f"The {where} holds a tool's result. Move that to a message of its own.")
    turn = Turn("assistant", "".join(_values_of(parts, "text")), extras=extras_of(message, _REPLY_KEYS))
    if not turn.text and isinstance(turn.extras.get("refusal"), str) and turn.extras["refusal"]:
        note_correction("a reply's `refusal` is its text")
        turn.text = content = turn.extras.pop("refusal")
    _set_reasoning(turn, message, parts, where)
    calls_in_content = _values_of(parts, "call")
    if is_call and turn.text:
        calls_in_content = [turn.text]
        turn.text = ""
    turn.calls = _read_calls(message, calls_in_content, where)
    if content is None and not (turn.calls or turn.reasoning):
        raise BadRow(f"The {where} has no `content` and calls no tool. Give it text, or remove it.")
    turn.weight = _read_reply_weight(message, where)
    turn.is_marked = turn.weight > 0 and first_given(message, *WEIGHT_KEYS, *MASK_KEYS) is not None
    return turn


def _set_reasoning(turn: Turn, message: JsonObject, parts: list[Part], where: str) -> None:
    """Gathers a reply's reasoning from its parts, its keys, and a think block, which is taken out of its text."""
    thoughts = _values_of(parts, "reasoning")
    for key in REASONING_KEYS:
        if not message.get(key):
            continue
        if not isinstance(message[key], str):
            raise BadRow(f"The `{key}` of {where} must be text.")
        thoughts.append(message[key])
    if block := _THINK_BLOCK.match(turn.text):
        if not thoughts:
            turn.think_block = block[0]
        turn.text = turn.text[block.end() :]
        thoughts.append(block[1].strip("\n"))
    # Some files have the same reasoning under two names.
    distinct = {thought.strip(): thought for thought in thoughts if thought.strip()}
    turn.reasoning = "\n\n".join(distinct.values())


def _read_reply_weight(message: JsonObject, where: str) -> float:
    weight = 1.0
    for key in WEIGHT_KEYS:
        if message.get(key) is not None:
            weight *= read_weight(message[key], f"The `{key}` of {where}")
    if message.get("loss_scale") is not None and read_weight(message["loss_scale"], where) != 1:
        note_correction("a reply's `loss_scale` is read")
    if message.get("mask") is not None:
        mask = str(message["mask"]).strip().lower()
        if mask != "false":
            note_correction("a reply's `mask` is read")
        if mask not in ("true", "false"):  # Some trainers write 1 for a turn that is trained, and others 0.
            raise BadRow(
                f"The `mask` of {where} is {message['mask']!r}, which could mean either. Write true for a reply that "
                "is not trained and false for one that is, or set `ignore_fields: [mask]`."
            )
    for key in MASK_KEYS:
        if message.get(key) is not None and read_weight(message[key], f"The `{key}` of {where}"):
            return 0.0
    return weight


def _read_calls(message: JsonObject, calls_in_content: list[Json], where: str) -> list[ToolCall]:
    listed = message.get("tool_calls") or message.get("function_call")
    entries = [listed] if listed else calls_in_content
    given: list[Json] = []
    for entry in entries:
        decoded = _decode(entry, f"The tool call in {where}")
        given += decoded if isinstance(decoded, list) else [decoded]
    calls = [_read_call(call, where) for call in given]
    # LangChain repeats a provider's own calls in the content.
    if listed and calls_in_content and len(calls_in_content) != len(calls):
        raise BadRow(f"The {where} has calls in its content, and others in `tool_calls`. Keep one list.")
    return calls


def _read_call(call: Json, where: str) -> ToolCall:
    call = _decode(call, f"The tool call in {where}")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"A tool call in {where} has no function `name`. Give it one.")
    merged = {key: value for key, value in {**call, **function}.items() if value is not None}
    extras = {key: value for key, value in merged.items() if key not in _CALL_KEYS}
    candidates = [merged[key] for key in _ARGUMENT_KEYS if key in merged]
    if not candidates:
        for key, value in extras.items():
            if isinstance(value, dict | list | str):
                raise BadRow(
                    f"A tool call in {where} has `{key}`, but no `arguments`. Put its arguments under that name."
                )
    arguments = _decode(next(filter(None, candidates), {}), f"`arguments` in {where}")
    if not isinstance(arguments, dict):
        raise BadRow(f"The `arguments` of a tool call in {where} must be a JSON object.")
    return ToolCall(function["name"], arguments, call.get("id") or call.get("call_id") or None, extras)


def _read_tools(fields: Fields) -> Tools:
    bedrock_config = _decode(fields.get("toolConfig") or {}, "The field `toolConfig`")
    given = fields.get("tools") or fields.get("functions")
    if not given and isinstance(bedrock_config, dict):
        given = bedrock_config.get("tools")
    entries = _decode(given or [], "The field `tools`")
    if not isinstance(entries, list):
        raise BadRow("The field `tools` must be a list of function descriptions.")
    entries = [_decode(entry, "A tool in `tools`") for entry in entries]
    if all(isinstance(entry, dict) for entry in entries):
        tools = [tool for entry in entries for tool in read_tool(entry)]
        if all(isinstance(tool["function"], dict) for tool in tools):
            return tools or None
    raise BadRow("Each of `tools` must be an object that describes a function.")
