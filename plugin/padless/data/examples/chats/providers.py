"""What each provider's fine-tuning files call things. Each adapter knows its own shapes, and gives None for others."""

import json
from typing import Literal, NamedTuple

from padless.data.examples.chats.turns import Json, JsonObject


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


def _openai_part(given: JsonObject) -> Part | None:
    kind = str(given.get("type", "text"))
    if kind.endswith("text") and "text" in given:
        is_reasoning = given.get("thought") or kind.startswith("reasoning")
        return Part("reasoning" if is_reasoning else "text", given["text"])
    if kind in ("reasoning", "thinking"):
        value = first_given(given, kind, "text", "value", "content")
        if isinstance(value, list):  # Mistral's is a list of text parts.
            value = "".join(part.get("text", "") if isinstance(part, dict) else str(part) for part in value)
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
    if isinstance(result, dict):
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
    for adapter in _ADAPTERS:
        part = adapter(given)
        if part is None:
            continue
        if part.kind in ("text", "reasoning") and not isinstance(part.value, str):
            return None
        return part
    return None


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
        parameters = function.get("parameters")
        if isinstance(parameters, dict) and set(parameters) == {"json"}:
            function["parameters"] = parameters["json"]
    return [{"type": "function", "function": function}]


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
