"""What each provider's fine-tuning files call things. Each adapter knows its own shapes, and gives None for others."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Part = dict[str, Any]


class Piece(NamedTuple):
    """One part of a message's content."""

    kind: str  # text, reasoning, call or result.
    value: Any  # A call is still as the row has it.
    call_id: str | None = None
    name: str | None = None


def _either(values: dict[str, Any], *names: str) -> Any:
    return next((values[name] for name in names if values.get(name) is not None), None)


def _openai_part(part: Part) -> Piece | None:
    kind = str(part.get("type", "text"))
    if kind.endswith("text") and "text" in part:
        return Piece("reasoning" if part.get("thought") or kind.startswith("reasoning") else "text", part["text"])
    if kind in ("reasoning", "thinking"):
        value = _either(part, kind, "text", "value", "content")
        if isinstance(value, list):  # Mistral's is a list of text parts.
            value = "".join(each.get("text", "") if isinstance(each, dict) else str(each) for each in value)
        return Piece("reasoning", value)
    return Piece("text", part["refusal"]) if kind == "refusal" and "refusal" in part else None


def _llama_factory_part(part: Part) -> Piece | None:
    kind = {"text": "text", "tool_call": "call"}.get(str(part.get("type")))
    return Piece(kind, part["value"]) if kind and "value" in part else None


def _anthropic_part(part: Part) -> Piece | None:
    if part.get("type") in ("tool_use", "tool_call"):
        return Piece("call", part)
    if part.get("type") == "tool_result":
        return Piece("result", _either(part, "content", "value") or "", part.get("tool_use_id"))
    return None


def _gemini_part(part: Part) -> Piece | None:
    if (call := _either(part, "functionCall", "function_call")) is not None:
        return Piece("call", {"args": {}, **call} if isinstance(call, dict) and set(call) <= {"name", "id"} else call)
    if isinstance(result := _either(part, "functionResponse", "function_response"), dict):
        return Piece("result", result.get("response", ""), result.get("id"), result.get("name"))
    return None


def _bedrock_part(part: Part) -> Piece | None:
    if isinstance(call := part.get("toolUse"), dict):
        return Piece("call", {"id" if key == "toolUseId" else key: value for key, value in call.items()})
    if isinstance(result := part.get("toolResult"), dict):
        return Piece("result", result.get("content", ""), result.get("toolUseId"))
    if isinstance(reasoning := part.get("reasoningContent"), dict) and isinstance(reasoning.get("reasoningText"), dict):
        return Piece("reasoning", reasoning["reasoningText"].get("text"))
    return Piece("text", json.dumps(part["json"], ensure_ascii=False, default=str)) if set(part) == {"json"} else None


_PART_ADAPTERS: list[Callable[[Part], Piece | None]] = [
    *(_openai_part, _llama_factory_part, _anthropic_part, _gemini_part, _bedrock_part),
]


def read_part(part: Any) -> Piece | None:
    if not isinstance(part, dict):
        return None
    piece = next(filter(None, (adapter(part) for adapter in _PART_ADAPTERS)), None)
    return None if piece and piece.kind in ("text", "reasoning") and not isinstance(piece.value, str) else piece


def read_tool(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """In OpenAI's shape."""
    if "function" in tool:
        return [tool]
    if isinstance(declared := _either(tool, "functionDeclarations", "function_declarations"), list):  # Gemini.
        return [{"type": "function", "function": _lower_types(each)} for each in declared]
    function = tool.get("toolSpec", tool)  # Bedrock.
    if isinstance(function, dict):
        function = {"parameters" if key in ("input_schema", "inputSchema") else key: v for key, v in function.items()}
        if isinstance(function.get("parameters"), dict) and set(function["parameters"]) == {"json"}:
            function["parameters"] = function["parameters"]["json"]
    return [{"type": "function", "function": function}]


def _lower_types(schema: Any) -> Any:
    """Gemini writes JSON Schema's types in capitals."""
    if not isinstance(schema, dict):
        return schema
    return {key: v.lower() if key == "type" and isinstance(v, str) else _lower_types(v) for key, v in schema.items()}
