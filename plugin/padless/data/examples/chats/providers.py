"""What each provider's fine-tuning files call things. Each adapter knows its own shapes, and gives None for others."""

import json
from typing import Literal, NamedTuple

from padless.data.examples.chats.turns import Json, JsonObject
from padless.util.corrections import note_correction

_MEDIA_KEYS = {
    *("image", "image_url", "audio", "audio_url", "input_audio", "video", "video_url", "document", "file"),
    *("inlineData", "inline_data", "fileData", "file_data", "file_id", "file_url"),
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_TEXT_PART_KEYS = {"type", "text", "value", "annotations", "citations", "logprobs", "cache_control", "_meta"}


class Part(NamedTuple):
    """One part of a message's content, whichever provider's shape it came in."""

    kind: Literal["text", "reasoning", "call", "result"]
    value: Json  # A call is still as the row has it.
    call_id: str | None = None
    name: str | None = None


def first_given(values: JsonObject, *keys: str) -> Json:
    """Returns the value of the first of these keys that is neither missing nor null, or else None."""
    for key in keys:
        if values.get(key) is not None:
            return values[key]
    return None


def without_nulls(values: JsonObject) -> JsonObject:
    """Returns the keys that have a value. A file that was once a table has each message's keys on all the others."""
    return {key: value for key, value in values.items() if value is not None}


def as_message(item: JsonObject) -> JsonObject:
    """Returns an item of OpenAI's Responses API or a message of LangChain as a message with a `role`.

    Reasoning and calls get the roles `reasoning` and `tool_call`, since each is only a piece of a reply.
    """
    kind = item.get("type")
    if kind == "message" and "role" in item:
        return _without_keys(item, "type", "id", "status")
    if kind is None or item.keys() & {"role", "from"}:
        return item
    if kind == "reasoning":
        # A summary stands in for reasoning that the API has withheld.
        content = item.get("content") or item.get("summary") or item.get("text") or ""
        rest = _without_keys(item, "type", "id", "status", "summary", "text", "encrypted_content")
        return {**rest, "role": "reasoning", "content": content}
    if kind == "function_call" and "name" in item:
        call = {"id": first_given(item, "call_id", "id"), "name": item["name"], "arguments": item.get("arguments")}
        rest = _without_keys(item, "type", "status", "call_id", *call)
        return {**rest, "role": "tool_call", "content": call}
    if kind == "function_call_output":
        rest = _rename_keys(_without_keys(item, "type", "id", "status"), {"call_id": "tool_call_id"})
        return {**_rename_keys(rest, {"output": "content"}), "role": "tool"}
    return _from_langchain(item)


def _from_langchain(message: JsonObject) -> JsonObject:
    body = message["data"] if isinstance(message.get("data"), dict) else message
    filled = {key: value for key, value in body.items() if key != "type" and value not in (None, {}, [])}
    if isinstance(filled.get("additional_kwargs"), dict):  # It holds the provider's own keys.
        provider_keys = {key: value for key, value in filled.pop("additional_kwargs").items() if value}
        if "tool_calls" in filled:
            provider_keys.pop("function_call", None)
        if (provider_keys.keys() - filled.keys()) & {"reasoning_content", "reasoning", "tool_calls", "function_call"}:
            note_correction("a message's `additional_kwargs` are read")
        filled = provider_keys | filled
    return {"role": message["type"], **filled}


def _openai_part(given: JsonObject) -> Part | None:
    kind = str(given.get("type", "text"))
    if kind.endswith("text") and "text" in given:
        is_reasoning = given.get("thought") or kind.startswith("reasoning")
        return Part("reasoning" if is_reasoning else "text", given["text"])
    if kind in ("reasoning", "thinking"):
        value = first_given(given, kind, "text", "value", "content")
        if isinstance(value, list):  # Mistral's is a list of text parts.
            if any(isinstance(part, dict) and not isinstance(part.get("text"), str) for part in value):
                note_correction("a part of a message that is not text is refused")
                return None
            value = "".join(part["text"] if isinstance(part, dict) else str(part) for part in value)
        return Part("reasoning", value)
    if kind == "refusal" and "refusal" in given:
        return Part("text", given["refusal"])
    return None


def _llama_factory_part(given: JsonObject) -> Part | None:
    if "value" not in given:
        return None
    if given.get("type") == "text":
        return Part("text", given["value"])
    if given.get("type") == "tool_call":
        return Part("call", given["value"])
    return None


def _anthropic_part(given: JsonObject) -> Part | None:
    if given.get("type") in ("tool_use", "tool_call"):
        return Part("call", given)
    if given.get("type") == "tool_result":
        return Part("result", first_given(given, "content", "value") or "", given.get("tool_use_id"))
    return None


def _gemini_part(given: JsonObject) -> Part | None:
    call = first_given(given, "functionCall", "function_call")
    if call is not None:
        has_no_arguments = isinstance(call, dict) and set(call) <= {"name", "id"}
        return Part("call", {"args": {}, **call} if has_no_arguments else call)
    result = first_given(given, "functionResponse", "function_response")
    if isinstance(result, dict) and result.get("parts"):  # These are images and files.
        note_correction("a part of a message that is not text is refused")
    elif isinstance(result, dict):
        return Part("result", result.get("response", ""), result.get("id"), result.get("name"))
    return None


def _bedrock_part(given: JsonObject) -> Part | None:
    if isinstance(call := given.get("toolUse"), dict):
        return Part("call", _rename_keys(call, {"toolUseId": "id"}))
    if isinstance(result := given.get("toolResult"), dict):
        return Part("result", result.get("content", ""), result.get("toolUseId"))
    reasoning = given.get("reasoningContent")
    if isinstance(reasoning, dict) and isinstance(reasoning.get("reasoningText"), dict):
        return Part("reasoning", reasoning["reasoningText"].get("text"))
    if set(given) == {"json"}:
        return Part("text", json.dumps(given["json"], ensure_ascii=False, default=str))
    return None


_ADAPTERS = (_openai_part, _llama_factory_part, _anthropic_part, _gemini_part, _bedrock_part)


def read_part(given: Json) -> Part | None:
    """Reads one entry of a message's content. Returns None for what cannot be trained as text, such as an image."""
    if not isinstance(given, dict):
        return None
    given = without_nulls(given)
    for adapter in _ADAPTERS:
        part = adapter(given)
        if part is None:
            continue
        if part.kind in ("text", "reasoning") and not isinstance(part.value, str):
            return None
        if any(given[key] for key in given.keys() & _MEDIA_KEYS):
            note_correction("a part of a message that is not text is refused")
            return None
        return part
    return None


def holds_media(result: Json) -> bool:
    """Whether a tool returned an image, a sound or a file, and not only data that mentions one."""
    if not isinstance(result, list):
        return _is_media(result)
    types = [str(entry.get("type")) for entry in result if isinstance(entry, dict)]
    return any(name.startswith(("image", "audio")) for name in types) or any(map(_is_media, result))


def _is_media(given: Json) -> bool:
    if not isinstance(given, dict):
        return False
    keys = without_nulls(given).keys()
    kind = str(given.get("type")).removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if kind in ("image", "audio", "video", "file", "document"):
        has_payload = bool(keys & _MEDIA_KEYS) or "data" in keys or isinstance(given.get("source"), dict)
        return has_payload or keys <= {"type", "url"}
    # Gemini and Bedrock give a part one key, which names its kind.
    return len(keys) == 1 and any(isinstance(given[key], dict) for key in keys & _MEDIA_KEYS)


def is_whole_part(given: Json) -> bool:
    """Whether an entry of a tool's result is a content part, and not a record that has a `text` among its fields."""
    if not isinstance(given, dict):
        return False
    keys = without_nulls(given).keys()
    if "text" in keys or given.get("type") == "text":
        return keys <= _TEXT_PART_KEYS and (given.get("type") or "text") in _TEXT_TYPES and bool(read_part(given))
    return read_part(given) is not None


def read_tool(tool: JsonObject) -> list[JsonObject]:
    """Returns the functions that one entry of a row's tools describes, in OpenAI's shape."""
    if "function" in tool:
        return [tool]
    declarations = first_given(tool, "functionDeclarations", "function_declarations")  # Gemini.
    if isinstance(declarations, list):
        return [{"type": "function", "function": _lower_types(declaration)} for declaration in declarations]
    function = tool.get("toolSpec", tool)  # Bedrock.
    if isinstance(function, dict):
        function = _rename_keys(function, {"input_schema": "parameters", "inputSchema": "parameters"})
        if function.get("type") == "function":  # The Responses API has the function's keys beside the tool's type.
            note_correction("a tool in the shape of the Responses API loses its second `type`")
            del function["type"]
        parameters = function.get("parameters")
        if isinstance(parameters, dict) and set(parameters) == {"json"}:
            function["parameters"] = parameters["json"]
    return [{"type": "function", "function": function}]


def _without_keys(values: JsonObject, *keys: str) -> JsonObject:
    return {key: value for key, value in values.items() if key not in keys}


def _rename_keys(values: JsonObject, new_names: dict[str, str]) -> JsonObject:
    return {new_names.get(key, key): value for key, value in values.items()}


def _lower_types(schema: Json) -> Json:
    """Returns the schema with its types in lower case. Gemini writes JSON Schema's types in capitals."""
    if not isinstance(schema, dict):
        return schema
    lowered = {key: _lower_types(value) for key, value in schema.items()}
    if isinstance(schema.get("type"), str):
        lowered["type"] = schema["type"].lower()
    return lowered
