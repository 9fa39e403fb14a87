"""How often a downloaded file is read."""

from pathlib import Path

from padless.data.sources import downloads
from padless.util import disk


def test_a_download_is_hashed_once(monkeypatch):
    hashed, digest_file = [], disk.digest_file
    monkeypatch.setattr(disk, "digest_file", lambda path, head: hashed.append(path) or digest_file(path, head))
    monkeypatch.setattr(downloads, "version_of", lambda address: "1")
    monkeypatch.setattr(downloads, "_fetch", lambda address, path: path.write_bytes(b"3 4\n" * (1 << 19)))
    cache = Path("cache")
    copy = downloads.download("memory://a.txt", cache)
    assert downloads.download("memory://a.txt", cache) == copy
    assert disk.digest_files([copy], cache) == disk.digest([digest_file(copy)])
    assert len(hashed) == 1
