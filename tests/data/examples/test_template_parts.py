"""Dates, parts of a chat that a template has no place for, the end of ChatML, and the cost of `each`."""

import copy
import datetime
from collections import Counter
from unittest import mock

import pytest

from chat_helpers import TOOLS, call, encoder_for, read, reply, result, tokenizer_for, trained, user
from padless import PadlessError
from padless.data.examples.chats import windows
from padless.data.examples.chats.template import ChatTemplate
from padless.data.examples.finetuning import FinetuningEncoder
from padless.data.examples.tokenizer import Tokenizer
from padless.util.corrections import recording_corrections

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
PLAIN = [user("Oslo?"), reply("Rain.")]
THOUGHTS = [user("6 x 7?"), reply("42.", reasoning="Sevens."), user("Half?"), reply("21.", reasoning="Halve.")]
ROUND = [user("Oslo?"), call("Oslo", text="Wait."), result("Oslo", "wet"), reply("Rain.")]


@pytest.mark.parametrize("template", ["gptoss", "muse_spark", "mistral_medium_3_5_v2"])
def test_a_template_that_asks_for_the_date_gets_chat_date(template):
    ((text, (run,)),), _ = read(template, {"messages": PLAIN}, chat_date="2031-03-09")
    assert "2031-03-09" in text
    assert "Rain." in run


@pytest.mark.parametrize("form", ["%A, %B %-d, %Y", "%d%m%y at %H:%M", "100%% %j, %%Y %e", "%F %^b", "today", ""])
def test_any_format_of_the_date_is_pythons(form):
    template = "\n  {% set form = '" + form + "' %}{{ strftime_now(form) }}|" + TURNS + PROMPT
    ((text, _),), _ = read(template, {"messages": PLAIN}, chat_date="2031-03-09")
    assert text.startswith(f"\n{datetime.date(2031, 3, 9).strftime(form)}|")


def test_an_error_in_a_template_with_a_date_has_its_own_line():
    with pytest.raises(PadlessError, match="on line 2"):
        read("{{ strftime_now('%Y') }}\n{% if %}", {"messages": PLAIN})


@pytest.mark.parametrize(
    ("template", "row", "name", "without"),
    [
        ("smollm2", {"messages": [user("Oslo?"), reply("Rain.", thinking="Clouds.")]}, "reasoning", PLAIN),
        ("smollm2", {"messages": [*THOUGHTS[:2], *PLAIN]}, "reasoning", [user("6 x 7?"), reply("42."), *PLAIN]),
        ("lfm2", {"messages": [user("Oslo?"), reply("Rain.", thinking="Clouds.")]}, "reasoning", PLAIN),
        ("smollm2", {"messages": PLAIN, "tools": TOOLS}, "tools", PLAIN),
        ("deepseekv3", {"messages": ROUND, "tools": TOOLS}, "tools", ROUND),
        ("smollm2", {"messages": ROUND, "tools": TOOLS}, "tools", [user("Oslo?"), reply("Wait.\n\nRain.")]),
        ("gemma", {"messages": [ROUND[0], call("Oslo"), *ROUND[2:]]}, "tools", PLAIN),
        (
            TURNS.replace("messages", "messages if m.role != 'system'") + PROMPT,
            {"messages": [{"role": "system", "content": "Be brief."}, *PLAIN]},
            "system",
            PLAIN,
        ),
    ],
)
def test_a_part_without_a_place_is_refused_until_it_is_ignored(template, row, name, without):
    with pytest.raises(PadlessError, match=rf"row 1: The chat template leaves out .*`ignore_fields: \[{name}\]`"):
        read(template, row, target_responses="last")
    expected, _ = read(template, {"messages": without}, target_responses="last")
    assert read(template, row, target_responses="last", ignore_fields=[name])[0] == expected


def test_an_ignored_part_is_left_out_even_where_it_has_a_place():
    row = {"messages": [user("Oslo?"), reply("<think>\nClouds.\n</think>\n\nRain.")], "tools": TOOLS}
    assert read("qwen3", row, ignore_fields=["reasoning", "tools"])[0] == read("qwen3", {"messages": PLAIN})[0]


def test_a_chat_of_ignored_calls_alone_is_dropped():
    sequences, counts = read("smollm2", {"messages": [user("Oslo?"), call("Oslo")]}, ignore_fields=["tools"])
    assert (sequences, counts["dropped_rows"]) == ([], 1)


def test_tools_that_a_template_writes_only_in_a_system_turn_need_one():
    template = "{% if messages[0].role == 'system' %}{{ tools | tojson }}{% endif %}" + TURNS + PROMPT
    ((text, _),), _ = read(template, {"system": "Be brief.", "messages": PLAIN, "tools": TOOLS})
    assert "forecast" in text
    with pytest.raises(PadlessError, match="leaves out the field `tools`"):
        read(template, {"messages": PLAIN, "tools": TOOLS})


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "deepseek_r1_distill"])
def test_a_trained_reply_keeps_its_reasoning_and_a_reply_in_history_need_not(template):
    row = {"messages": THOUGHTS}
    with recording_corrections() as causes:
        ((text, _),), _ = read(template, row, target_responses="last")
    assert "Sevens." not in text
    assert not causes
    with recording_corrections() as causes:
        first, second = trained(template, row, target_responses="all")
    assert "Sevens." in first
    assert causes
    assert [first, second] == trained(template, row, target_responses="each")


@pytest.mark.parametrize(("eos", "end"), [("</s>", "<|im_end|></s>"), ("<|im_end|>", "<|im_end|>")])
@pytest.mark.parametrize("mode", ["last", "all", "each"])
def test_without_a_template_each_trained_reply_ends_in_one_eos(mode, eos, end):
    tokenizer = copy.deepcopy(tokenizer_for(TURNS))
    tokenizer.chat_template, tokenizer.eos_token = None, eos
    encoder = FinetuningEncoder(encoder_for(TURNS, target_responses=mode).config, Tokenizer(tokenizer))
    with recording_corrections() as causes:
        (example,) = encoder.encode([(1, {"messages": [*PLAIN, *PLAIN, user("Thanks")]})], 0, "a").sequences()
    assert tokenizer.decode(example.tokens[example.mask]) == f"Rain.{end}" * (1 if mode == "last" else 2)
    assert bool(causes) == (eos == "</s>")


def long_chat(kind, size):
    if kind == "one request":
        rounds = [(call(f"c{n}", reasoning=f"Try {n}."), result(f"c{n}", "wet")) for n in range(size)]
        return [user("Where?"), *(turn for turns in rounds for turn in turns), reply("Nowhere.", reasoning="All wet.")]
    exchange = {"plain": PLAIN, "reasoning": THOUGHTS[:2], "tools": [ROUND[0], call("Oslo"), *ROUND[2:]]}[kind]
    return exchange * size


def characters_handled(template, messages):
    characters = Counter()
    render, encode = ChatTemplate.render, Tokenizer.encode_with_offsets

    def counting_render(*arguments, **keys):
        text = render(*arguments, **keys)
        characters["rendered"] += len(text)
        return text

    def counting_encode(tokenizer, texts):
        characters["tokenised"] += sum(map(len, texts))
        return encode(tokenizer, texts)

    encoder = encoder_for(template, target_responses="each")
    encoder.encode([(1, {"messages": messages[:4]})], 0, "a")  # The probes that all chats share.
    with (
        mock.patch.object(ChatTemplate, "render", counting_render),
        mock.patch.object(Tokenizer, "encode_with_offsets", counting_encode),
    ):
        encoder.encode([(1, {"messages": messages})], 0, "a")
    return characters


@pytest.mark.parametrize(
    ("template", "kind"),
    [
        *[(template, kind) for template in ("qwen3", "gptoss") for kind in ("plain", "reasoning", "one request")],
        *[(template, "tools") for template in ("qwen2_5", "qwen3", "deepseekv3")],
    ],
)
def test_the_cost_of_each_grows_in_proportion_to_the_replies(template, kind):
    short, long = (characters_handled(template, long_chat(kind, size)) for size in (12, 48))
    assert 0 < long["rendered"] < 5 * short["rendered"]
    assert 0 < long["tokenised"] < 5 * short["tokenised"]
    row = {"messages": long_chat(kind, 12)}
    with mock.patch.object(windows, "_FEW_REPLIES", 99):
        expected = read(template, row, target_responses="each")
    assert read(template, row, target_responses="each") == expected


@pytest.mark.parametrize(
    "before_text",
    [
        "{{ loop.index }}. ",
        "{% if '/brief' in m.content %}{% set mode.brief = not mode.brief %}{% endif %}"
        "{{ 'In brief: ' if mode.brief and loop.last and m.role == 'assistant' else '' }}",
    ],
    ids=["numbered turns", "a switch in a message"],
)
def test_a_template_that_remembers_old_turns_is_rendered_whole(before_text):
    turns = TURNS.replace("{{ m.content }}", before_text + "{{ m.content }}{{ '!' if loop.last else '' }}")
    template = (
        "{% set mode = namespace(brief=false) %}"
        + turns.replace("loop.last else", "loop.last and m.role == 'assistant' else")
        + PROMPT
    )
    switch = [user("/brief"), reply("Yes.")]
    row = {"messages": [*PLAIN, *switch, *PLAIN * 6, *switch, *PLAIN * 2]}
    with mock.patch.object(windows, "_FEW_REPLIES", 99):
        expected = read(template, row, target_responses="each")
    assert len(expected[0]) == 11
    assert read(template, row, target_responses="each") == expected
