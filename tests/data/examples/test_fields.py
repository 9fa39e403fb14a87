"""What a row means: fields that are honoured or refused, and the layouts that fine-tuning and pairs share."""

import json

import pytest

from chat_helpers import TOOLS, read, reply, tokenizer_for, trained, user
from helpers import loader, one_epoch, write_mds, write_rows
from padless import PadlessError
from padless.config.dataset import PreferenceConfig
from padless.config.evaluation import SetConfig
from padless.data.examples.preference import PreferenceEncoder
from padless.data.examples.tokenizer import Tokenizer
from padless.evaluation.questions import QuestionReader
from padless.util.corrections import recording_corrections

pytestmark = pytest.mark.quick

TEXT = {"prompt": "Capital of Peru?", "response": " Lima."}
PAIR = {"prompt": "Capital of Peru?", "chosen": " Lima.", "rejected": " Quito."}
SYSTEM = {"role": "system", "content": "Be exact."}
HISTORY = [SYSTEM, user("Of Chile?"), reply("Santiago."), user("Of Peru?")]
CHAT_PAIR = {"prompt": HISTORY, "chosen": "Lima.", "rejected": "Quito."}


def read_pair(row, template="qwen2_5", **keys):
    """The text of each side, with the text of its trained tokens."""
    config = PreferenceConfig.parse({"path": "a", "max_seq_len": 9999, **keys}, "dataset")
    encoded = PreferenceEncoder(config, Tokenizer(tokenizer_for(template))).encode([(1, row)], 0, "a.jsonl")
    decode = tokenizer_for(template).decode
    sides = [side for example in encoded.sequences() for side in example.sequences()]
    return [(decode(side.tokens), decode(side.tokens[side.mask])) for side in sides]


def read_text(row, **keys):
    return read("qwen2_5", row, **keys)[0]


@pytest.mark.parametrize(("reader", "row"), [(read_text, TEXT), (read_pair, PAIR)])
@pytest.mark.parametrize("keys", [{}, {"prompt_template": "{prompt}"}], ids=str)
@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("label", False, "weight_field: label"),
        ("label", "0", "weight_field: label"),
        ("kto_tag", False, "weight_field: kto_tag"),
        ("weight", 0.5, "weight_field: weight"),
        ("sample_weight", 0, "weight_field: sample_weight"),
        ("system", "Be exact.", "prompt_template"),
        ("tools", TOOLS, "prompt_template"),
        ("reasoning", "It is on the coast.", "prompt_template"),
        ("history", [["a", "b"]], "prompt_template"),
        ("loss_mask", [0, 1], "input_ids"),
    ],
)
def test_a_field_that_changes_the_meaning_is_refused_unless_it_is_ignored(reader, row, keys, name, value, remedy):
    with recording_corrections() as causes, pytest.raises(PadlessError, match=f"row 1: The field `{name}`.*{remedy}"):
        reader({**row, name: value}, **keys)
    assert causes
    assert reader({**row, name: value}, ignore_fields=[name], **keys) == reader(row)


@pytest.mark.parametrize(
    "extra",
    [
        {"id": 0, "source": "atlas", "system_id": "a7", "body_weight": 70},
        {"label": "geography", "weight": 1, "kto_tag": True},
        {"label": True, "weight": "", "system": None, "tools": "[]", "history": []},
    ],
)
def test_metadata_changes_nothing(extra):
    with recording_corrections() as causes:
        assert read_text(TEXT | extra) == read_text(TEXT)
        assert read_pair(PAIR | extra) == read_pair(PAIR)
    assert not causes


def test_a_field_that_the_user_reads_is_not_refused():
    def with_system(row):
        return {**row, "prompt": row["system"] + row["prompt"]}

    row, expected = {**TEXT, "system": "Say: "}, read_text({**TEXT, "prompt": "Say: Capital of Peru?"})
    assert read_text(row, prompt_template="{system}{prompt}") == expected
    assert read_text(row, preprocessing_fn=with_system) == expected
    assert read_text({**TEXT, "label": False}, weight_field="label") == []
    for function in (with_system, {"prompt": "system", "response": "response"}):
        with pytest.raises(PadlessError, match="The field `label`"):
            read_text({**row, "label": False}, preprocessing_fn=function)


def test_an_ignored_part_is_left_out_of_a_chat_in_any_spelling():
    chat = {"messages": [user("a"), reply("b")]}
    row = {**chat, "system": "c", "functions": TOOLS, "thinking": "d"}
    assert read_text(row, ignore_fields=["system", "tools", "reasoning"]) == read_text(chat)


@pytest.mark.parametrize("key", ["reference_field", "group_by"])
def test_an_evaluation_set_reads_the_fields_that_it_names(key):
    def questions(**keys):
        path = write_rows("a.jsonl", [{**TEXT, "label": 0}])
        config = SetConfig.parse({"path": path, "max_seq_len": 99, **keys}, "dataset")
        return QuestionReader(config, Tokenizer(tokenizer_for("qwen2_5")), 5).read()

    assert [question.prompt for question in questions(**{key: "label"})] == [TEXT["prompt"]]
    with pytest.raises(PadlessError, match="The field `label`"):
        questions()


@pytest.mark.parametrize("way", ["prepared", "lazy", "streamed", "source"])
def test_a_weight_field_that_no_row_has_is_refused(numbers, way):
    rows = [{"prompt": "3", "response": "4", "trust": "2" if index == 8 else ""} for index in range(9)]

    def opened(name):
        dataset = {"path": write_rows("a.jsonl", rows), "lazy": way == "lazy", "weight_field": name}
        if way == "streamed":
            pytest.importorskip("streaming")
            dataset = {"local": write_mds(name, rows, dict.fromkeys(rows[0], "str")), "weight_field": name}
        if way == "source":
            dataset = {"sources": [{"name": "a", "path": "a.jsonl", "weight_field": name}]}
        return loader(numbers, dataset)

    with pytest.raises(PadlessError, match="no row has `turst`, which `weight_field` names"):
        opened("turst")
    assert len(one_epoch(opened("trust"))) == 9


LAYOUTS = [
    {"messages": HISTORY},
    {"messages": HISTORY[:-1], "prompt": "Of Peru?"},
    {"prompt": HISTORY},
    {"prompt": json.dumps(HISTORY)},
    {"prompt": HISTORY[1:], "system": "Be exact."},
    {"system": "Be exact.", "history": [["Of Chile?", "Santiago."]], "query": "Of Peru?"},
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "spell",
    [str, reply, lambda text: json.dumps([reply(text)]), lambda text: [user("Of Peru?"), reply(text)]],
)
def test_fine_tuning_and_pairs_take_the_same_layouts(layout, spell):
    render = tokenizer_for("qwen2_5").apply_chat_template
    expected = [(render([*HISTORY, reply(text)], tokenize=False), f"{text}<|im_end|>") for text in ("Lima.", "Quito.")]
    assert read_pair({**layout, "chosen": spell("Lima."), "rejected": spell("Quito.")}) == expected
    row = {**layout, "response": spell("Lima.")}
    assert read_text(row, target_responses="last") == [(expected[0][0], [expected[0][1]])]


def test_a_response_that_also_ends_the_messages_is_fed_once_and_another_is_refused():
    chat = {"messages": [*HISTORY, reply("Lima.")]}
    assert read_text({**chat, "response": "Lima."}) == read_text(chat)
    with pytest.raises(PadlessError, match="`response` differs from the reply"):
        read_text({**chat, "response": "Cusco."})


def test_json_that_is_no_chat_stays_text_and_a_chat_that_is_no_json_is_refused():
    text = '[{"role": "user", "name": "Ada"}]'
    assert read_text({"prompt": text, "response": text})[0][0] == f"{text}{text}</s>"
    with pytest.raises(PadlessError, match="not valid JSON"):
        read_text({"prompt": str(HISTORY), "response": "Lima."})


def test_every_reply_of_a_completion_is_trained():
    row = {
        "prompt": HISTORY,
        "completion": [reply("Lima."), user("Sure?"), reply("No.", weight=0), user("?"), reply("Yes.")],
    }
    assert trained("qwen2_5", row, target_responses="last") == ["Lima.<|im_end|>", "Yes.<|im_end|>"]


def test_a_logged_request_is_a_chat():
    row = {"instructions": "Be exact.", "input": HISTORY[1:], "output": [reply("Lima.")]}
    assert read_text(row) == read_text({"prompt": HISTORY, "completion": [reply("Lima.")]})
    pair = {"instructions": "Be exact.", "input": HISTORY[1:], "chosen": "Lima.", "rejected": "Quito."}
    assert read_pair(pair) == read_pair(CHAT_PAIR)


def test_a_chat_with_an_empty_reply_is_dropped_and_counted():
    sequences, counts = read("qwen2_5", {"messages": [user("a"), reply("")]})
    assert (sequences, counts["dropped_rows"]) == ([], 1)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*HISTORY, reply("Lima.")], "rejected_response": "Quito."},
        {"messages": [*HISTORY, reply("Lima.")], "rejected_messages": [*HISTORY, reply("Quito.")]},
        {"messages": [*HISTORY, reply("Lima.")], "chosen": "Lima.", "rejected": "Quito."},
        {"prompt": HISTORY[1:], "chosen": [*HISTORY, reply("Lima.")], "rejected": [*HISTORY, reply("Quito.")]},
        {"prompt": HISTORY, "chosen": [*HISTORY, reply("Lima.")], "rejected": "Quito."},
    ],
)
def test_both_sides_get_the_prompt_once(row):
    assert read_pair(row) == read_pair(CHAT_PAIR)


def test_a_text_prompt_that_both_answers_repeat_is_fed_once():
    assert read_pair(PAIR | {name: PAIR["prompt"] + PAIR[name] for name in ("chosen", "rejected")}) == read_pair(PAIR)


@pytest.mark.parametrize("prompt", [[user("Of Chile?")], HISTORY, "Of Chile?"])
def test_whole_chats_with_another_prompt_are_refused(prompt):
    row = {"prompt": prompt, "chosen": [user("Of Mali?"), reply("a")], "rejected": [user("Of Mali?"), reply("b")]}
    with pytest.raises(PadlessError, match="`prompt` differs from the prompt that `chosen` begins with"):
        read_pair(row)


@pytest.mark.parametrize("template", ["olmo3_think", "laguna"])
def test_both_sides_have_one_prompt_if_only_one_thinks(template):
    row = {"prompt": [user("Of Peru?")], "chosen": [reply("Lima.", reasoning="Coast.")], "rejected": [reply("Quito.")]}
    (chosen, good), (rejected, bad) = read_pair(row, template)
    assert chosen[: chosen.rindex(good)] == rejected[: rejected.rindex(bad)]
    assert "Coast." in good


def test_a_long_chat_pair_loses_old_turns_and_then_text():
    def pair_after(*turns, **keys):
        return read_pair({**CHAT_PAIR, "prompt": [SYSTEM, *turns]}, **keys)

    assert pair_after(user("x" * 200), reply("y"), *HISTORY[1:], max_seq_len=110) == read_pair(CHAT_PAIR)
    cut = pair_after(*HISTORY[1:3], user("x" * 200 + "Of Peru?"), max_seq_len=90)
    assert cut == pair_after(user("x" * cut[0][0].partition("user\n")[2].count("x") + "Of Peru?"))
    assert len(tokenizer_for("qwen2_5").encode(cut[1][0])) == 90


def test_a_long_answer_is_closed_but_does_not_train_a_stop():
    (text, good), (_, bad) = read_pair({**CHAT_PAIR, "chosen": "z" * 300}, max_seq_len=120)
    assert set(good) == {"z"}
    assert text == tokenizer_for("qwen2_5").apply_chat_template([SYSTEM, HISTORY[-1], reply(good)], tokenize=False)
    assert bad == "Quito.<|im_end|>"
