"""Layouts of messages: tools' results, replies in pieces, marks on turns, and keys that nothing reads."""

import json

import pytest

from chat_helpers import FORECAST, TOOLS, call, encoder_for, read, reply, result, trained, user
from padless import PadlessError
from padless.util.corrections import recording_corrections

END = "<|im_end|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def sequences(messages, **fields):
    return read("qwen3", {"messages": messages, **fields})[0]


def corrections(messages, **keys):
    with recording_corrections() as causes:
        read("qwen3", {"messages": messages}, **keys)
    return causes


def with_results(*results):
    return [user("Where is it dry?"), call("Oslo", "Rome", "Lima"), *results, reply("Rome.")]


OSLO, ROME, LIMA = result("Oslo", "rain"), result("Rome", "sun"), result("Lima", "fog")
NAMELESS = {"role": "tool", "content": "rain"}


@pytest.mark.parametrize("results", [(LIMA, OSLO, ROME), (ROME, LIMA, NAMELESS)])
def test_results_are_fed_in_the_order_of_their_calls(results):
    assert sequences(with_results(*results)) == sequences(with_results(OSLO, ROME, LIMA))
    assert corrections(with_results(*results))
    assert not corrections(with_results(OSLO, ROME, LIMA))


def test_results_without_ids_are_matched_by_name():
    calls = {"role": "model", "parts": [{"functionCall": {"name": name}} for name in ("wind", "tide")]}
    wind, tide = ({"functionResponse": {"name": name, "response": {name: 1}}} for name in ("wind", "tide"))
    late, in_order = ([user("a"), calls, user(parts), reply("b")] for parts in ([tide, wind], [wind, tide]))
    assert sequences(late) == sequences(in_order)


@pytest.mark.parametrize(
    ("results", "cause"),
    [((OSLO, LIMA), "has no result, but a later call"), ((OSLO, ROME, result("Bern", "snow")), "no call of the reply")],
)
def test_a_result_that_would_be_taken_for_another_is_refused(results, cause):
    with pytest.raises(PadlessError, match=cause):
        sequences(with_results(*results))


@pytest.mark.parametrize(
    "records",
    [
        [{"hour": 6, "text": "Rain."}, {"hour": 9, "text": "Sun."}],
        [{"type": "text", "text": "Rain.", "score": 0.5}],
        [{"type": "context", "text": "Rain."}],
    ],
)
def test_a_list_of_records_from_a_tool_is_fed_whole(records):
    messages = [user("a"), call("Oslo"), result("Oslo", records), reply("b")]
    assert json.dumps(records) in sequences(messages)[0][0]
    assert corrections(messages)


PICTURE = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}


@pytest.mark.parametrize(
    "turns",
    [
        [user([{"text": "This one.", **PICTURE}])],
        [user([{"type": "text", "text": "This one.", "image_url": "a.png"}])],
        [{**user("This one."), "images": ["a.png"]}],
        [user("a"), call("Oslo"), result("Oslo", [{"type": "input_image", "image_url": "a.png"}])],
        [user("a"), call("Oslo"), result("Oslo", [{"text": "A map."}, {"image": {"source": {"bytes": "AAAA"}}}])],
        [user("a"), call("Oslo"), user([{"functionResponse": {"name": "f", "response": {}, "parts": [PICTURE]}}])],
    ],
)
def test_an_image_is_never_lost_in_silence(turns):
    with pytest.raises(PadlessError, match="Remove images"):
        sequences([*turns, reply("b")])


def output_message(text):
    return {"type": "message", "role": "assistant", "id": "m", "content": [{"type": "output_text", "text": text}]}


def call_item(city):
    arguments = json.dumps({"city": city})
    return {"type": "function_call", "id": "fc", "call_id": city, "name": "forecast", "arguments": arguments}


ITEMS = [
    user([{"type": "input_text", "text": "Where is it dry?"}]),
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Ask."}]},
    output_message("Wait."),
    call_item("Oslo"),
    call_item("Rome"),
    {"type": "function_call_output", "call_id": "Rome", "output": "sun"},
    {"type": "function_call_output", "call_id": "Oslo", "output": [{"type": "input_text", "text": "rain"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Sun is dry."}]},
    output_message("Rome."),
]
SAME_CHAT = [
    user("Where is it dry?"),
    call("Oslo", "Rome", text="Wait.", reasoning_content="Ask."),
    OSLO,
    ROME,
    reply("Rome.", reasoning_content="Sun is dry."),
]


@pytest.mark.parametrize("has_nulls", [False, True])
def test_items_of_the_responses_api_are_the_same_chat(has_nulls):
    nulls = dict.fromkeys(key for item in ITEMS for key in item) if has_nulls else {}
    row = {"messages": [nulls | item for item in ITEMS], "tools": [{"type": "function", **FORECAST}]}
    assert read("qwen3", row) == read("qwen3", {"messages": SAME_CHAT, "tools": TOOLS})


def test_items_in_a_prompt_are_only_context():
    row = {"prompt": ITEMS[:-2], "completion": ITEMS[-2:]}
    assert trained("qwen3", row) == [f"<think>\nSun is dry.\n</think>\n\nRome.{END}"]


def test_the_calls_of_ms_swift_join_the_reply_before_them():
    calls = [{"name": "forecast", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
    messages = [
        user("Where is it dry?"),
        reply("<think>\nAsk.\n</think>\n\nWait."),
        *({"role": "tool_call", "content": json.dumps(given)} for given in calls),
        *({"role": "tool_response", "content": text} for text in ("rain", "sun")),
        SAME_CHAT[-1],
    ]
    assert sequences(messages) == sequences(SAME_CHAT)


def three_replies(first, second, third):
    return [user("a"), reply("1", **first), user("b"), reply("2", **second), user("c"), reply("3", **third)]


@pytest.mark.parametrize("mark", [{"weight": 1}, {"train": True}, {"mask": False}, {"loss_scale": 2}])
def test_by_default_the_marked_replies_are_trained_with_the_last(mark):
    assert trained(CHATML, {"messages": three_replies(mark, {}, {})}, target_responses="last") == ["1" + END, "3" + END]
    row = {"messages": three_replies(mark, mark, {"weight": 0})}
    assert trained(CHATML, row, target_responses="last") == ["1" + END, "2" + END]


def test_only_a_mark_that_changes_the_tokens_is_a_correction():
    assert corrections(three_replies({"weight": 1}, {}, {}), target_responses="last")
    assert not corrections(three_replies({"weight": 1}, {}, {}), target_responses="all")
    assert not corrections(three_replies({"weight": 0}, {}, {"weight": 1}), target_responses="last")


def test_a_marked_reply_is_trained_whole_where_its_calls_are_split():
    messages = [user("a"), call("Oslo", "Rome", weight=1), OSLO, ROME, reply("b")]
    assert trained("llama3_1", {"messages": messages}, target_responses="last") == trained(
        "llama3_1", {"messages": messages}
    )


def test_an_encoder_and_decoder_cannot_train_several_marked_replies():
    row = {"messages": three_replies({"weight": 1}, {}, {})}
    with pytest.raises(PadlessError, match="`decoder_only_format: false` trains one"):
        read(CHATML, row, target_responses="last", decoder_only_format=False)


def test_mask_leaves_a_reply_untrained_and_a_number_is_unclear():
    assert trained(CHATML, {"messages": three_replies({"mask": True}, {"mask": "True"}, {})}) == ["3" + END]
    with pytest.raises(PadlessError, match="could mean either"):
        read(CHATML, {"messages": three_replies({"mask": 1}, {}, {})})


def test_loss_scale_is_a_weight():
    encoded = encoder_for(CHATML).encode([(1, {"messages": [user("a"), reply("b", loss_scale=0.5)]})], 0, "a.jsonl")
    assert [run[-1] for run in encoded.weights.tolist()] == [0.5]


def call_with(**keys):
    return reply("", tool_calls=[{"name": "forecast", "arguments": {}, **keys}])


@pytest.mark.parametrize(
    ("key", "messages"),
    [
        ("label", [user("a"), reply("b", label=False)]),
        ("do_train", [user("a"), reply("b", do_train=False)]),
        ("lossWeight", [user("a"), reply("b", lossWeight=0)]),
        ("train", [{**user("a"), "train": True}, reply("b")]),
        ("reasoning_details", [user("a"), reply("b", reasoning_details=[{"text": "Hm."}])]),
        ("attachments", [{**user("a"), "attachments": [{"file_id": "f"}]}, reply("b")]),
        ("context", [{**user("a"), "context": "It rains."}, reply("b")]),
        ("weight", [user("a"), call_with(weight=0)]),
    ],
)
def test_a_key_that_changes_the_meaning_is_refused_unless_it_is_ignored(key, messages):
    with pytest.raises(PadlessError, match=rf"row 1: The key `{key}` .*ignore_fields: \[{key}\]"):
        sequences(messages)
    assert len(trained("qwen3", {"messages": messages}, ignore_fields=[key])) == 1


@pytest.mark.parametrize("encode", [list, json.dumps])
def test_an_ignored_key_is_not_honoured(encode):
    row = {"messages": encode(three_replies({"mask": 1}, {"weight": 0}, {}))}
    assert len(trained(CHATML, row, ignore_fields=["mask", "weight"])) == 3


def test_metadata_and_keys_that_say_nothing_are_allowed():
    metadata = {"id": 7, "name": "Al", "createdAt": 1, "reasoning_tokens": 9, "images": [], "label": "greeting"}
    messages = [{**user("a"), **metadata, "mask": True, "weight": 0}, reply("b", **metadata, refusal=None)]
    assert sequences(messages) == sequences([user("a"), reply("b")])
    assert not corrections(messages)


def test_a_key_that_the_template_reads_is_allowed():
    template = CHATML.replace("{{ m.content }}", "{{ m.context }}{{ m.content }}")
    assert "It rains.a" in read(template, {"messages": [{**user("a"), "context": "It rains."}, reply("b")]})[0][0][0]


def test_a_refusal_and_langchains_additional_kwargs_are_read():
    assert trained(CHATML, {"messages": [user("a"), reply("", refusal="No.")]}) == ["No." + END]
    message = {"type": "ai", "content": "b", "additional_kwargs": {"reasoning_content": "Hm.", "refusal": None}}
    assert sequences([user("a"), message]) == sequences([user("a"), reply("b", reasoning_content="Hm.")])


def test_a_chat_may_open_with_a_reply_under_a_template_without_headers():
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    assert read(template, {"messages": [reply("Hello."), user("a"), reply("b")]}) == (
        read(template, {"messages": [reply("Hello."), user("a"), reply("b")]}, target_responses="each")
    )
    assert trained(template, {"messages": [reply("Hello."), user("a"), reply("b")]}) == ["ello.</s>", "b</s>"]
