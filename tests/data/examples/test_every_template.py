"""Every template that TRL ships. The oracle is transformers' own rendering, and words that stand once in a chat."""

import contextlib
import functools
import json
import re
from unittest import mock

import pytest

from chat_helpers import (
    MARKER,
    TEMPLATES,
    TOOLS,
    call,
    encoder_for,
    read,
    read_with,
    reply,
    result,
    tokenizer_for,
    user,
)
from chat_helpers import rendered_by_transformers as render
from helpers import sweep
from padless import PadlessError
from padless.data.examples.chats import windows

NAMES = sorted(each.stem for each in TEMPLATES.glob("*.jinja") if not each.stem.endswith("_training"))
ONE_OF_EACH_FAMILY = [
    *("cohere2", "deepseek_r1_distill", "deepseekv3", "gemma3", "gemma4", "glm4moe", "gptoss", "lfm2", "llama3_1"),
    *("mistral", "nemotron_3_nano", "olmo3_instruct", "phi4", "qwen2_5", "qwen3", "qwen3_coder", "smolvlm"),
]
WITH_TWINS = [name for name in NAMES if (TEMPLATES / f"{name}_training.jinja").exists()]
SYSTEM = {"role": "system", "content": "Sys0"}
CHATS = {
    "plain": [user("Ask1"), reply("Say2"), user("Ask3"), reply("Say4")],
    "system": [SYSTEM, user("Ask1"), reply("Say2"), user("Ask3"), reply("Say4"), user("Ask5")],
    "reasoning": [user("Ask1"), reply("Say2", reasoning_content="Why2"), user("Ask3"), reply("Say4", thinking="Why4")],
    "tags": [
        user("Ask1"),
        reply("<think>\nWhy2\n</think>\n\nSay2"),
        user("Ask3"),
        reply("<think>\nWhy4\n</think>\n\nSay4"),
    ],
    "tool": [user("Ask1"), call("Arg2"), result("Arg2", "Got3"), reply("Say4"), user("Ask5"), call("Arg6")],
    "calls with reasoning": [
        *(user("Ask1"), call("Arg2", "Arg3", reasoning="Why2"), result("Arg2", "Got4"), result("Arg3", "Got5")),
        reply("Say6", reasoning="Why6"),
    ],
}
WORD = re.compile(r"(?<!_)(?:Sys|Ask|Say|Why|Arg|Got)\d")


def words_of(messages):
    return set(WORD.findall(json.dumps(messages)))


def as_the_template_takes(name, messages):
    """Templates for images take only content parts."""
    if not name.startswith(("idefics", "llava", "smolvlm")):
        return messages
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


@functools.cache
def can_write_a_tool_round(name):
    for as_text in (False, True):
        for content in ("", None):
            messages = [user("Ask1"), call("Arg2", text=content), result("Arg2", "Got3"), reply("Say4")]
            function = messages[1]["tool_calls"][0]["function"]
            function["arguments"] = json.dumps(function["arguments"]) if as_text else function["arguments"]
            try:
                if words_of(render(name, messages, tools=TOOLS)) == words_of(messages):
                    return True
            except Exception:
                continue
    return False


def writes_reasoning(name, messages):
    """Whether the template writes the last reply's reasoning, under any key."""
    for key in ("reasoning_content", "thinking", "reasoning"):
        with contextlib.suppress(Exception):
            if "Why0" in render(name, [*messages[:-1], {**messages[-1], key: "Why0"}]):
                return True
    return False


def has_no_place_for(name, part):
    if part == "system":
        return "Sys0" not in render(name, as_the_template_takes(name, [SYSTEM, user("Ask1"), reply("Say2")]))
    if part == "reasoning":
        return not writes_reasoning(name, [user("Ask1"), reply("Say2")]) or not writes_reasoning(
            name, [user("Ask1"), call("Arg2", text="")]
        )
    return not can_write_a_tool_round(name) or "The weather tomorrow" not in render(name, [user("Ask1")], tools=TOOLS)


@functools.lru_cache(16)
def shared_encoder(name, mode, *ignored):
    """An encoder probes its template once, which takes longer than reading a chat."""
    return encoder_for(name, target_responses=mode, ignore_fields=list(ignored))


def read_as_advised(name, row, mode):
    """Reads a row, with each name in `ignore_fields` that a refusal asks for. Returns the sequences and those names."""
    ignored = []
    while True:
        try:
            return read_with(shared_encoder(name, mode, *ignored), row)[0], ignored
        except PadlessError as error:
            advice = re.search(r"`ignore_fields: \[(\w+)\]`", str(error))
            if not advice or advice[1] in ignored:
                raise
            assert has_no_place_for(name, advice[1]), error
            ignored.append(advice[1])


@pytest.mark.parametrize("name", sweep(NAMES, always=ONE_OF_EACH_FAMILY))
def test_no_part_of_a_chat_is_lost_and_only_what_cannot_be_written_is_refused(name):
    for kind, messages in CHATS.items():
        has_tools = any("tool_calls" in message for message in messages)
        for mode in ("all", "each"):
            where = f"{kind}, {mode}"
            sequences, ignored = read_as_advised(name, {"messages": messages, "tools": TOOLS * has_tools}, mode)
            left_out = ["Why"] * ("reasoning" in ignored) + ["Sys"] * ("system" in ignored)
            if "tools" in ignored and not can_write_a_tool_round(name):
                left_out += ["Arg", "Got"]
            kept = {word for word in words_of(messages) if word[:3] not in left_out}
            replies = kept & words_of([message for message in messages if message["role"] == "assistant"])
            runs = [run for _, sequence_runs in sequences for run in sequence_runs]
            assert sorted(WORD.findall("".join(runs))) == sorted(replies), (where, runs)
            last_text = sequences[-1][0]
            last_trained = max(index for index, message in enumerate(messages) if words_of(message) & replies)
            assert words_of(last_text) >= {
                word for word in kept & words_of(messages[:last_trained]) if word[:3] != "Why"
            }, where
            assert ("The weather tomorrow" in last_text) == (has_tools and "tools" not in ignored), where
            for run in runs:
                assert re.search(rf"({MARKER}|</s>|</assistant>)$", run), (where, run)
                assert not re.search(r"None|\{'city|type.: .(text|thinking)", run), (where, run)


@pytest.mark.parametrize("name", sweep(NAMES, always=["gptoss", "qwen3", "deepseekv3", "mistral"]))
def test_replies_from_windows_are_those_from_the_whole_chat(name):
    rounds = [turn for city in ("Arg1", "Arg2", "Arg3") for turn in (call(city, reasoning="Why"), result(city, "Got"))]
    messages = [*CHATS["reasoning"], user("Ask5"), *rounds, reply("Say6", reasoning="Why6"), *CHATS["plain"]]
    row = {"messages": messages + CHATS["calls with reasoning"]}

    def outcome(few_replies):
        with mock.patch.object(windows, "_FEW_REPLIES", few_replies):
            try:
                return read_as_advised(name, row, "each")
            except PadlessError as error:
                return str(error)

    assert outcome(0) == outcome(99)


@pytest.mark.parametrize("name", sweep(NAMES, always=ONE_OF_EACH_FAMILY))
def test_with_each_a_reply_follows_the_generation_prompt_for_the_turns_before_it(name):
    messages = CHATS["plain"]
    found, _ = read(name, {"messages": messages}, target_responses="each")
    messages = as_the_template_takes(name, messages)
    pairs = [(text[: text.index(run)], run) for text, runs in found for run in runs]
    for place, (context, run) in zip((1, 3), pairs, strict=True):
        prompt, whole = render(name, messages[:place], add_generation_prompt=True), render(name, messages[: place + 1])
        if whole.startswith(prompt):
            assert context == prompt
        else:  # The prompt opens a thinking block, or an empty one, that the template does not write in a plain reply.
            assert prompt.startswith(context)
            assert not re.sub(rf"{MARKER}|thought|\s", "", prompt[len(context) :])
        assert whole.startswith(context + run) or whole == context + run.removesuffix("<|user|>")


def trained_by_twin(name, messages):
    twin = tokenizer_for(name).apply_chat_template(
        messages,
        chat_template=(TEMPLATES / f"{name}_training.jinja").read_text(),
        return_assistant_tokens_mask=True,
        return_dict=True,
    )
    return tokenizer_for(name).decode([a for a, b in zip(twin["input_ids"], twin["assistant_masks"], strict=True) if b])


@pytest.mark.parametrize("name", sweep(WITH_TWINS, always=ONE_OF_EACH_FAMILY))
def test_masks_agree_with_the_training_twin(name):
    """Twins also train the whitespace after a stop token, and some of them an empty thinking block or the header.

    The model generates none of the first, and of the others only what the generation prompt lacks.
    """
    messages = as_the_template_takes(name, CHATS["plain"][:2])
    ((_, (ours,)),), _ = read(name, {"messages": messages})
    theirs = trained_by_twin(name, messages)
    prompt = render(name, messages[:1], add_generation_prompt=True)
    (our_start, our_end), (their_start, their_end) = (each.split("Say2") for each in (ours, theirs))

    def without_thinking(text):
        return re.sub(r"</?think>|\s", "", text)

    header = without_thinking(their_start).removesuffix(without_thinking(our_start))
    assert without_thinking(their_start).endswith(without_thinking(our_start))
    assert without_thinking(prompt).endswith(header) or header in without_thinking(prompt)
    if name.startswith("olmo3_instruct"):  # It closes the last reply with the EOS, and its twin as any other turn.
        assert (our_end, their_end) == ("</s>", "<|im_end|>\n")
        return
    # GLM's twins leave the next header untrained, though it is what stops the model. Phi's go on to an EOS.
    assert our_end == "<|user|>" if name.startswith("glm") else their_end.startswith(our_end)
    assert their_end.removeprefix(our_end).strip() in ("", "</s>")
