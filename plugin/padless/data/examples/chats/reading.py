"""Reading a row's messages, tools and system prompt into a `Conversation`."""

import json
import math
import re

from padless.data.examples.chats.providers import Part, first_given, read_part, read_tool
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
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = (
    *("weight", "loss_weight", "loss_scale", "train", "trainable", "training", "loss", "loss_mask", "step_loss_mask"),
)
_MASK_KEYS = ("masked", "mask")  # True means that the turn is not trained.
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"function", "name", "id", "type", *_ARGUMENT_KEYS}
_MESSAGE_KEYS = {"role", "from", "content", "value", "parts", "tool_calls", "function_call", "weight"}
_REPLY_KEYS = {*_MESSAGE_KEYS, *_REASONING_KEYS, *_WEIGHT_KEYS, *_MASK_KEYS}
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def read_conversation(messages: Json, fields: Fields, field: str) -> Conversation:
    """Reads messages, with the tools and the system prompt that their row has. Errors name them by `field`."""
    turns = []
    for number, message in enumerate(read_message_list(messages, field), 1):
        turns += _read_message(message, f"message {number} of `{field}`")
    if not any(turn.is_reply for turn in turns):
        raise BadRow(f"The field `{field}` has no assistant message, so there is nothing to train on. Add a reply.")
    if system := _read_system_prompt(fields):
        if turns[0].role != "system":
            turns.insert(0, Turn("system", system))
        elif turns[0].text != system:
            raise BadRow(f"The row has one system prompt in `{field}`, and another beside it. Keep one.")
    _add_call_ids(turns)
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
    speaker = message.get("role", message.get("from", message.get("type")))
    return _role_of(speaker) == "assistant"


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


def _read_message(message: Json, where: str) -> list[Turn]:
    """Returns the turn of a message, or several turns where a user's message holds the results of tools."""
    if not isinstance(message, dict):
        raise BadRow(f"The {where} must be an object with `role` and `content`.")
    if "type" in message and not message.keys() & {"role", "from"}:
        message = _from_langchain(message)
    speaker = message.get("role", message.get("from"))
    role = _role_of(speaker)
    if role is None:
        raise BadRow(f"The `role` of {where} is {speaker!r}. {suggest(speaker, _ROLES)}")
    content = first_given(message, "content", "value", "parts")
    if role == "assistant":
        return [_read_reply(message, content, where, is_call=speaker == "function_call")]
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
    turns[-1].extras.update(_extras_of(message, _MESSAGE_KEYS))
    return turns


def _from_langchain(message: JsonObject) -> JsonObject:
    body = message["data"] if isinstance(message.get("data"), dict) else message
    filled = {key: value for key, value in body.items() if key != "type" and value not in ({}, [])}
    return {"role": message["type"], **filled}


def _extras_of(message: JsonObject, known_keys: set[str]) -> JsonObject:
    extras = {}
    for key, value in message.items():
        if key in known_keys or value is None:
            continue
        # A flag that says what holds anyway, that this turn is not trained, is nothing to report.
        if value or key not in _WEIGHT_KEYS:
            extras[key] = value
    return extras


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
    if isinstance(content, str) or _is_list_of_parts(content):
        return _read_parts(content, where)
    return [Part("text", json.dumps(content, ensure_ascii=False, default=str))]


def _is_list_of_parts(content: Json) -> bool:
    if not isinstance(content, list) or not content:
        return False
    types = [str(given.get("type")) for given in content if isinstance(given, dict)]
    has_media = any(name.startswith(("image", "audio")) for name in types)
    return has_media or all(read_part(given) for given in content)


def _read_result(result: Part, where: str) -> Turn:
    turn = Turn("tool", "".join(str(part.value) for part in _read_result_parts(result.value, where)))
    if result.call_id:
        turn.extras["tool_call_id"] = result.call_id
    if result.name:
        turn.extras["name"] = result.name
    return turn


def _read_reply(message: JsonObject, content: Json, where: str, *, is_call: bool) -> Turn:
    """Reads an assistant's message. With `is_call`, its role says that its whole content is a tool call."""
    if is_call and not isinstance(content, str):
        parts = [Part("call", content)]
    else:
        parts = _read_parts("" if content is None else content, where)
    if any(part.kind == "result" for part in parts):
        raise BadRow(f"The {where} holds a tool's result. Move that to a message of its own.")
    turn = Turn("assistant", "".join(_values_of(parts, "text")), extras=_extras_of(message, _REPLY_KEYS))
    _set_reasoning(turn, message, parts, where)
    calls_in_content = _values_of(parts, "call")
    if is_call and turn.text:
        calls_in_content = [turn.text]
        turn.text = ""
    turn.calls = _read_calls(message, calls_in_content, where)
    if content is None and not (turn.calls or turn.reasoning):
        raise BadRow(f"The {where} has no `content` and calls no tool. Give it text, or remove it.")
    turn.weight = _read_reply_weight(message, where)
    turn.is_marked = turn.weight > 0 and first_given(message, *_WEIGHT_KEYS, *_MASK_KEYS) is not None
    return turn


def _set_reasoning(turn: Turn, message: JsonObject, parts: list[Part], where: str) -> None:
    """Gathers a reply's reasoning from its parts, its keys, and a think block, which is taken out of its text."""
    thoughts = _values_of(parts, "reasoning")
    for key in _REASONING_KEYS:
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
    for key in _WEIGHT_KEYS:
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
    for key in _MASK_KEYS:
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
    return ToolCall(function["name"], arguments, call.get("id") or None, extras)


def _add_call_ids(turns: list[Turn]) -> None:
    """Gives ids to the calls that have none, and to their results. Mistral's template needs nine characters."""
    unanswered_ids: list[str | None] = []
    calls_so_far = 0
    for turn in turns:
        if turn.role == "tool" and unanswered_ids:
            turn.extras.setdefault("tool_call_id", unanswered_ids.pop(0))
        elif turn.is_reply:
            numbered = enumerate(turn.calls, calls_so_far + 1)
            turn.calls = [call._replace(id=call.id or f"call{number:05d}") for number, call in numbered]
            unanswered_ids = [call.id for call in turn.calls]
            calls_so_far += len(turn.calls)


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
