"""Finds a file's version: a string that changes when the file is written again, and needs no download."""

import contextlib
import functools
import os
import urllib.request
from collections.abc import Mapping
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
            return s3_client().head_object(Bucket=parts.netloc, Key=parts.path.lstrip("/"))["ETag"]
        if parts.scheme in ("http", "https"):
            return _version_on_the_web(name)
        import fsspec

        file_system, path = fsspec.core.url_to_fs(name)
        return version_in_details(file_system.info(path))
    return None


def version_in_details(details: Mapping[str, object]) -> str:
    """Return a file's version from what fsspec says of it."""
    # A file of a repository on the Hugging Face hub has only a `blob_id`.
    return str([details["size"], details.get("etag") or details.get("blob_id") or details["mtime"]])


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


def s3_client() -> "BaseClient":
    """Return this process's client of S3."""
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
