"""Writes a new folder of pins with whichever padless is imported. README.md says how to run it."""

import argparse
import contextlib
import json
import os
import random
import runpy
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from pins import FORMATS, Job, copy_inputs, files_in, first_epoch, pinned_tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import helpers
import padless
from helpers import ask, closing_streams, run_config, words, write_mds, write_rows

# This template drops the thought, token 9, from earlier replies, so the sequences of a chat branch.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }} 4 {% else %}5 "
    "{% if loop.last %}9 {% endif %}{{ m.content }} </s> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}5 {% endif %}"
)
CHATS = {"path": "chats.jsonl", "chat_template": TEMPLATE, "target_responses": "each", "max_seq_len": 48}
PAIRS = {"path": "pairs.jsonl"}
STREAMS = {"a": {"local": "mds-a", "proportion": 0.7}, "b": {"local": "mds-b", "proportion": 0.3}}


def write_inputs():
    draw = random.Random(0)

    def text(*first, most=8):
        return words([*first, *(draw.randrange(10, 256) for _ in range(draw.randint(1, most)))])

    def rows(first, count):
        return [{"prompt": text(first + row), "response": text()} for row in range(count)]

    def chat(row):
        messages = []
        for _ in range(1 + row % 3):
            messages += [{"role": "user", "content": text(10 + row, most=3)}]
            messages += [{"role": "assistant", "content": text(most=3)}]
        return {"messages": messages}

    columns = {"prompt": "str", "response": "str"}
    for name, first, count in (("a", 10, 26), ("b", 100, 15), ("c", 200, 7)):
        write_rows(f"{name}.jsonl", source_rows := rows(first, count))
        if name != "c":
            write_mds(f"mds-{name}", source_rows, columns, size_limit=700)
    prefixes = [words(range(first, first + 70)) for first in (10, 90, 170)]
    write_rows("prefixes.jsonl", [{"prompt": f"{prefixes[row % 3]} {text()}", "response": text()} for row in range(14)])
    write_rows("chats.jsonl", map(chat, range(14)))
    write_rows("pairs.jsonl", [{"prompt": text(10 + row), "chosen": text(7), "rejected": text(8)} for row in range(14)])
    write_rows("fields.jsonl", [{"q": text(10 + row), "a": text(), "w": 1 + row % 2} for row in range(10)])
    Path("documents.txt").write_text("".join(text(10 + row, most=40) + "\n" * (1 + row % 2) for row in range(14)))
    np.save("tokens.npy", np.array([token for row in range(9) for token in f"{text(10 + row)} 2".split()], np.uint16))

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes))
    for number, weight in enumerate(model.parameters()):
        values = (torch.arange(weight.numel()) ** 2 * 37 + number * 11) % 101
        weight.data = ((values - 50) / 64).view_as(weight)
    model.save_pretrained("model")
    helpers.make_number_tokenizer(256).save_pretrained("model")


def dataset_with(keys):
    return {"max_seq_len": 24, "shuffle": True, **keys}


def sources(key="weight", **amounts):
    return [{"name": name, "path": f"{name}.jsonl", key: amount} for name, amount in amounts.items()]


def launch(keys, steps=3, batch=5, **arguments):
    """A run is a list of launches. Each resumes from the one before, and takes `steps` steps."""
    return {"settings": {"dataset": dataset_with(keys), "global_batch_size": batch, **arguments}, "count": steps}


def changed(keys, steps=2, batch=5):
    return launch({**keys, "on_change": "continue"}, steps, batch)


def runs():
    plain, mix, packed = {"path": "a.jsonl"}, {"sources": sources(a=3, b=1)}, {"packing": True}
    grouped = {"path": "prefixes.jsonl", "group_by_prefix": True, "max_seq_len": 96}
    lazy, stream = {**plain, "lazy": True}, {"local": "mds-a"}
    stages = [
        {"at": at, "weights": {"a": a, "b": b}} for at, a, b in (("2ba", 1, 1), ("400tok", 0, 1), ("0.6dur", 4, 1))
    ]
    finetuning = {
        "prepared": [launch(plain)],
        "prepared, in its second epoch": [launch(plain, 8)],
        "prepared, at the end of an epoch": [launch(plain, 6)],
        "unshuffled": [launch({**plain, "shuffle": False})],
        "drop_last": [launch(plain, drop_last=True)],
        "holdout": [launch({**plain, "holdout": 0.2})],
        "a slice of two files": [launch({"path": ["a.jsonl", "b.jsonl"], "split": "train[10%:80%]"})],
        "packed": [launch({**plain, **packed}, 2)],
        "grouped": [launch(grouped, 1)],
        "grouped and packed": [launch({**grouped, **packed, "max_seq_len": 192}, 1, 3)],
        "chats": [launch(CHATS, 1)],
        "lazy": [launch(lazy)],
        "lazy chats": [launch({**CHATS, "lazy": True}, 1)],
        "stream": [launch(stream)],
        "weighted streams": [launch({"streams": STREAMS})],
        "stratified streams": [launch({"streams": STREAMS, "batching_method": "stratified"}, batch=6)],
        "packed stream": [launch({**stream, **packed}, 2)],
        "packed weighted streams": [launch({"streams": STREAMS, **packed}, 2)],
        "mix": [launch({"sources": sources("repeat", a=1, b=1.5, c=2)})],
        "weighted mix": [launch(mix)],
        "packed weighted mix": [launch({**mix, **packed})],
        "stages": [launch({**mix, "stages": stages}, max_duration="2ep")],
        "skip_steps": [launch({**plain, "skip_steps": [2, 5, 8]})],
        "stages and skip_steps": [launch({**mix, "stages": stages[:2], "skip_steps": [3, 9]}, 4)],
        "another batch size": [launch(plain, 2), changed(plain, batch=3)],
        "another batch size, packed": [launch({**plain, **packed}, 1), changed({**plain, **packed}, batch=3)],
        "another batch size, grouped": [launch(grouped, 1), changed(grouped, 1, batch=3)],
        "another batch size, lazy": [launch(lazy, 2), changed(lazy, batch=3)],
        "another batch size, streams": [launch({"streams": STREAMS}, 2), changed({"streams": STREAMS}, batch=7)],
        "another weight": [launch(mix), changed({"sources": sources(a=1, b=2)})],
        "an added source": [launch(mix), changed({"sources": sources(a=3, b=1, c=1)})],
        "a source added to a single file": [launch(plain), changed({"sources": sources("repeat", a=1, c=1)})],
        "a removed source": [launch(mix), changed({"sources": sources(b=1, c=1)}, batch=4)],
        "a source that returns": [launch(mix), changed({"sources": sources(b=1, c=1)}), changed(mix, batch=7)],
    }
    text = {
        "documents": [launch({"path": "documents.txt", **packed}, 1)],
        "lazy documents": [launch({"path": "documents.txt", "lazy": True}, 1)],
        "token array": [launch({"path": "tokens.npy"}, 1)],
    }
    preference = {
        "pairs": [launch(PAIRS, 1)],
        "packed pairs": [launch({**PAIRS, **packed, "max_seq_len": 40}, 1, 3)],
        "lazy pairs": [launch({**PAIRS, "lazy": True}, 1)],
    }
    return {"finetuning": finetuning, "text": text, "preference": preference}


def write_pin(path, pins):
    """Each entry takes one line."""
    lines = [f"{json.dumps(name)}: {json.dumps(pin)}" for name, pin in pins.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def archive(path, files):
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as output:
        for file in sorted(files):
            output.write(file)


def cached(*folders):
    return [f"cache/{name}" for name in files_in("cache") if name.startswith(folders)]


def write_states(folder):
    pins = {}
    for kind, launches_by_name in runs().items():
        for name, launches in launches_by_name.items():
            state = None
            with closing_streams():
                for pin in launches:
                    job = Job(kind, pin["settings"], 3, state)
                    pin["steps"] = job.take(pin.pop("count"))
                    pin["state"] = state = job.state()
                following = Job(kind, launches[-1]["settings"], 1, state).to_end_of_next_epoch()
                on_3_ranks = Job(kind, launches[-1]["settings"], 3, state).to_end_of_next_epoch()
            pins[name] = {"kind": kind, "launches": launches, "following": {1: following, 3: on_3_ranks}}
    write_pin(folder / "states.json", pins)


def write_caches(folder, *, has_later_keys):
    fields = {"path": "fields.jsonl", "prompt_template": "{q} 4", "response_template": "{a}"}
    datasets = {
        "finetuning": ("finetuning", {"path": "a.jsonl"}),
        "templates": ("finetuning", {**fields, "target_prompts": "all", "overlong": "drop", "max_seq_len": 14}),
        "renamed fields": (
            "finetuning",
            {"path": "fields.jsonl", "preprocessing_fn": {"prompt": "q", "response": "a"}},
        ),
        "text": ("text", {"path": "documents.txt"}),
        "token array": ("text", {"path": "tokens.npy"}),
        "lengths of a stream": ("finetuning", {"local": "mds-a", "packing": True}),
        "line index": ("finetuning", {"path": "a.jsonl", "lazy": True}),
        "line index of text": ("text", {"path": "documents.txt", "lazy": True}),
    }
    if has_later_keys:
        datasets["preference"] = ("preference", PAIRS)
        datasets["chats"] = ("finetuning", CHATS)
        datasets["weights and holdout"] = ("finetuning", {**fields, "weight_field": "w", "holdout": 0.2})
        datasets["slice"] = ("finetuning", {"path": "a.jsonl", "split": "train[:50%]"})
    pins = {}
    for name, (kind, keys) in datasets.items():
        before = set(cached("stores", "lines"))
        with closing_streams():
            steps = first_epoch(kind, dataset_with(keys))
        made = {"/".join(file.split("/")[1:3]) for file in set(cached("stores", "lines")) - before}
        pins[name] = {"kind": kind, "dataset": dataset_with(keys), "names": sorted(made), "steps": steps}
    archive(folder / "cache.zip", cached("stores", "lines"))
    write_pin(folder / "cache.json", pins)


def write_reference(folder):
    model = padless.FlatDPO(AutoModelForCausalLM.from_pretrained("model"))
    steps = padless.Steps("preference", pinned_tokenizer(), dataset_with(PAIRS), global_batch_size=5, seed=17)
    model.compute_reference(steps)
    archive(folder / "reference.zip", cached("references"))
    write_pin(folder / "reference.json", {"dataset": dataset_with(PAIRS), "state": steps.state_dict()})


def write_trainings(folder):
    from llmfoundry.command_utils.train import train as foundry_train
    from omegaconf import OmegaConf

    from runs import Record, train_plain

    # The logger is registered here, since `code_paths` would put this checkout's path into the order file.
    runpy.run_path(str(helpers.ROOT / "tests" / "recorder.py"))

    def train(config, name):
        foundry_train(OmegaConf.create({**config, "loggers": {"recorder": {"folder": name}}})).close()
        return Record(name)

    def config_for(keys, **more):
        saving = {"save_folder": "saved", "save_interval": "2ba", "run_name": "run", "save_overwrite": True}
        callbacks = {"padless_monitor": {"keep_losses": True}}
        dataset = dataset_with(keys)
        return run_config("model", dataset, max_seq_len=24, max_duration="2ep", callbacks=callbacks, **saving, **more)

    mix = config_for({"sources": sources(a=3, b=1)})
    changed_mix = config_for({"sources": sources(b=1, c=1), "on_change": "continue", "skip_steps": [6]})
    changed_mix.update(global_train_batch_size=6, load_path="saved/ep0-ba2-rank0.pt")
    dpo = config_for(PAIRS, loader_name="padless_preference")
    dpo["model"]["name"] = "padless_dpo"
    trainings = {
        "changed-mix": (train, [mix, changed_mix], "saved/ep0-ba4-rank0.pt"),
        "streams": (train, [config_for({"streams": STREAMS}, global_train_batch_size=8)], "saved/ep0-ba4-rank0.pt"),
        "dpo": (train_plain, [dpo], "saved/ep0-ba2-rank0.pt"),
    }
    pins = {}
    for name, (trainer, configs, checkpoint) in trainings.items():
        with scratch_folder(), closing_streams():
            for number, config in enumerate(configs):
                record = trainer(config, f"record{number}")
            order = str(max(Path("saved").glob("padless-order-*.yaml"), key=os.path.getmtime))
            losses = Path("saved/padless-losses").iterdir()
            archive(folder / f"{name}.zip", [checkpoint, order, *map(str, losses), *cached("references")])
            questions = [["show", order, "--step", step] for step in (1, 3, max(record.steps))]
            questions += [["find", order, "--text", "12 "], ["losses", order, "--rows", 12]]
            pins[name] = {
                "trainer": trainer.__name__,
                "config": {**configs[-1], "load_path": checkpoint},
                "steps": record.steps,
                "losses": record.metric("loss/train/total"),
                "totals": record.totals,
                "answers": [[question, ask(*question)] for question in questions],
            }
    write_pin(folder / "trainings.json", pins)


@contextlib.contextmanager
def scratch_folder():
    """Works in an empty folder, with the inputs and an empty cache."""
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["PADLESS_CACHE"] = str(Path("cache").resolve())
        try:
            if not (FORMATS / "inputs").exists():
                write_inputs()
                shutil.copytree(".", FORMATS / "inputs")
            copy_inputs()
            yield
        finally:
            os.chdir(before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="The commit of the padless that is imported. It names the new folder.")
    folder = FORMATS / parser.parse_args().commit
    folder.mkdir()
    has_steps = hasattr(padless, "Steps")  # Release 0.1 has none, and only its caches are pinned here.
    with scratch_folder():
        write_caches(folder, has_later_keys=has_steps)
    if has_steps:
        for write in (write_states, write_reference, write_trainings):
            with scratch_folder():
                write(folder)


if __name__ == "__main__":
    main()
