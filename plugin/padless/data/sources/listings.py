"""Listing the versions of a remote folder's files, with the clients and credentials that Streaming uses."""

import base64
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, urlsplit

from padless.data.sources.versions import s3_client, version_in_details

if TYPE_CHECKING:
    from streaming.base.storage.download import CloudDownloader

_Listing = Iterator[tuple[str, object]]  # Each file's path within its bucket or host, and its version.


def list_versions(folder: str, names: Sequence[str]) -> dict[str, str]:
    """Return the versions of those files of a remote folder that exist, by name. Each client has errors of its own."""
    address = urlsplit(folder)
    root = f"{address.path.strip('/')}/".lstrip("/")
    if address.scheme in _BY_PREFIX:
        listed = dict(_BY_PREFIX[address.scheme](address, root + posixpath.commonprefix(list(names))))
    else:
        list_folder = _BY_FOLDER.get(address.scheme, _with_fsspec)
        subfolders = {posixpath.dirname(root + name) for name in names}
        listed = {path.lstrip("/"): version for sub in subfolders for path, version in list_folder(address, sub)}
    return {name: str(listed[root + name]) for name in names if listed.get(root + name) is not None}


def lists_single_files(folder: str) -> bool:
    """Tell whether the store of a remote folder can list one file without listing all."""
    return urlsplit(folder).scheme in _BY_PREFIX


def _downloader(address: SplitResult) -> "CloudDownloader":
    from streaming.base.storage.download import CloudDownloader  # Streaming is optional, and slow to import.

    return CloudDownloader.get(address.geturl())


def _s3(address: SplitResult, prefix: str) -> _Listing:
    for page in s3_client().get_paginator("list_objects_v2").paginate(Bucket=address.netloc, Prefix=prefix):
        for entry in page.get("Contents", ()):
            yield entry["Key"], entry["ETag"]


def _google(address: SplitResult, prefix: str) -> _Listing:
    downloader = _downloader(address)
    downloader._create_gcs_client()
    client = downloader._gcs_client
    if hasattr(client, "get_paginator"):  # With HMAC keys, Streaming speaks S3's protocol.
        for page in client.get_paginator("list_objects").paginate(Bucket=address.netloc, Prefix=prefix):
            yield from ((entry["Key"], entry["ETag"].strip('"')) for entry in page.get("Contents", ()))
        return
    for blob in client.list_blobs(address.netloc, prefix=prefix):
        # That protocol's ETag is the MD5 in hexadecimal, so a run may resume with either kind of credentials.
        yield blob.name, base64.b64decode(blob.md5_hash).hex() if blob.md5_hash else blob.crc32c


def _oracle(address: SplitResult, prefix: str) -> _Listing:
    from oci.pagination import list_call_get_all_results

    downloader = _downloader(address)
    downloader._create_oci_client()
    client = downloader._oci_client
    namespace = client.get_namespace().data
    bucket = address.netloc.removesuffix(f"@{namespace}")
    listing = list_call_get_all_results(client.list_objects, namespace, bucket, prefix=prefix, fields="name,md5")
    return ((entry.name, entry.md5) for entry in listing.data.objects)


def _azure(address: SplitResult, prefix: str) -> _Listing:
    downloader = _downloader(address)
    downloader._create_azure_client()
    container, _, start = prefix.partition("/")
    blobs = downloader._azure_client.get_container_client(container).list_blobs(name_starts_with=start)
    return ((f"{container}/{blob.name}", blob.etag) for blob in blobs)


def _azure_data_lake(address: SplitResult, folder: str) -> _Listing:
    downloader = _downloader(address)
    downloader._create_azure_dl_client()
    paths = downloader._azure_dl_client.get_file_system_client(address.netloc).get_paths(folder, recursive=False)
    return ((path.name, path.etag) for path in paths)


def _databricks(address: SplitResult, folder: str) -> _Listing:
    from databricks.sdk import WorkspaceClient

    if folder.startswith("Volumes/"):
        entries = WorkspaceClient().files.list_directory_contents(f"/{folder}")
        return ((str(entry.path), [entry.file_size, entry.last_modified]) for entry in entries)
    files = WorkspaceClient().dbfs.list(f"dbfs:/{folder}")
    return ((str(file.path).removeprefix("dbfs:"), [file.file_size, file.modification_time]) for file in files)


def _sftp(address: SplitResult, folder: str) -> _Listing:
    downloader = _downloader(address)
    try:
        downloader._create_ssh_client(address)
        for file in downloader._ssh_client.open_sftp().listdir_attr(f"/{folder}"):
            yield posixpath.join(folder, file.filename), [file.st_size, file.st_mtime]
    finally:
        downloader.clean_up()


def _with_fsspec(address: SplitResult, folder: str) -> _Listing:
    import fsspec

    file_system, path = fsspec.core.url_to_fs(address._replace(path=f"/{folder}").geturl())
    for details in file_system.ls(path, detail=True):
        if details["type"] == "file":
            yield posixpath.join(folder, posixpath.basename(details["name"])), version_in_details(details)


_BY_PREFIX: dict[str, Callable[[SplitResult, str], _Listing]] = {
    "s3": _s3,
    "gs": _google,
    "oci": _oracle,
    "azure": _azure,
}
_BY_FOLDER: dict[str, Callable[[SplitResult, str], _Listing]] = {
    "azure-dl": _azure_data_lake,
    "dbfs": _databricks,
    "sftp": _sftp,
}
