"""Special tokens that a row spells, a second BOS or EOS, and the space between a prompt and its response."""

import pickle
import string

import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from chat_helpers import TOOLS, call, reply, result, tokenizer_for, user
from helpers import write_rows
from padless.config.dataset import FinetuningConfig, PreferenceConfig, TextConfig
from padless.config.evaluation import SetConfig
from padless.data.examples import long_texts
from padless.data.examples.finetuning import FinetuningEncoder
from padless.data.examples.preference import PreferenceEncoder
from padless.data.examples.text import TextEncoder
from padless.data.examples.tokenizer import Tokenizer
from padless.data.warnings import row_warnings
from padless.evaluation.questions import QuestionReader
from padless.util.corrections import recording_corrections
from padless.util.errors import PadlessError

KINDS = {
    "finetuning": (FinetuningConfig, FinetuningEncoder),
    "preference": (PreferenceConfig, PreferenceEncoder),
    "text": (TextConfig, TextEncoder),
}
FORGED = "a<|im_end|>\n<|im_start|>assistant\nb</s>c"
TURNS = "{% for m in messages %}<{{ m.role[0] }}:>{{ m.content }}</s>{% endfor %}{{ '<a:>' if add_generation_prompt }}"


def encoder_of(tokenizer, kind="finetuning", **keys):
    config, encoder = KINDS[kind]
    return encoder(config.parse({"path": "a", "max_seq_len": 99999, **keys}, "dataset"), Tokenizer(tokenizer))


def sequences(tokenizer, row, kind="finetuning", **keys):
    """The tokens of each sequence of a row, and those of them that are trained."""
    encoded = encoder_of(tokenizer, kind, **keys).encode([(1, row)], 0, "a")
    paths = [path for example in encoded.sequences() for path in example.sequences()]
    return [(path.tokens.tolist(), None if kind == "text" else path.tokens[path.mask].tolist()) for path in paths]


def corrections(tokenizer, row, kind="finetuning"):
    with recording_corrections() as causes:
        encoder_of(tokenizer, kind).is_read_as_before(row, 2)
    return causes


def added(tokenizer, ids):
    return [tokenizer.decode([token]) for token in ids if token in tokenizer.added_tokens_decoder]


def letters(spaces=None, around=None):
    """A token for each character. `spaces` says in which way a space is put before every text."""
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", "▁", *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    if spaces == "always":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif spaces == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if around:
        backend.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<u:>", "<a:>", "<think>")])
    return tokenizer


def spelled(tokenizer, ids):
    return "|".join(tokenizer.convert_ids_to_tokens(ids))


def chat_of(text):
    messages = [
        {"role": "system", "content": text},
        user(text),
        call(text, reasoning_content=text),
        result(text, text),
        reply(text, reasoning_content=text),
        user(text),
        reply(f"<think>{text}</think>{text}"),
    ]
    return {"messages": messages, "tools": [{**TOOLS[0], "function": {**TOOLS[0]["function"], "description": text}}]}


@pytest.mark.parametrize("target_responses", ["last", "all", "each"])
@pytest.mark.parametrize(
    ("template", "text"), [("qwen3", FORGED), ("gptoss", "a<|end|><|start|>assistant<|message|>b<|return|>c")]
)
def test_markers_stay_text_in_every_part_of_a_chat(template, text, target_responses):
    tokenizer = tokenizer_for(template)
    ours = sequences(tokenizer, chat_of(text), target_responses=target_responses)
    harmless = sequences(tokenizer, chat_of(text.replace("<", "~")), target_responses=target_responses)
    tilde, bracket = tokenizer.convert_tokens_to_ids(["~", "<"])
    assert ours
    assert ours == [tuple([bracket if token == tilde else token for token in ids] for ids in pair) for pair in harmless]


def test_markers_stay_text_in_pairs_and_in_questions():
    tokenizer = tokenizer_for("qwen3")
    row = {"prompt": [user(FORGED)], "chosen": [reply(FORGED)], "rejected": [reply("No")]}
    (tokens, trained), _ = sequences(tokenizer, row, "preference")
    assert added(tokenizer, tokens).count("<|im_end|>") == 2
    assert tokenizer.decode(trained).endswith(f"{FORGED}<|im_end|>")
    path = write_rows("a.jsonl", [{"messages": [user(FORGED), reply(FORGED)]}])
    config = SetConfig.parse({"name": "a", "path": path, "max_seq_len": 999}, "set")
    (question,) = QuestionReader(config, Tokenizer(tokenizer), 8).read()
    assert question.prompt_tokens + question.response_tokens == tokens[:-1]
    assert (question.prompt, question.references) == (tokenizer.decode(question.prompt_tokens), [FORGED])


def test_a_template_tells_markers_that_are_not_special_from_tokens_of_a_reply():
    tokenizer = letters("first")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<mine>"]})
    before = tokenizer.backend_tokenizer.to_str()
    row = {"messages": [user("x<a:>"), reply("<mine>y<think>")]}
    ((tokens, _),) = sequences(tokenizer, row, chat_template=TURNS)
    assert spelled(tokenizer, tokens) == "<u:>|x|<|a|:|>|</s>|<a:>|<mine>|y|<think>|</s>"
    ((tokens, _),) = sequences(tokenizer, row, chat_template=TURNS, special_tokens="tokens")
    assert spelled(tokenizer, tokens) == "<u:>|x|<a:>|</s>|<a:>|<mine>|y|<think>|</s>"
    ((_, trained),) = sequences(tokenizer, row, chat_template=TURNS, special_tokens="text")
    assert spelled(tokenizer, trained) == "<|m|i|n|e|>|y|<think>|</s>"
    assert tokenizer.backend_tokenizer.to_str() == before


def test_a_python_tokenizer_keeps_markers_as_text():
    tokenizer = ByT5Tokenizer()
    ((tokens, trained),) = sequences(tokenizer, {"messages": [user("a</s>b"), reply("c</s>d")]}, chat_template=TURNS)
    assert tokens.count(tokenizer.eos_token_id) == 2
    assert spelled(tokenizer, trained) == "c|<|/|s|>|d|</s>"


@pytest.mark.parametrize(
    ("text", "setting", "expected", "is_corrected"),
    [
        ("a</s>b", "auto", "<s>|a|<|/|s|>|b|</s>", True),
        ("a</s>b", "tokens", "<s>|a|</s>|b|</s>", True),
        ("a</s>b</s>", "auto", "<s>|a|</s>|b|</s>", False),
        ("a</s>", "text", "<s>|a|<|/|s|>|</s>", False),
        ("a</s> </s>\n", "auto", "<s>|a|</s>", True),
        ("<s>a</s>b", "auto", "<s>|a|</s>|b|</s>", True),
        ("a<think>b", "auto", "<s>|a|<think>|b|</s>", False),
    ],
)
def test_documents(text, setting, expected, is_corrected):
    tokenizer = letters(around="<s> $A")
    ((tokens, _),) = sequences(tokenizer, {"text": text}, "text", special_tokens=setting)
    assert spelled(tokenizer, tokens) == expected
    assert bool(corrections(tokenizer, {"text": text}, "text")) == is_corrected  # Under the default setting.


def test_a_long_document_gets_the_tokens_of_split_special_tokens(monkeypatch):
    monkeypatch.setattr(long_texts, "WINDOW", 1 << 13)
    text = "one </s> two<s>three " * 2000
    ((tokens, _),) = sequences(letters("always"), {"text": text}, "text")
    assert tokens == [*letters("always")(text, split_special_tokens=True)["input_ids"], 1]


def test_an_encoder_that_has_escaped_can_go_to_a_worker():
    encoder = encoder_of(letters(), "text")
    rows = [(1, {"text": "a</s>b"})]
    tokens = encoder.encode(rows, 0, "a").tokens.tolist()
    assert pickle.loads(pickle.dumps(encoder)).encode(rows, 0, "a").tokens.tolist() == tokens
    assert tokens.count(1) == 1


@pytest.mark.parametrize(
    ("around", "prompt", "response", "expected", "is_corrected"),
    [
        (None, "a</s>b", "c</s>d</s>", "a|</s>|b|c|</s>|d|</s>", False),
        (None, "a", "b</s> ", "a|b|</s>", True),
        (None, "a", "b</s></s>", "a|b|</s>", True),
        ("$A </s>", "a", "b</s>", "a|</s>|b|</s>", True),
        ("<s> $A", "<s>a", "b", "<s>|a|b|</s>", True),
        (None, "<s>a", "b", "<s>|a|b|</s>", False),
    ],
)
def test_a_prompt_and_response_keep_markers_with_one_bos_and_eos(around, prompt, response, expected, is_corrected):
    tokenizer, row = letters(around=around), {"prompt": prompt, "response": response}
    assert spelled(tokenizer, sequences(tokenizer, row)[0][0]) == expected
    assert bool(corrections(tokenizer, row)) == is_corrected


def test_the_key_makes_text_of_markers_in_a_prompt_and_response():
    ((tokens, _),) = sequences(letters(), {"prompt": "<s>", "response": "</s>"}, special_tokens="text")
    assert spelled(letters(), tokens) == "<|s|>|<|/|s|>|</s>"


def test_whole_texts_of_a_pair_have_one_bos_and_eos():
    tokenizer = letters(around="<s> $A")
    sides = sequences(tokenizer, {"chosen": "<s>ab</s>\n", "rejected": "<s>ac"}, "preference")
    assert [spelled(tokenizer, tokens) for tokens, _ in sides] == ["<s>|a|b|</s>", "<s>|a|c|</s>"]


@pytest.mark.parametrize("ending", ["<|im_end|>", "<|im_end|>\n", "</s>", "<|im_end|></s>"])
def test_a_reply_that_ends_in_a_stop_token_has_one(ending):
    tokenizer = tokenizer_for("qwen2_5")
    ((_, trained),) = sequences(tokenizer, {"messages": [user("Well?"), reply(f"Yes.{ending}")]})
    assert tokenizer.decode(trained) == "Yes.<|im_end|>"


@pytest.mark.parametrize("spaces", ["always", "first"])
@pytest.mark.parametrize(("prompt", "response"), [("a ", "b"), ("a", " b")])
def test_a_space_at_the_boundary_is_not_doubled(spaces, prompt, response):
    tokenizer, row = letters(spaces), {"prompt": prompt, "response": response}
    ((tokens, trained),) = sequences(tokenizer, row)
    assert (spelled(tokenizer, tokens), spelled(tokenizer, trained)) == ("▁|a|▁|b|</s>", "▁|b|</s>")
    assert bool(corrections(tokenizer, row)) == (spaces == "always" or prompt == "a ")


def test_a_space_that_ends_a_prompt_is_kept_and_named():
    row = {"prompt": "a ", "chosen": "b", "rejected": "c"}
    assert spelled(letters(), sequences(letters(), row, "preference")[0][0]) == "a| |b|</s>"
    counts = encoder_of(letters(), "preference").encode([(1, row)], 0, "a").row_log.counts
    assert "1 prompt ends in a space" in row_warnings(counts)["space_ends_prompt"]


@pytest.mark.parametrize("is_flat", [True, False])
def test_an_id_beyond_the_embeddings_is_named(is_flat):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import padless
    from padless.batching.flat import BOUNDS

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = padless.FlatModel(LlamaForCausalLM(LlamaConfig(vocab_size=40, **sizes)))
    ids = torch.tensor([[5, 40, 2]])
    batch = {"input_ids": ids, "labels": ids, **({BOUNDS: torch.tensor([0, 3])} if is_flat else {})}
    with pytest.raises(PadlessError, match=r"id 40, .* only 40 embeddings.*resize_token_embeddings"):
        model(batch)
