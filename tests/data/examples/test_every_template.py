"""Every template that TRL ships. The oracle is transformers' own rendering, and words that stand once in a chat."""

import datetime
import functools
import json
import re

import pytest

from chat_helpers import MARKER, TEMPLATES, TOOLS, call, read, reply, result, tokenizer_for, user
from helpers import sweep
from padless import PadlessError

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


def render(name, messages, **keys):
    date = datetime.date(2024, 7, 26)
    keys.update(tokenize=False, strftime_now=date.strftime, date_string="26 Jul 2024")
    return tokenizer_for(name).apply_chat_template(messages, **keys)


def words_of(messages):
    return set(WORD.findall(json.dumps(messages)))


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


@pytest.mark.parametrize("name", sweep(NAMES, always=ONE_OF_EACH_FAMILY))
def test_no_chat_is_wrong_in_silence_and_only_what_cannot_be_written_is_refused(name):
    for kind, messages in CHATS.items():
        has_tools = any("tool_calls" in each for each in messages)
        replies = words_of([each for each in messages if each["role"] == "assistant"])
        for mode in ("all", "each"):
            where = f"{kind}, {mode}"
            try:
                found, ledger = read(name, {"messages": messages, "tools": TOOLS * has_tools}, target_responses=mode)
            except PadlessError as error:
                is_system_dropped = kind == "system" and "Sys0" not in render(name, messages[:2])
                assert (has_tools and not can_write_a_tool_round(name)) or is_system_dropped, f"{where}: {error}"
                continue
            runs = [run for _, own in found for run in own]
            trained = WORD.findall("".join(runs))
            assert len(trained) == len(set(trained)) and set(trained) <= replies, (where, runs)
            missing = replies - set(trained)
            assert all(each.startswith("Why") for each in missing), (where, runs)
            reported = ledger["reasoning_without_place"] + ledger["reasoning_dropped"] * (mode == "all")
            assert len(missing) == reported, (where, runs)
            assert words_of(found[-1][0]) >= {each for each in words_of(messages[:-1]) if each[:3] != "Why"}, where
            for run in runs:
                assert re.search(rf"({MARKER}|</s>|</assistant>)$", run), (where, run)
                assert not re.search(r"None|\{'city", run), (where, run)


@pytest.mark.parametrize("name", sweep(NAMES, always=ONE_OF_EACH_FAMILY))
def test_with_each_a_reply_follows_the_generation_prompt_for_the_turns_before_it(name):
    messages = CHATS["plain"]
    if "Ask1" not in (render(name, messages) if not name.startswith(("idefics", "llava", "smolvlm")) else ""):
        pytest.skip("a template for images, which takes only content parts")
    found, _ = read(name, {"messages": messages}, target_responses="each")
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
    if name.startswith(("idefics", "llava", "smolvlm")):
        pytest.skip("a template for images, which takes only content parts")
    messages = CHATS["plain"][:2]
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
