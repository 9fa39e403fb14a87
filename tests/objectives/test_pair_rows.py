"""What `padless_preference` makes of rows."""

import numpy as np
import pytest

import padless
from chat_helpers import TEMPLATES, TOOLS, call, reply, result, tokenizer_for, user
from helpers import (
    EOS,
    ask,
    ledger,
    loader,
    on_ranks,
    one_epoch,
    run_config,
    save_yaml,
    sequences,
    steps,
    words,
    write_mds,
    write_rows,
)
from pair_helpers import preference_rows

pytestmark = pytest.mark.quick


def pair_loader(tokenizer, rows, batch_size=4, **dataset):
    return loader(tokenizer, {"path": write_rows("a.jsonl", rows), **dataset}, batch_size, kind="preference")


def read(row, template="qwen3", **dataset):
    """The text of each side, and what is trained in it."""
    tokenizer = tokenizer_for(template)
    spec = pair_loader(tokenizer, [row], max_seq_len=4096, **dataset)
    both = zip(one_epoch(spec), one_epoch(spec, "labels"), strict=True)
    return [(tokenizer.decode(ids), tokenizer.decode([each for each in own if each >= 0])) for ids, own in both]


HISTORY = [user("Hi"), reply("Hello"), user("2+2?")]
SHAREGPT = [{"from": "gpt" if each["role"] == "assistant" else "human", "value": each["content"]} for each in HISTORY]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": [reply("4")], "rejected": [reply("5")]},
        {"prompt": HISTORY, "chosen": "4", "rejected": "5"},
        {"messages": HISTORY, "chosen": reply("4"), "rejected": reply("5")},
        {"chosen": [*HISTORY, reply("4")], "rejected": [*HISTORY, reply("5")]},
        {"prompt": "Hi", "messages": [*HISTORY, reply("4")]}
        | {"chosen": [*HISTORY, reply("4")], "rejected": [*HISTORY, reply("5")]},
        {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "4"}, "rejected": {"from": "gpt", "value": "5"}},
        {"input": {"messages": HISTORY}, "preferred_output": [reply("4")], "non_preferred_output": [reply("5")]},
        {"instruction": "2+2?", "history": [["Hi", "Hello"]], "chosen": "4", "rejected": "5"},
    ],
)
def test_every_layout_of_a_chat_gives_the_templates_tokens_and_trains_only_the_answer(row):
    render = tokenizer_for("qwen2_5").apply_chat_template
    expected = [(render([*HISTORY, reply(each)], tokenize=False), f"{each}<|im_end|>") for each in "45"]
    assert read(row, "qwen2_5") == expected


def test_reasoning_and_tools_follow_the_rules_of_fine_tuning():
    chosen = [call("Oslo", reasoning="Ask"), result("Oslo", "rain"), reply("Wet", reasoning="So")]
    (text, good), (_, bad) = read({"prompt": [user("Sky?")], "chosen": chosen, "rejected": "Dry", "tools": TOOLS})
    assert "The weather tomorrow" in text
    assert all(each in good for each in ("Ask", '"city": "Oslo"', "So", "Wet<|im_end|>"))
    assert "rain" not in good
    assert bad == "<think>\n\n</think>\n\nDry<|im_end|>"


def test_text_whole_texts_templates_and_compose_rl_shards_give_the_same_pair(numbers):
    def as_bytes(row):
        return {key: np.array(each, np.int64).tobytes() for key, each in row.items()}

    templates = {"prompt_template": "{q}", "chosen_template": "{a[0]}", "rejected_template": "{a[1]}"}
    datasets = [
        {"path": write_rows("a.jsonl", [{"prompt": "3 4", "chosen": "5", "rejected": "6 7"}])},
        {"path": write_rows("b.jsonl", [{"chosen": "3 4 5", "rejected": "3 4 6 7"}]), "lazy": True},
        {"path": write_rows("c.jsonl", [{"q": "3 4", "a": ["5", "6 7"]}]), **templates},
    ]
    if padless.util.extensions.is_installed("streaming"):
        apart = {"prompt": [3, 4], "chosen": [5, EOS], "rejected": [6, 7, EOS]}
        whole = {"chosen": [3, 4, 5, EOS], "rejected": [3, 4, 6, 7, EOS]}
        datasets.append({"local": write_mds("apart", [as_bytes(apart)], dict.fromkeys(apart, "bytes"))})
        datasets.append({"path": write_mds("whole", [as_bytes(whole)], dict.fromkeys(whole, "bytes"))})
    for dataset in datasets:
        spec = loader(numbers, dataset, kind="preference")
        assert one_epoch(spec) == [[3, 4, 5, EOS], [3, 4, 6, 7, EOS]]
        assert one_epoch(spec, "labels") == [[-100, -100, 5, EOS], [-100, -100, 6, 7, EOS]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "3", "response": "4"}, "no `chosen` and `rejected`"),
        ({"prompt": "3", "chosen": "4"}, "`rejected`"),
        ({"question": "Why?", "chosen": "As a", "rejected": "As b"}, "has `question`, but no `prompt`"),
        ({"chosen": "Yes", "rejected": "No"}, "no common beginning"),
        ({"chosen": [reply("a")], "rejected": [reply("b")]}, "no `prompt`"),
        ({"chosen": [user("a"), reply("b")], "rejected": [user("c"), reply("d")]}, "the same prompt"),
    ],
)
def test_a_row_that_is_no_pair_is_refused_with_its_place_and_cause(row, cause):
    with pytest.raises(padless.PadlessError, match=rf"a\.jsonl, row 1.*{cause}"):
        read(row, chat_template=str(TEMPLATES / "qwen3.jinja"))


def test_overlong_pairs_lose_the_same_prompt_tokens_and_useless_ones_are_named(numbers, caplog):
    long = list(range(100, 130))
    rows = [
        {"prompt": words(long), "chosen": "5 6 7", "rejected": "8"},
        {"prompt": "3", "chosen": "5", "rejected": "5"},
        {"prompt": "3", "chosen": "5", "rejected": " "},
        {"prompt": "3", "chosen": words([*long, 5]), "rejected": words([*long, 6])},
        {"prompt": "3", "chosen": words(long), "rejected": "6"},
    ]
    spec = pair_loader(numbers, rows, max_seq_len=16)
    assert one_epoch(spec) == [[*long[-12:], 5, 6, 7, EOS], [*long[-12:], 8, EOS], [3, *long[:15]], [3, 6, EOS]]
    for named in ("Row 2: its answers are equal", "Row 3: its prompt or an answer is empty", "only beyond the cut"):
        assert named in caplog.text
    counts = ledger(spec)
    assert (counts["truncated"], counts["dropped_rows"]) == (18 + 16, 3)
    assert counts["read"] == sum(counts[each] for each in ("trained", "context", "truncated", "dropped"))
    dropping = pair_loader(numbers, [rows[0], *preference_rows(9)], max_seq_len=33, overlong="drop")
    assert not any(100 in each and 129 in each for each in one_epoch(dropping))


@pytest.mark.parametrize("keys", [{}, {"packing": True}, {"lazy": True}, {"group_by_prefix": True}])
def test_a_pair_is_one_sample_and_is_never_split(numbers, keys):
    dataset = {"path": write_rows("a.jsonl", preference_rows(31)), "shuffle": True, **keys}
    specs, samples = on_ranks(3, numbers, dataset, 12, kind="preference"), 0
    assert steps(specs) == steps([loader(numbers, dataset, 12, kind="preference")])
    for spec in specs:
        for part in (part for batch in spec.dataloader for part in spec.split_batch(batch, 1)):
            firsts = [each[0] for each in sequences(part)]
            assert firsts[::2] == firsts[1::2]
            samples += spec.get_num_samples_in_batch(part)
    assert samples == 31


def test_plan_show_and_find_work_on_pairs(tiny):
    config = run_config(tiny, {"path": write_rows("a.jsonl", preference_rows(9))}, loader_name="padless_preference")
    path = save_yaml({**config, "model": {**config["model"], "name": "padless_dpo"}})
    plan = ask("plan", path)
    assert (plan["steps_per_epoch"], plan["run"]["samples"]) == (3, 9)
    assert [(each["row"], each["answer"]) for each in ask("show", path, "--step", 3)] == [
        (9, "chosen"),
        (9, "rejected"),
    ]
    assert [each["step"] for each in ask("find", path, "--row", 6)] == [2, 2]
