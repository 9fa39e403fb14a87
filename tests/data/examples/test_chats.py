"""Loss masks on real, unmodified chat templates."""

import datetime
import importlib.metadata
import itertools
import json
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from helpers import SMOLLM2, ledger, loader, one_epoch, read_rows, real_data, write_rows
from padless import PadlessError
from padless.config.dataset import FinetuningConfig
from padless.data.examples.chats.template import ChatTemplate
from padless.data.examples.finetuning import FinetuningEncoder
from padless.data.examples.tokenizer import Tokenizer

LLAMA = ("<|begin_of_text|>", "<|eot_id|>")
# For each of TRL's templates, the BOS and the end-of-turn token of its models.
FAMILIES = {
    "llama3": LLAMA,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "qwen2_5": (None, "<|im_end|>"),
    "qwen3": (None, "<|im_end|>"),
    "mistral": ("<s>", "</s>"),
    "mistral_v2": ("<s>", "</s>"),
    "mistral_medium_3_5": ("<s>", "</s>"),
    "gemma": ("<bos>", "<end_of_turn>"),
    "gemma3": ("<bos>", "<end_of_turn>"),
    "phi3": (None, "<|end|>"),
    "granite": (None, "<|end_of_text|>"),
    "smollm2": (None, "<|im_end|>"),
}
_tokenizers = {}


def tokenizer_of(family):
    """Real byte-pair merges, with the family's markers as special tokens and a BOS that the tokenizer adds."""
    from tokenizers import processors

    if family not in _tokenizers:
        tokenizer = AutoTokenizer.from_pretrained(
            "ibm-granite/granite-3.3-2b-instruct" if family == "granite" else SMOLLM2
        )
        if family not in ("granite", "smollm2"):
            template = (
                importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()
            )
            bos, end = FAMILIES[family]
            markers = sorted({*re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template), end})
            eos = {"phi3": "<|endoftext|>", "gemma": "<eos>", "gemma3": "<eos>"}.get(family, end)
            tokenizer.add_special_tokens(
                {"additional_special_tokens": markers, "eos_token": eos, "bos_token": bos or "<s>"}
            )
            tokenizer.chat_template = template
            if bos:
                processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)])
                tokenizer.backend_tokenizer.post_processor = processor
        _tokenizers[family] = Tokenizer(tokenizer)
    return _tokenizers[family]


def encode(family, rows, **keys):
    """For each row, its ids and the text of each run of trained tokens."""
    tokenizer = tokenizer_of(family)
    config = FinetuningConfig.parse({"path": "a", "max_seq_len": 30000, "target_responses": "all", **keys}, "dataset")
    found = []
    for tokens, mask, *_ in FinetuningEncoder(config, tokenizer).encode(enumerate(rows, 1), 0, "a.jsonl").sequences():
        runs = itertools.groupby(zip(tokens.tolist(), mask, strict=True), lambda pair: pair[1])
        found.append(
            (tokens.tolist(), tokenizer.decode([[token for token, _ in run] for trained, run in runs if trained]))
        )
    return found


def chat(*texts, system=None):
    turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def template_ids(family, messages, **keys):
    date = datetime.date(2024, 7, 26)
    return tokenizer_of(family).original.apply_chat_template(messages, strftime_now=date.strftime, **keys)


def spoken(text):
    """Without the spaces and the empty thinking block that some templates put in a reply."""
    return "".join(text.replace("<think>\n\n</think>", "").split())


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_templates_and_the_trained_tokens_are_the_replies(family):
    messages = chat("Hi", "Hello there.", "And 2+2?", "It is 4.", system=None if family == "gemma" else "Be brief.")
    end = FAMILIES[family][1]
    for responses, replies in (("all", ["Hello there.", "It is 4."]), ("last", ["It is 4."])):
        ((ids, trained),) = encode(family, [{"messages": messages}], target_responses=responses)
        assert ids == template_ids(family, messages)
        assert [each.lstrip(" ").removeprefix("<think>\n\n</think>\n\n") for each in trained] == [
            r + end for r in replies
        ]


pieces = [
    "a",
    " ",
    "\n",
    "é",
    "好",
    "assistant",
    "user",
    "Hello",
    "<|im_end|>",
    "[/INST]",
    "<|eot_id|>",
    "{{ x }}",
    "<|im_start|>assistant\n",
]
turn_texts = st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join).filter(str.strip)


@pytest.mark.parametrize("family", FAMILIES)
@given(st.lists(turn_texts, min_size=2, max_size=6))
def test_replies_are_found_whatever_the_messages_say(family, texts):
    end = FAMILIES[family][1]
    texts = [f"{text}." if text.rstrip().endswith(end) else text for text in texts]  # A second stop is left out.
    ((ids, trained),) = encode(family, [{"messages": chat(*texts)}], special_tokens="tokens")
    assert ids == template_ids(family, chat(*texts))
    assert list(map(spoken, trained)) == [spoken(text + end) for text in texts[1::2]]
    ((ids_as_text, trained_as_text),) = encode(family, [{"messages": chat(*texts)}])
    assert tokenizer_of(family).decode([ids_as_text]) == tokenizer_of(family).decode([ids])
    assert list(map(spoken, trained_as_text)) == list(map(spoken, trained))


def test_a_token_that_joins_the_header_to_its_reply_is_trained():
    ((_, trained),) = encode("smollm2", [{"messages": chat("Hi", "\n\n\nYes")}])
    assert trained == ["\n\n\n\nYes<|im_end|>"]


def test_qwen3_keeps_only_the_last_thinking_in_a_whole_chat():
    messages = chat("One", "<think>\nold\n</think>\n\nA", "Two", "<think>\nnew\n</think>\n\nB")
    ((ids, trained),) = encode("qwen3", [{"messages": messages}], target_responses="last")
    assert ids == template_ids("qwen3", messages)
    assert trained == ["<think>\nnew\n</think>\n\nB<|im_end|>"]


@pytest.mark.parametrize("family", ["llama3_2", "granite"])
def test_a_template_that_prints_the_date_gives_the_same_tokens_tomorrow(family):
    rows = [{"messages": chat("Hi", "Hello")}]
    today = encode(family, rows)
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2040, 1, 2)
        assert "2040" in tokenizer_of(family).original.apply_chat_template(rows[0]["messages"], tokenize=False)
        assert encode(family, rows) == today != encode(family, rows, chat_date="2030-05-06")


def test_a_template_that_drops_or_refuses_a_turn_is_refused_with_the_row():
    rows = [{"messages": chat("Hi", "Hello")}, {"messages": chat("Hi", "Hello", system="Be brief.")}]
    dropping = (
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    with pytest.raises(PadlessError, match=r"a\.jsonl, row 2: .*leaves out the text of message 1 \(system\)"):
        encode("smollm2", rows, chat_template=dropping)
    with pytest.raises(PadlessError, match=r"row 1: .*roles must alternate"):
        encode("gemma", [{"messages": chat("Hi") + chat("Hi", "Hello")}])


def test_replies_that_cannot_be_told_apart_are_refused():
    garbling = "{% for m in messages|reverse %}{{ m.content|upper }}{% endfor %}"
    with pytest.raises(PadlessError, match=r"row 1: .*cannot be told"):
        encode("smollm2", [{"messages": chat("Hi", "Hello")}], chat_template=garbling)


def calling(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "look_up", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "sunny"}
    return [
        *chat("Weather?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        result,
        chat("", "Sunny.")[1],
    ]


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1", "llama3_2", "mistral_medium_3_5"])
def test_tool_arguments_as_text_or_mapping_are_rendered_alike_and_trained(family):
    schema = {"name": "look_up", "description": "Looks up", "parameters": {"type": "object", "properties": {}}}
    rows = [{"messages": calling(each), "tools": [schema]} for each in ({"city": "Oslo"}, '{"city": "Oslo"}')]
    first, second = encode(family, rows)
    assert first == second
    assert '{"city": "Oslo"}' in first[1][0]
    assert spoken(first[1][1]) == "Sunny." + FAMILIES[family][1]
    assert not re.search("None|null", tokenizer_of(family).decode([first[0]])[0])


def test_a_template_without_tools_refuses_a_tool_call():
    with pytest.raises(PadlessError, match="row 1: The chat template leaves out a tool call of message 2"):
        encode("smollm2", [{"messages": calling({})}])


def test_parquet_adds_no_null_arguments():
    import pyarrow as pa
    from pyarrow import parquet

    rows = [{"messages": calling(each)} for each in ({"city": "Oslo"}, {"days": 3})]
    parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    tokenizer = tokenizer_of("qwen2_5").original
    found = [
        one_epoch(loader(tokenizer, {"path": p, "max_seq_len": 999}))
        for p in ("a.parquet", write_rows("a.jsonl", rows))
    ]
    assert found[0] == found[1]


PLAIN = chat("Add 1\n\n2", "3")


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Add 1\n\n2"}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add 1", "input": "2", "output": "3"},
        {"prompt": PLAIN[:1], "completion": PLAIN[1:]},
        {"messages": json.dumps(PLAIN)},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": t} for t in ("Add 1", "\n\n2")]},
                PLAIN[1],
            ]
        },
    ],
    ids=["ShareGPT", "Alpaca", "completion", "JSON in a cell", "text parts"],
)
def test_each_layout_is_the_same_chat(row):
    assert encode("smollm2", [row]) == encode("smollm2", [{"messages": PLAIN}])


def test_a_weight_of_zero_is_not_trained_and_a_chat_may_end_on_the_user():
    messages = chat("a", "wrong", "b", "right", "thanks")
    messages[1]["weight"] = 0
    assert encode("smollm2", [{"messages": messages}])[0][1] == ["right<|im_end|>"]


def test_a_python_tokenizer_gives_the_same_mask(smollm2):
    slow = AutoTokenizer.from_pretrained(SMOLLM2, use_fast=False)
    dataset = {
        "path": write_rows("a.jsonl", [{"messages": chat("Hi", "Hello", "More", "Yes")}]),
        "target_responses": "all",
    }
    assert one_epoch(loader(slow, dataset), "labels") == one_epoch(loader(smollm2, dataset), "labels")


def test_cost_grows_in_proportion_to_the_turns():
    def rendered_messages(turns):
        with mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render) as render:
            encode("qwen3", [{"messages": chat(*["text"] * turns)}])
        return sum(len(call.args[1]) for call in render.call_args_list)

    assert rendered_messages(400) <= 10 * rendered_messages(40)


@pytest.mark.parametrize("name", ["tau_airline_openai_tools.jsonl", "glaive_toolcall_sharegpt.json"])
def test_real_tool_data_loads_whole_with_its_calls_trained_and_encoded_once(name):
    path, tokenizer = real_data(name), tokenizer_of("qwen2_5").original
    if name.endswith(".jsonl"):
        rows = read_rows(path)
        calls = [call["function"] for row in rows for turn in row["messages"] for call in turn.get("tool_calls") or ()]
        calls = [{**call, "arguments": json.loads(call["arguments"])} for call in calls]
    else:
        rows = json.loads(Path(path).read_text())
        calls = [json.loads(t["value"]) for row in rows for t in row["conversations"] if t["from"] == "function_call"]
    spec = loader(tokenizer, {"path": path, "max_seq_len": 32768, "target_responses": "all"})
    trained = tokenizer.batch_decode([[each for each in labels if each >= 0] for labels in one_epoch(spec, "labels")])
    assert (len(trained), ledger(spec)["truncated"]) == (len(rows), 0)
    assert [json.loads(each) for each in re.findall(r"<tool_call>\n(.*)\n</tool_call>", "".join(trained))] == calls
