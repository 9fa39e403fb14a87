"""Reasoning, tools, flags and providers' schemas: what is trained, and what is told."""

import json
from pathlib import Path

import pytest
import torch

import padless
from chat_helpers import FORECAST, TOOLS, call, encoder_for, read, reply, result, tokenizer_for, trained, user
from helpers import (
    ask,
    ledger,
    loader,
    one_epoch,
    read_rows,
    real_data,
    run_config,
    save_tiny_llama,
    save_yaml,
    sequences,
    write_mds,
    write_rows,
)
from padless import FlatModel, PadlessError, Steps
from tiny_models import gradient, loss_alone, with_reference

pytestmark = pytest.mark.quick

THOUGHTS = [
    user("6 x 7?"),
    reply("42.", reasoning_content="Six sevens."),
    user("Half?"),
    reply("21.", reasoning="Halve it."),
]
ROUND = {
    "messages": [user("Oslo?"), call("Oslo", text="Wait."), result("Oslo", "rain"), reply("Rain.")],
    "tools": TOOLS,
}


def loaded(template, rows, **keys):
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 999, "target_responses": "all", **keys}
    return loader(tokenizer_for(template), dataset)


@pytest.mark.parametrize(
    "message",
    [
        reply("42.", reasoning_content="Sevens."),
        reply("42.", reasoning="Sevens.", reasoning_content="Sevens."),
        reply("42.", thinking="Sevens."),
        reply("<think>\nSevens.\n</think>\n\n42."),
        reply([{"type": "thinking", "thinking": "Sevens.", "signature": "a"}, {"type": "text", "text": "42."}]),
        reply([{"type": "reasoning", "value": "Sevens."}, {"type": "text", "value": "42."}]),
        reply([{"reasoningContent": {"reasoningText": {"text": "Sevens."}}}, {"text": "42."}]),
        {"role": "model", "parts": [{"text": "Sevens.", "thought": True}, {"text": "42."}]},
    ],
)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3", "<think>\nSevens.\n</think>\n\n42.<|im_end|>"),
        ("deepseek_r1_distill", "Sevens.\n</think>\n\n42.<｜end▁of▁sentence｜>"),
        ("glm4moe", "\n<think>Sevens.</think>\n42.<|user|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Sevens.<|end|><|start|>assistant<|channel|>final<|message|>42.<|return|>",
        ),
    ],
)
def test_reasoning_in_any_form_is_trained_in_the_templates_own(message, template, expected):
    assert trained(template, {"messages": [user("6 x 7?"), message]}) == [expected]
    assert trained(template, {"messages": [user("6 x 7?"), message, user("Thanks")]}, target_responses="last") == [
        expected
    ]


@pytest.mark.parametrize("keys", [{}, {"lazy": True}], ids=str)
@pytest.mark.parametrize(
    ("template", "row", "told"),
    [
        ("qwen3", {"messages": [user("a"), reply("b", rating=1)]}, "`rating` stands 2 times"),
        ("qwen3", {"messages": [{**user("a"), "name": "Al"}, reply("b")]}, "`name` stands 2 times"),
    ],
)
def test_what_is_not_trained_as_the_row_has_it_is_told_once(template, row, told, keys, caplog):
    spec = loaded(template, [row] * 2, **keys)
    assert len(one_epoch(spec) + one_epoch(spec)) == 4
    assert caplog.text.count(told) == 1


def test_each_trains_every_reply_after_the_history_that_the_model_would_see():
    found, counts = read("qwen3", {"messages": THOUGHTS}, target_responses="each")
    assert [runs for _, runs in found] == [
        [f"<think>\n{a}\n</think>\n\n{b}<|im_end|>"] for a, b in (("Six sevens.", "42."), ("Halve it.", "21."))
    ]
    assert "Six sevens" not in found[1][0]
    assert counts["sequences"] == 1


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "glm5_3"])
def test_where_the_template_rewrites_nothing_each_is_all(template):
    row = {"messages": [user("Oslo?"), call("Oslo"), result("Oslo", "rain"), reply("Rain."), user("a"), reply("b")]}
    assert read(template, row, target_responses="each") == read(template, row)


def test_the_token_that_stops_generation_is_trained():
    row = {"messages": [user("a"), reply("b"), user("c"), reply("d")]}
    assert [run[-9:] for run in trained("glm4moe", row)] == ["b<|user|>", "d<|user|>"]
    assert trained("glm4moe", {**ROUND, "messages": ROUND["messages"][:2]})[0].endswith("</tool_call><|observation|>")
    stopless = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    stopless += "{% if add_generation_prompt %}assistant:{% endif %}"
    assert read(stopless, row)[0] == [("user: a\nassistant: b\nuser: c\nassistant: d\n</s>", [" b\n", " d\n</s>"])]
    assert trained(stopless, row, target_responses="each") == [" b\n</s>", " d\n</s>"]


USE = {"name": "forecast", "input": {"city": "Oslo"}}
SCHEMA = {key: FORECAST[key] for key in ("name", "description")}
PROVIDERS = {
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{**SCHEMA, "input_schema": FORECAST["parameters"]}],
        "messages": [
            user("Oslo?"),
            reply([{"type": "text", "text": "Wait."}, {"type": "tool_use", "id": "t", **USE}]),
            user(
                [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": '{"sky": "rain"}'}]}]
            ),
            reply("Rain."),
        ],
    },
    "Gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [json.loads(json.dumps(FORECAST).replace('"string"', '"STRING"'))]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Oslo?"}]},
            {
                "role": "model",
                "parts": [{"text": "Wait."}, {"functionCall": {"name": "forecast", "args": USE["input"]}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "forecast", "response": {"sky": "rain"}}}]},
            {"role": "model", "parts": [{"text": "Rain."}]},
        ],
    },
    "Bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": {**SCHEMA, "inputSchema": {"json": FORECAST["parameters"]}}}]},
        "messages": [
            user([{"text": "Oslo?"}]),
            reply([{"text": "Wait."}, {"toolUse": {"toolUseId": "t", **USE}}]),
            user([{"toolResult": {"toolUseId": "t", "content": [{"json": {"sky": "rain"}}]}}]),
            reply([{"text": "Rain."}]),
        ],
    },
    "LangChain": {
        "system_prompt": "Be brief.",
        "tools": TOOLS,
        "messages": [
            {"type": "human", "content": "Oslo?"},
            {
                "type": "ai",
                "data": {"content": "Wait.", "tool_calls": [{"name": "forecast", "args": USE["input"], "id": "t"}]},
            },
            {"type": "tool", "content": {"sky": "rain"}, "tool_call_id": "t"},
            {"type": "ai", "content": "Rain."},
        ],
    },
    "LLaMA-Factory": {
        "system": "Be brief.",
        "tools": json.dumps([FORECAST]),
        "messages": [
            user([{"type": "text", "value": "Oslo?"}]),
            reply(
                [
                    {"type": "text", "value": "Wait."},
                    {"type": "tool_call", "value": '{"name": "forecast", "arguments": {"city": "Oslo"}}'},
                ]
            ),
            {"role": "tool", "content": [{"type": "text", "value": '{"sky": "rain"}'}]},
            reply([{"type": "text", "value": "Rain."}]),
        ],
    },
}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_providers_file_is_the_same_chat(provider):
    messages = [{"role": "system", "content": "Be brief."}, *ROUND["messages"]]
    messages[3] = result("Oslo", '{"sky": "rain"}')
    assert read("qwen3", PROVIDERS[provider]) == read("qwen3", {"messages": messages, "tools": TOOLS})


def test_reasoning_may_stand_before_a_call_in_sharegpt():
    value = '<think>\nLook.\n</think>\n\n{"name": "forecast", "arguments": {}}'
    (run,) = trained(
        "qwen3", {"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": value}]}
    )
    assert (
        run == '<think>\nLook.\n</think>\n\n<tool_call>\n{"name": "forecast", "arguments": {}}\n</tool_call><|im_end|>'
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"messages": [user("a"), reply("", tool_calls=[{"name": "f", "kwargs": {"a": 1}}])]},
            "`kwargs`, but no `arguments`",
        ),
        ({"messages": [user("a"), reply("b", weight=-1)]}, "Use true, false, or a number from 0"),
        ({"messages": [user([{"type": "image_url"}]), reply("b")]}, "Remove images"),
        ({"system": "x", "messages": [{"role": "system", "content": "y"}, user("a"), reply("b")]}, "another beside it"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}, "messages": THOUGHTS}, "is not a variable"),
        ({"input_ids": [5, 6], "completion_mask": [1]}, "as long as `input_ids`"),
    ],
)
def test_a_row_that_cannot_be_read_rightly_is_bad(row, cause):
    with pytest.raises(PadlessError, match=f"row 1: .*{cause}"):
        read("qwen3", row)


def test_skipping_is_advised_only_where_bad_rows_are_few():
    odd, good = {"question": "a"}, {"prompt": "a", "response": "b"}
    for rows, is_advised in (([odd] * 5, False), ([odd], False), ([odd, *[good] * 4], True)):
        with pytest.raises(PadlessError) as error:
            loaded("qwen3", rows)
        assert ("on_bad_row" in str(error.value)) == is_advised


@pytest.mark.parametrize("flag", [{"train": False}, {"loss_weight": 0.0}, {"step_loss_mask": 0}, {"masked": True}])
def test_a_turn_that_is_flagged_is_not_trained(flag):
    assert trained("smollm2", {"messages": [user("a"), reply("41", **flag), user("b"), reply("42")]}) == [
        "42<|im_end|>"
    ]


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
def test_a_mask_beside_tokens_says_what_is_trained(name):
    assert one_epoch(loaded("qwen3", [{"input_ids": [11, 12, 13, 14], name: [0, 0, 1, 1]}]), "labels") == [
        [-100, -100, 13, 14]
    ]


def test_a_rows_variables_reach_the_template():
    rows = [
        {"messages": THOUGHTS[:2], "chat_template_kwargs": {"reasoning_effort": "high"}},
        {"messages": THOUGHTS[:2]},
    ]
    texts = tokenizer_for("gptoss").batch_decode(one_epoch(loaded("gptoss", rows)))
    assert ["Reasoning: high" in text for text in texts] == [True, False]


def test_a_system_turn_goes_where_the_template_takes_one():
    ((text, _),), _ = read("gemma", {"system": "Be brief.", "messages": [user("a"), reply("b")]})
    assert "user\nBe brief.\n\na<end_of_turn>" in text


@pytest.mark.parametrize("mode", ["all", "each"])
def test_the_oldest_turns_are_dropped_and_the_system_turn_stays(mode):
    turns = [turn for n in range(9) for turn in (user(f"q{n}"), reply(f"a{n}", reasoning="r"))]
    found, counts = read(
        "qwen3",
        {"system": "S", "messages": turns},
        max_seq_len=110,
        overlong="drop_oldest_turns",
        target_responses=mode,
    )
    assert found == read("qwen3", {"system": "S", "messages": turns[-6:]}, target_responses=mode)[0]
    assert counts["truncated_rows"] == 1
    assert counts["read"] == counts["trained"] + counts["context"] + counts["truncated"]


@pytest.mark.parametrize("is_chunked", [True, False])
def test_the_weights_of_rows_and_turns_scale_the_loss(is_chunked):
    rows = [
        {"messages": [user("a"), reply("b", weight=0.5), user("c"), reply("d")], "w": w} for w in (3, 0, "false", None)
    ]
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 999, "target_responses": "all", "weight_field": "w"}
    ((batch,),) = Steps("finetuning", tokenizer_for("qwen2_5"), dataset, global_batch_size=4)
    model, reference = with_reference("llama")
    tokens, labels = sequences(batch)[0], torch.tensor(sequences(batch, "labels")[0][1:])
    losses = torch.nn.functional.cross_entropy(
        reference(torch.tensor([tokens])).logits[0, :-1], labels, reduction="none"
    )
    expected = (3 + 1) * (losses[labels != -100] * torch.tensor([0.5, 0.5, 1, 1])).sum() / 8
    with torch.set_grad_enabled(is_chunked):
        found = FlatModel(model)(batch).loss
    torch.testing.assert_close(found, expected)
    if is_chunked:
        (found + expected).backward()
        torch.testing.assert_close(gradient(model), gradient(reference))
    with pytest.raises(PadlessError, match="a padded batch cannot carry"):
        loader(tokenizer_for("qwen2_5"), dataset, collator="padded")


def one_example_a_reply(tokenizer, messages, field):
    """By transformers' rendering alone."""
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            own = [{field if key.startswith("reasoning") else key: v for key, v in each.items()} for each in messages]
            prompt = tokenizer.apply_chat_template(
                own[:place], add_generation_prompt=True, strftime_now=lambda _: "2024-07-26"
            )
            whole = tokenizer.apply_chat_template(own[: place + 1], strftime_now=lambda _: "2024-07-26")
            whole = whole[: -1 if tokenizer.decode(whole[-1:]) == "\n" else None]
            yield whole, [-100] * len(prompt) + whole[len(prompt) :]


@pytest.mark.parametrize("keys", [{}, {"packing": True}, {"lazy": True}], ids=str)
@pytest.mark.parametrize(("template", "field"), [("qwen3", "reasoning_content"), ("gptoss", "thinking")])
def test_with_each_the_gradient_is_that_of_one_example_a_reply(template, field, keys):
    chats, tokenizer = [THOUGHTS * 2, THOUGHTS[:2], THOUGHTS[2:] + THOUGHTS], tokenizer_for(template)
    model, reference = with_reference("llama")
    path = write_rows("a.jsonl", [{"messages": each} for each in chats])
    dataset, wrapped = {"path": path, "max_seq_len": 600, "target_responses": "each", **keys}, FlatModel(model)
    (step,) = Steps("finetuning", tokenizer, dataset, global_batch_size=3, microbatch_size=1)
    outputs = [wrapped(each) for each in step]
    examples = [each for chat in chats for each in one_example_a_reply(tokenizer, chat, field)]
    found, expected = sum(each.loss for each in outputs), loss_alone(reference, examples)
    (found + expected).backward()
    torch.testing.assert_close(found, expected)
    assert (gradient(model) - gradient(reference)).norm() < 1e-4 * gradient(reference).norm()
    assert sum(each.computed_tokens for each in outputs) < 0.7 * sum(len(tokens) for tokens, _ in examples)


def test_with_each_a_chat_is_one_unit_for_plan_show_find_packing_and_streams():
    save_tiny_llama("model", tokenizer_for("qwen3"))
    rows = [{"messages": THOUGHTS * (1 + n % 3)} for n in range(6)]
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 230, "target_responses": "each"}
    path = save_yaml(run_config("model", dataset))
    spec = loader(tokenizer_for("qwen3"), dataset)
    counts = [
        sum(map(count, spec.dataloader)) for count in (spec.get_num_samples_in_batch, spec.get_num_tokens_in_batch)
    ]
    assert [ask("plan", path)["run"][key] for key in ("samples", "tokens")] == counts
    assert (counts[0], ledger(spec)["truncated"]) == (6, 0)
    assert [each["row"] for each in ask("show", path, "--step", 2)] == [5] * 4 + [6] * 6
    assert [each["step"] for each in ask("find", path, "--row", 5)] == [2] * 4
    streamed = {"local": write_mds("mds", rows, {"messages": "json"}), "path": None}
    for keys in ({"packing": True}, {"packing": True, **streamed}, {"packing": True, "group_by_prefix": True}):
        assert sorted(one_epoch(loader(tokenizer_for("qwen3"), {**dataset, **keys}))) == sorted(one_epoch(spec))


def test_the_store_of_each_grows_with_the_turns_and_not_their_square():
    sizes = [
        len(encoder_for("qwen3", target_responses="each").encode([(1, {"messages": THOUGHTS * n})], 0, "a").tokens)
        for n in (2, 20)
    ]
    assert sizes[1] < 11 * sizes[0]


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
@pytest.mark.parametrize("name", ["reasoning_tool_chats.jsonl", "tau_airline_openai_tools.jsonl"])
def test_real_chats_are_read_whole(name, template):
    rows = read_rows(real_data(name))[:: 1 if name.startswith("reasoning") else 10]
    for mode in ("all", "each"):
        counts = encoder_for(template, target_responses=mode).encode(enumerate(rows, 1), 0, name).row_log.counts
        assert (counts["examples"], counts["truncated"]) == (len(rows), 0)


def test_a_checkpoint_of_misread_chats_is_refused_with_the_cause():
    spec = loaded("gptoss", [{"messages": THOUGHTS}])
    state = spec.dataloader.dataset.state_dict(0, True)
    old = {
        key: value
        for key, value in json.loads(state["fingerprint"]).items()
        if key not in ("rules for tokens", "history")
    }
    spec.dataloader.dataset.load_state_dict({**state, "fingerprint": json.dumps(old)})
    with pytest.raises(padless.PadlessError, match=r"(?s)the cause is a correction.*on_change"):
        spec.dataloader.dataset.load_state_dict({**state, "fingerprint": json.dumps({**old, "data": "other"})})


@pytest.mark.parametrize(("row", "stores"), [({"prompt": "a", "response": "b"}, 1), ({"messages": THOUGHTS}, 2)])
def test_a_store_by_the_first_rules_is_reused_only_without_chats(monkeypatch, row, stores):
    with monkeypatch.context() as patch:
        patch.setattr(type(encoder_for("qwen3")), "rules_version", 1)
        loaded("qwen3", [row])
    loaded("qwen3", [row])
    assert sum(each.is_dir() for each in Path("cache/stores").iterdir()) == stores
