"""lm-evaluation-harness's model `padless`, against its `hf`."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

pytest.importorskip("lm_eval", reason="lm-eval is in the environment of `make test-core`")

from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from peft import LoraConfig, get_peft_model

from helpers import words, write_rows
from padless import PadlessError
from padless.integrations.lm_eval.model import PadlessLM
from tiny_models import tiny_model

SHOTS = words(range(100, 140))


def questions(count):
    draw = random.Random(0)

    def text(longest):
        return words(draw.randrange(3, 500) for _ in range(draw.randint(1, longest)))

    return [{"query": text(6), "choices": [text(3) for _ in range(4)], "gold": row % 4} for row in range(count)]


def requests(kind, arguments):
    return [Instance(kind, {}, request, number) for number, request in enumerate(arguments)]


def choice_requests(count=6):
    """Each question's choices, in no order, behind one of two sets of shots."""
    texts = [
        (f"{number % 2 + 7} {SHOTS} {question['query']}", f" {choice}")
        for number, question in enumerate(questions(count))
        for choice in question["choices"]
    ]
    random.Random(0).shuffle(texts)
    return texts


def with_calls(evaluate, model):
    """Returns the result, and the number of tokens that each call of the model computed."""
    calls = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].numel())):
        return evaluate(), calls


def assert_same_answers(model, tokenizer, texts, max_length=128, **arguments):
    """Returns `hf`'s answers, and the tokens of each call of `padless` and of `hf`."""
    stock = HFLM(model, tokenizer=tokenizer, max_length=max_length)
    expected, stock_calls = with_calls(lambda: stock.loglikelihood(requests("loglikelihood", texts)), model)
    ours = PadlessLM(model, tokenizer=tokenizer, max_length=max_length, **arguments)
    answers, calls = with_calls(lambda: ours.loglikelihood(requests("loglikelihood", texts)), model)
    assert [logprob for logprob, _ in answers] == pytest.approx([logprob for logprob, _ in expected], rel=1e-5)
    assert [is_greedy for _, is_greedy in answers] == [is_greedy for _, is_greedy in expected]
    return expected, calls, stock_calls


def greedy_requests(model):
    """A greedy continuation, one that leaves it at the end, and one that leaves it at the start."""
    tokens = [5, 6, 7]
    for _ in range(2):
        tokens.append(int(model.eval()(input_ids=torch.tensor([tokens])).logits[0, -1].argmax()))
    first, second = tokens[3:]
    return [("5 6 7", f" {words(ending)}") for ending in ([first, second], [first, second + 1], [first + 1, second])]


def lora_on_the_head():
    config = LoraConfig("CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return get_peft_model(tiny_model("llama"), config)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "lora"])
def test_requests_get_the_answers_of_hf_from_a_fraction_of_its_tokens(numbers, name):
    model = lora_on_the_head() if name == "lora" else tiny_model(name)
    texts = [*greedy_requests(model), *choice_requests(), *choice_requests(1), ("", "8 9")]
    expected, calls, stock_calls = assert_same_answers(model, numbers, texts)
    assert [is_greedy for _, is_greedy in expected[:3]] == [True, False, False]
    assert len(calls) == 1
    assert sum(calls) < sum(stock_calls) / 4


def test_a_call_keeps_within_max_tree_tokens_and_still_shares(numbers):
    _, calls, stock_calls = assert_same_answers(tiny_model("llama"), numbers, choice_requests(12), max_tree_tokens=70)
    assert len(calls) > 2
    assert max(calls) <= 70
    assert sum(calls) < sum(stock_calls) / 3


@pytest.mark.parametrize("size", [0, -1, 2.5, "many"])
def test_a_wrong_max_tree_tokens_is_refused(size):
    with pytest.raises(PadlessError, match="`max_tree_tokens` is a positive whole number"):
        PadlessLM("never-loaded", max_tree_tokens=size)


def test_requests_around_the_last_learned_position_are_cut_as_hf_cuts_them(numbers):
    texts = [(words(range(10, 10 + length)), " 5 6") for length in range(27, 35)]
    assert_same_answers(tiny_model("gpt2", n_positions=32), numbers, texts, max_length=32)


def test_a_model_that_leaks_runs_as_with_hf(numbers, caplog):
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda _, inputs, hidden: hidden + hidden.roll(1, 1))
    _, calls, stock_calls = assert_same_answers(model, numbers, choice_requests(2))
    assert calls == stock_calls
    assert "cannot run on trees" in caplog.text


@pytest.mark.parametrize("batch_size", [3, "auto"])
def test_rolling_log_likelihood_and_generation_are_those_of_hf(tiny, batch_size):
    arguments = {"device": "cpu", "max_length": 16, "batch_size": batch_size, "max_batch_size": 2}
    ours, stock = PadlessLM(tiny, **arguments), HFLM(tiny, **arguments)
    documents = requests("loglikelihood_rolling", [(SHOTS,), ("5 6 7",), ("5 6 8 9",)])
    assert ours.loglikelihood_rolling(documents) == pytest.approx(stock.loglikelihood_rolling(documents), rel=1e-5)
    prompts = requests("generate_until", [(text, {"until": ["499"], "max_gen_toks": 4}) for text in ("5 6", "5 6 7")])
    generated = ours.generate_until(prompts)
    assert generated == stock.generate_until(prompts)
    assert all(generated)


def test_answers_reach_the_harness_cache_as_they_come(numbers):
    model = PadlessLM(tiny_model("llama"), tokenizer=numbers, max_length=128)
    cache, asked = CachingLM(model, "cache/answers.db"), requests("loglikelihood", choice_requests(2))
    answers = model.loglikelihood(asked)
    assert with_calls(lambda: cache.loglikelihood(asked), model.model) == (answers, [])


def test_the_plain_command_finds_the_model_and_logs_the_answers_of_hf(tiny):
    task = {"task": "quiz", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task.update(dataset_kwargs={"data_files": write_rows("quiz.jsonl", questions(6)), "cache_dir": "datasets"})
    task.update(description=f"{SHOTS} ", doc_to_text="query", doc_to_choice="choices", doc_to_target="gold")
    Path("quiz.yaml").write_text(yaml.safe_dump({**task, "metric_list": [{"metric": "acc"}]}))
    command = [Path(sys.executable).with_name("lm_eval"), "--model", "padless", "--model_args", f"pretrained={tiny}"]
    command += ["--tasks", "quiz.yaml", "--device", "cpu", "--output_path", "out", "--log_samples"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    (log,) = Path("out").rglob("samples_quiz_*.jsonl")
    samples = [json.loads(line) for line in log.read_text().splitlines()]
    stock = HFLM(tiny, device="cpu")
    for sample, question in zip(samples, questions(6), strict=True):
        texts = [(f"{SHOTS} {question['query']}", f" {choice}") for choice in question["choices"]]
        expected = [logprob for logprob, _ in stock.loglikelihood(requests("loglikelihood", texts))]
        assert [float(logprob) for logprob, _ in sample["filtered_resps"]] == pytest.approx(expected, rel=1e-5)
        assert sample["acc"] == (expected.index(max(expected)) == question["gold"])


def test_other_programs_import_nothing_for_it():
    code = "import sys; sys.exit('padless' in sys.modules or 'lm_eval' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "lm_eval"]).returncode == 0
