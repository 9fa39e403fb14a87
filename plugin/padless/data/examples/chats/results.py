"""Matching the results of tools to the calls that they answer."""

import itertools

from padless.data.examples.chats.turns import ToolCall, Turn, reply_indices
from padless.util.corrections import note_correction
from padless.util.errors import BadRow


def match_results(turns: list[Turn]) -> None:
    """Puts each reply's results in the order of its calls, and gives ids to the calls and results that have none.

    Most templates write no ids, so a result's position is all that tells the model which call it answers.
    """
    calls_so_far = 0
    for reply_index, next_reply_index in itertools.pairwise([*reply_indices(turns), len(turns)]):
        reply = turns[reply_index]
        if not reply.calls:
            continue
        result_indices = [index for index in range(reply_index, next_reply_index) if turns[index].role == "tool"]
        results = [turns[index] for index in result_indices]
        answered = _answered_calls(reply.calls, results)
        # Mistral's template needs ids of nine characters.
        numbered = enumerate(reply.calls, calls_so_far + 1)
        reply.calls = [call._replace(id=call.id or f"call{number:05d}") for number, call in numbered]
        calls_so_far += len(reply.calls)
        for result, call_index in zip(results, answered, strict=True):
            if call_index < len(reply.calls):
                result.extras.setdefault("tool_call_id", reply.calls[call_index].id)
        if answered != sorted(answered):
            note_correction("the results of tools are put in the order of their calls")
            order = sorted(range(len(results)), key=answered.__getitem__)
            for index, result_index in zip(result_indices, order, strict=True):
                turns[index] = results[result_index]


def _answered_calls(calls: list[ToolCall], results: list[Turn]) -> list[int]:
    """Returns the index of the call that each result answers, or `len(calls)` for a result that is left over.

    Ids decide first, then the functions' names, and then the order.
    """
    if len(calls) == 1 and len(results) <= 1:
        return [0] * len(results)
    ids = [call.id for call in calls]
    unanswered = list(range(len(calls)))
    answered: dict[int, int] = {}  # The index of a call, by that of its result.
    for key, values in (("tool_call_id", ids), ("name", [call.name for call in calls])):
        for result_index, result in enumerate(results):
            value = result.extras.get(key)
            if result_index in answered or not value:
                continue
            candidates = [index for index in unanswered if values[index] == value]
            if candidates:
                answered[result_index] = candidates[0]
                unanswered.remove(candidates[0])
            elif key == "tool_call_id" and value in ids:  # One call may have several results.
                answered[result_index] = ids.index(value)
            elif key == "tool_call_id" and all(ids):
                note_correction("a result that answers none of the calls before it is refused")
                raise BadRow(
                    f"A tool's result has the id {value!r}, which no call of the reply before it has. Correct the id, "
                    "or set `ignore_fields: [tool_call_id]` to take results in the order of the calls."
                )
    for result_index in range(len(results)):
        if result_index not in answered:
            answered[result_index] = unanswered.pop(0) if unanswered else len(calls)
    if unanswered and unanswered[0] < max(answered.values(), default=0):
        note_correction("a result that would be taken for that of another call is refused")
        raise BadRow(
            f"A call of `{calls[unanswered[0]].name}` has no result, but a later call of the same reply has one, "
            "which would be taken for it. Add the missing result, or remove that call."
        )
    return [answered[index] for index in range(len(results))]
