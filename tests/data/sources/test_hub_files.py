"""A file of a repository on the Hugging Face hub is fetched once for each version."""

import pytest
from huggingface_hub import HfFileSystem

from padless.data.sources.versions import version_of

pytestmark = pytest.mark.quick


def test_its_version_is_its_blob(monkeypatch):
    details = {"name": "datasets/owner/name/a.jsonl", "size": 5, "type": "file", "blob_id": "abc", "lfs": None}
    monkeypatch.setattr(HfFileSystem, "info", lambda self, path: details)
    first = version_of("hf://datasets/owner/name/a.jsonl")
    assert first is not None
    assert version_of("hf://datasets/owner/name/a.jsonl") == first
    details["blob_id"] = "abd"
    assert version_of("hf://datasets/owner/name/a.jsonl") != first
