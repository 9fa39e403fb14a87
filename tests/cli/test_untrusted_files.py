"""No command runs a checkpoint's code or, unless it is told to, a model's. None logs a secret."""

import functools
import http.server
import json
import logging
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed import checkpoint

import padless
from helpers import command, pairs, run_config, save_yaml, write_rows
from padless.__main__ import main
from padless.cli.checkpoints import loader_state_in
from padless.cli.model import load_model
from padless.cli.tokenizer import load_tokenizer
from padless.config.model import parse_model
from padless.util.errors import PadlessError

MARKER = Path("marker")


class MakesMarker:
    def __reduce__(self):
        return open, (str(MARKER.absolute()), "w")


def run(*arguments):
    return command(*arguments, main=main)


@pytest.fixture
def state(numbers):
    write_rows(Path("rows.jsonl"), pairs(8))
    return padless.Steps(
        "finetuning", numbers, {"path": "rows.jsonl", "max_seq_len": 64}, global_batch_size=4
    ).state_dict()


def test_a_whole_checkpoint_is_read_without_its_code(state, tmp_path):
    from padless.model.unpickling import load_checkpoint

    plain = {"array": np.arange(3), "scalar": np.float32(2), "weight": torch.ones(2).bfloat16(), "set": {b"a"}}
    torch.save({"other": MakesMarker(), "objects": np.array([None]), "data": state, **plain}, "saved.pt")
    assert loader_state_in("saved.pt", tmp_path) == state
    content = load_checkpoint("saved.pt")
    assert repr({key: content[key] for key in plain}) == repr(plain)
    assert not MARKER.exists()


def test_ranks_can_exchange_tensors_while_a_checkpoint_loads():
    from padless.model.unpickling import without_pickled_code

    with without_pickled_code(skips_unknown=False):
        assert pickle.loads(pickle.dumps(torch.arange(3))).tolist() == [0, 1, 2]


def test_a_bare_pickle_is_refused(tmp_path):
    Path("saved.pt").write_bytes(pickle.dumps(MakesMarker()))
    with pytest.raises(PadlessError, match="not an archive"):
        loader_state_in("saved.pt", tmp_path)
    assert not MARKER.exists()


def test_a_sharded_checkpoint_is_read_without_its_code(state, tmp_path):
    checkpoint.save({"data": {**state, "other": MakesMarker()}}, checkpoint_id="saved", no_dist=True)
    metadata = pickle.loads(Path("saved/.metadata").read_bytes())
    metadata.other = MakesMarker()
    Path("saved/.metadata").write_bytes(pickle.dumps(metadata))
    assert loader_state_in("saved", tmp_path).items() >= state.items()
    assert not MARKER.exists()


def test_train_and_evaluate_run_no_code_of_a_checkpoint(tiny):
    pytest.importorskip("composer")
    write_rows(Path("rows.jsonl"), pairs(8))
    evaluation = {"dataset": {"path": "rows.jsonl"}, "max_new_tokens": 1, "output_dir": "predictions"}
    config = run_config(tiny, {"path": "rows.jsonl"})
    assert run("train", save_yaml(config), "save_folder=saved")[0] == 0
    assert run("train", "run.yaml", "load_path=saved/latest-rank0.pt", "max_duration=2ep")[0] == 0
    torch.save({**torch.load("saved/latest-rank0.pt", weights_only=False), "other": MakesMarker()}, "changed.pt")
    status, _, errors = run("train", "run.yaml", "load_path=changed.pt", "max_duration=2ep")
    assert status == 1 and "io.open" in errors and "code_paths" in errors
    assert run("train", "run.yaml", "load_path=changed.pt", "load_weights_only=true")[0] == 0
    save_yaml({**config, "callbacks": {"padless_generation_eval": evaluation}})
    status, _, errors = run("evaluate", "run.yaml", "--checkpoint", "changed.pt")
    assert status == 0, errors
    assert not MARKER.exists()


@pytest.fixture
def custom(tiny):
    """A model whose config and tokenizer are classes in its own folder."""
    folder = Path(shutil.copytree(tiny, "custom"))
    (folder / "own.py").write_text(
        "import transformers\n"
        "open('marker', 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    changes = {
        "config.json": {"model_type": "own", "auto_map": classes},
        "tokenizer_config.json": {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps({**json.loads((folder / name).read_text()), **change}))
    return str(folder)


def test_remote_code_needs_its_key(custom, monkeypatch, tmp_path):
    from padless.model.remote_code import hub_options_for

    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    keys = {"name": "padless_dpo", "pretrained_model_name_or_path": custom}
    with pytest.raises(PadlessError, match=r"`model\.trust_remote_code: true`"):
        load_model(parse_model(keys))
    with pytest.raises(PadlessError, match=r"`tokenizer\.kwargs\.trust_remote_code: true`"):
        load_tokenizer(custom, {})
    assert not MARKER.exists()
    model = load_model(parse_model({**keys, "trust_remote_code": True}))
    assert hub_options_for("another", model) == {"trust_remote_code": True, "token": None}


def test_foundrys_models_need_the_key_too(custom, numbers):
    pytest.importorskip("llmfoundry")
    from padless_foundry.causal_lm import PadlessCausalLM

    with pytest.raises(PadlessError, match=r"`model\.trust_remote_code: true`"):
        PadlessCausalLM(numbers, custom)
    assert not MARKER.exists()


@pytest.mark.parametrize("host", ["composer", "llmfoundry"])
def test_a_run_logs_and_saves_no_secret(tiny, host, tmp_path, capsys, caplog):
    pytest.importorskip(host)
    write_rows(Path("rows.jsonl"), pairs(8))
    caplog.set_level(logging.DEBUG, "urllib3")
    handler = type("Quiet", (http.server.SimpleHTTPRequestHandler,), {"log_message": lambda *arguments: None})
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        dataset = {"path": f"http://me:DUMMY@127.0.0.1:{server.server_port}/rows.jsonl?sig=DUMMY"}
        callbacks = {
            "padless_monitor": {"keep_losses": True},
            "padless_generation_eval": {"dataset": dataset, "max_new_tokens": 1, "output_dir": "saved"},
        }
        config = run_config(tiny, dataset, callbacks=callbacks, save_folder="saved", eval_interval="1ep")
        config.update(log_config=True, log_to_console=True, tokenizer={"name": tiny, "kwargs": {"token": "DUMMY"}})
        if host == "composer":
            status, *printed = run("train", save_yaml(config))
            assert status == 0, printed
        else:
            from llmfoundry.command_utils import train
            from omegaconf import OmegaConf

            train(OmegaConf.create({**config, "device_eval_batch_size": 2})).close()
            printed = capsys.readouterr()
        server.shutdown()
    assert "rows.jsonl" in "".join(printed) and "DUMMY" not in "".join(printed) + caplog.text
    assert not [path for path in Path("saved").rglob("*") if path.is_file() and b"DUMMY" in path.read_bytes()]
    status, output, errors = run("show", next(Path("saved").glob("padless-order-*")), "--step", 1)
    assert status == 0 and "rows.jsonl" in output, errors
