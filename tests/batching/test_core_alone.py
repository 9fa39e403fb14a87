"""What changes where Composer, Foundry and Streaming are not installed."""

import functools
import http.server
import threading

import pytest

import padless
from helpers import pairs, sequences, write_rows
from padless.util.extensions import is_installed

pytestmark = pytest.mark.skipif(is_installed("composer"), reason="for the environment with padless-core alone")


def test_what_needs_an_extra_names_it(numbers):
    assert not any(map(is_installed, ("llmfoundry", "streaming")))
    with pytest.raises(ImportError, match="extra `composer`"):
        padless.CausalLM  # noqa: B018
    with pytest.raises(padless.PadlessError, match="extra `streaming`"):
        padless.Steps("text", numbers, {"local": "mds", "max_seq_len": 8}, global_batch_size=1)


def test_an_address_is_read_through_fsspec(numbers, tmp_path):
    write_rows("a.jsonl", pairs(3))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        dataset = {"path": f"http://127.0.0.1:{server.server_port}/a.jsonl", "max_seq_len": 64}
        ((batch,),) = padless.Steps("finetuning", numbers, dataset, global_batch_size=3)
        server.shutdown()
    assert [tokens[0] for tokens in sequences(batch)] == [10, 11, 12]
