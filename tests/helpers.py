"""Data, tokenizers and loaders for tests. Most rows are numbers, so that a lost token is plain to see."""

import contextlib
import io
import json
import random
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import yaml

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
EOS = 2
VOCABULARY = 512
LOADERS_WITH_WORKERS = []


def real_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not on this machine")
    return str(path)


def sweep(cases, *, always):
    """Returns parameters for a test. `make test` runs the cases in `always`, and `make models` the others."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in always else pytest.mark.sweep)
        for case in cases
    ]


def make_number_tokenizer(size=VOCABULARY, template=None, **special):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": EOS, **{str(number): number for number in range(3, size)}}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", EOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>", **special}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **special
    )


def save_tiny_llama(folder, tokenizer):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), num_key_value_heads=2, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def words(tokens):
    return " ".join(map(str, tokens))


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def pairs(count, longest=12, seed=0):
    """Rows whose first token is 10 for the first, 11 for the second, and so on."""
    draw = random.Random(seed)

    def some():
        return [draw.randrange(3, VOCABULARY) for _ in range(draw.randint(1, longest))]

    return [{"prompt": words([10 + row, *some()]), "response": words(some())} for row in range(count)]


def write_mds(folder, rows, columns, **options):
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for row in rows:
            writer.write(row)
    return str(folder)


@contextlib.contextmanager
def closing_streams():
    """Streaming frees a data set's shared memory only at exit, and each new one opens that of all before it."""
    cleanups = []
    with mock.patch("streaming.base.shared.memory.atexit", mock.Mock(register=cleanups.append)):
        try:
            yield
        finally:
            for cleanup in reversed(cleanups):
                cleanup()


def loader(tokenizer, dataset, batch_size=4, *, kind="finetuning", rank=0, ranks=1, **keys):
    """The loader that one rank of a launch would build. `batch_size` is the global one."""
    import padless

    build = getattr(padless, f"build_{kind}_loader")
    with mock.patch.multiple("composer.utils.dist", get_world_size=lambda: ranks, get_global_rank=lambda: rank):
        spec = build(tokenizer, batch_size // ranks, {"max_seq_len": 64, **dataset}, **keys)
    if keys.get("num_workers"):
        LOADERS_WITH_WORKERS.append(spec.dataloader)
    return spec


def on_ranks(ranks, *arguments, **keys):
    return [loader(*arguments, rank=rank, ranks=ranks, **keys) for rank in range(ranks)]


def sequences(batch, key="input_ids"):
    if not batch["padless"].lengths:
        return []
    if "cu_seq_lens_q" in batch:
        return [batch[key][0, start:end].tolist() for start, end in pairwise(batch["cu_seq_lens_q"].tolist())]
    return [row[mask.bool()].tolist() for row, mask in zip(batch[key], batch["attention_mask"], strict=True)]


def one_epoch(spec, key="input_ids"):
    return [each for batch in spec.dataloader for each in sequences(batch, key)]


def steps(specs):
    """One epoch: each step's sequences over all ranks, sorted."""
    together = zip(*(spec.dataloader for spec in specs), strict=True)
    return [sorted(each for batch in batches for each in sequences(batch)) for batches in together]


def ledger(spec):
    return spec.dataloader.dataset.schedule.dataset.stores()[0].counts


def run_config(model, dataset, *, loader_name="padless_finetuning", **keys):
    """A whole Foundry config."""
    return {
        "seed": 5,
        "max_seq_len": 64,
        "tokenizer": {"name": model},
        "model": {"name": "padless_causal_lm", "pretrained_model_name_or_path": model},
        "train_loader": {"name": loader_name, "dataset": {"max_seq_len": 64, **dataset}},
        "optimizer": {"name": "decoupled_adamw", "lr": 3e-3, "weight_decay": 0.0},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "max_duration": "1ep",
        "global_train_batch_size": 4,
        "device_train_microbatch_size": 2,
        "precision": "fp32",
        "progress_bar": False,
        "log_to_console": False,
        "log_config": False,
        "python_log_level": "warning",
        **keys,
    }


def save_yaml(config, path="run.yaml"):
    Path(path).write_text(yaml.safe_dump(config))
    return str(path)


def command(*arguments, main=None):
    """Runs `padless`, by default Foundry's, and returns its status, output and errors."""
    if main is None:
        from padless_foundry.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(list(map(str, arguments)))
    return status, output.getvalue(), errors.getvalue()


def ask(*arguments, main=None):
    status, output, errors = command(*arguments, "--json", main=main)
    assert status == 0, errors
    return json.loads(output)
