"""Finds a file's version: a string that changes when the file is written again, and needs no download."""

import contextlib
import functools
import os
import urllib.request
from collections.abc import Iterable
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from padless.util.disk import stamp

if TYPE_CHECKING:
    from botocore.client import BaseClient

_TIMEOUT_SECONDS = 10


def is_address(name: str) -> bool:
    """Return whether a name is that of a remote file or folder, and not a local path."""
    return "://" in name or name.startswith("dbfs:")


def version_of(name: str) -> str | None:
    """Return the version of a local or remote file, or None if it cannot be told."""
    parts = urlsplit(name)
    with contextlib.suppress(Exception):  # Each client has errors of its own. Whoever reads the file reports them.
        if not is_address(name):
            return str(stamp(Path(name).stat()))
        if parts.scheme == "s3":
            return _s3().head_object(Bucket=parts.netloc, Key=parts.path.lstrip("/"))["ETag"]
        if parts.scheme in ("http", "https"):
            return _version_on_the_web(name)
        import fsspec

        file_system, path = fsspec.core.url_to_fs(name)
        details = file_system.info(path)
        # A file of a repository on the Hugging Face hub has only a `blob_id`.
        return str([details["size"], details.get("etag") or details.get("blob_id") or details["mtime"]])
    return None


def versions_in(folder: str, names: Iterable[str]) -> dict[str, str]:
    """Return the versions of files in a folder, by name. Those that would take a request each are left out."""
    versions = {}
    if not is_address(folder):
        for name in names:
            if version := version_of(os.path.join(folder, name)):
                versions[name] = version
        return versions
    parts = urlsplit(folder)
    if parts.scheme == "s3":
        prefix = f"{parts.path}/".lstrip("/")
        with contextlib.suppress(Exception):  # A bucket may allow reading and no listing.
            etags = _list_etags(parts.netloc, prefix)
            return {name: etags[prefix + name] for name in names if prefix + name in etags}
    return {}


def _list_etags(bucket: str, prefix: str) -> dict[str, str]:
    etags = {}
    for page in _s3().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for entry in page["Contents"]:
            etags[entry["Key"]] = entry["ETag"]
    return etags


def _version_on_the_web(address: str) -> str | None:
    with urllib.request.urlopen(urllib.request.Request(address, method="HEAD"), timeout=_TIMEOUT_SECONDS) as response:
        headers = response.headers
    if headers["ETag"]:
        return headers["ETag"]
    # `Last-Modified` counts whole seconds, so a file that was just written may change again without it.
    age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
    if age.total_seconds() < 1:
        return None
    return f"{headers['Content-Length']} {headers['Last-Modified']}"


def _s3() -> "BaseClient":
    return _s3_client(os.getpid(), os.environ.get("S3_ENDPOINT_URL"))


@functools.cache
def _s3_client(process_id: int, endpoint: str | None) -> "BaseClient":
    """Make a client with the endpoint and credentials that Composer and Streaming use.

    A client does not survive a fork, so `process_id` is part of the cache's key.
    """
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=_TIMEOUT_SECONDS, read_timeout=_TIMEOUT_SECONDS, retries={"max_attempts": 0})
    return boto3.Session().client("s3", config=config, endpoint_url=endpoint)
