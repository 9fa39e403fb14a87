"""A file's version: what changes when it is written again, and can be asked without downloading it."""

import contextlib
import functools
import os
import urllib.request
from collections.abc import Iterable
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from padless.util.disk import stamp

_TIMEOUT = 10


def is_address(name: str) -> bool:
    return "://" in name or name.startswith("dbfs:")


def version_of(name: str) -> str | None:
    """None where it cannot be told."""
    parts = urlsplit(name)
    with contextlib.suppress(Exception):  # Each client has errors of its own. Whoever reads the file reports them.
        if not is_address(name):
            return str(stamp(Path(name).stat()))
        if parts.scheme == "s3":
            return _s3().head_object(Bucket=parts.netloc, Key=parts.path.lstrip("/"))["ETag"]
        if parts.scheme in ("http", "https"):
            return _version_on_the_web(name)
        import fsspec

        file_system, path = fsspec.url_to_fs(name)
        details = file_system.info(path)
        return str([details["size"], details.get("etag") or details["mtime"]])
    return None


def versions_in(folder: str, names: Iterable[str]) -> dict[str, str]:
    """Of those files whose version can be told without a request for each."""
    if not is_address(folder):
        return {name: version for name in names if (version := version_of(os.path.join(folder, name)))}
    parts = urlsplit(folder)
    if parts.scheme == "s3":
        prefix = f"{parts.path}/".lstrip("/")
        with contextlib.suppress(Exception):  # A bucket may allow reading and no listing.
            pages = _s3().get_paginator("list_objects_v2").paginate(Bucket=parts.netloc, Prefix=prefix)
            listed = {each["Key"]: each["ETag"] for page in pages for each in page["Contents"]}
            return {name: listed[prefix + name] for name in names if prefix + name in listed}
    return {}


def _version_on_the_web(address: str) -> str | None:
    with urllib.request.urlopen(urllib.request.Request(address, method="HEAD"), timeout=_TIMEOUT) as response:
        headers = response.headers
    if headers["ETag"]:
        return headers["ETag"]
    # This time counts whole seconds, so a file that was just written may change again without it.
    age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
    return f"{headers['Content-Length']} {headers['Last-Modified']}" if age.total_seconds() >= 1 else None


def _s3() -> Any:
    return _s3_client(os.getpid(), os.environ.get("S3_ENDPOINT_URL"))


@functools.cache
def _s3_client(process: int, endpoint: str | None) -> Any:
    """With the endpoint and credentials that Composer and Streaming use. A client does not survive a fork."""
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=_TIMEOUT, read_timeout=_TIMEOUT, retries={"max_attempts": 0})
    return boto3.Session().client("s3", config=config, endpoint_url=endpoint)
