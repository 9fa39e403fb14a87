"""Every store's own versions of shards without hashes. The clients are real, or have the real ones' signatures."""

import base64
import contextlib
import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import pytest
from streaming.base.storage import download

from helpers import loader, write_mds
from padless import PadlessError


def publish(odd):
    """Writes sets with the same index, which differ in one row of a middle shard."""
    shutil.rmtree("remote", ignore_errors=True)
    rows = [{"prompt": str(100 + row), "response": str(odd if row == 20 else 11)} for row in range(40)]
    write_mds("remote", rows, {"prompt": "str", "response": "str"}, size_limit=400)


def files(prefix=""):
    """Maps the path of each file in its bucket to its MD5."""
    hashed = {f"data/{path.name}": hashlib.md5(path.read_bytes()) for path in sorted(Path("remote").iterdir())}
    return {name: md5 for name, md5 in hashed.items() if name.startswith(prefix)}


def as_number(md5):
    return int(md5.hexdigest()[:8], 16)


class Listings(http.server.BaseHTTPRequestHandler):
    """Lists the files in Google's JSON or in Azure's XML."""

    def do_GET(self):
        address = urlsplit(self.path)
        listed = files(parse_qs(address.query)["prefix"][0]).items()
        if address.path == "/storage/v1/b/bucket/o":
            items = [{"name": name, "md5Hash": base64.b64encode(md5.digest()).decode()} for name, md5 in listed]
            kind, body = "application/json", json.dumps({"items": items})
        else:
            blobs = "".join(
                f"<Blob><Name>{name}</Name><Properties><Etag>{md5.hexdigest()}</Etag>"
                "<BlobType>BlockBlob</BlobType></Properties></Blob>"
                for name, md5 in listed
            )
            kind, body = "application/xml", f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>"
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def endpoint():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Listings) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def with_client(downloader, name, client):
    return mock.patch.object(downloader, f"_create{name}", lambda self, *address: setattr(self, name, client))


def google(endpoint):
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.storage import Client

    client = Client("project", AnonymousCredentials(), client_options={"api_endpoint": endpoint})
    return "gs://bucket/data", with_client(download.GCSDownloader, "_gcs_client", client)


def azure(endpoint):
    from azure.storage.blob import BlobServiceClient

    client = BlobServiceClient(f"{endpoint}/account")
    return "azure://account/container/data", with_client(download.AzureDownloader, "_azure_client", client)


def data_lake(endpoint):
    from azure.storage.filedatalake import DataLakeServiceClient, FileSystemClient, PathProperties

    client, file_system = (
        mock.create_autospec(kind, instance=True) for kind in (DataLakeServiceClient, FileSystemClient)
    )
    client.get_file_system_client.return_value = file_system
    file_system.get_paths.side_effect = lambda path, recursive: [
        PathProperties(name=name, etag=md5.hexdigest()) for name, md5 in files(path).items()
    ]
    return "azure-dl://system/data", with_client(download.AzureDataLakeDownloader, "_azure_dl_client", client)


def oracle(endpoint):
    from oci.object_storage import ObjectStorageClient, models
    from oci.response import Response

    def list_objects(namespace, bucket, prefix, fields):
        objects = [models.ObjectSummary(name=name, md5=md5.hexdigest()) for name, md5 in files(prefix).items()]
        return Response(200, {}, models.ListObjects(objects=objects * (bucket == "bucket"), prefixes=[]), None)

    client = mock.create_autospec(ObjectStorageClient, instance=True)
    client.get_namespace.return_value, client.list_objects = SimpleNamespace(data="space"), list_objects
    return "oci://bucket@space/data", with_client(download.OCIDownloader, "_oci_client", client)


def volumes(endpoint):
    from databricks.sdk.service.files import DirectoryEntry, FilesAPI

    client = SimpleNamespace(files=mock.create_autospec(FilesAPI, instance=True))
    client.files.list_directory_contents.side_effect = lambda folder: [
        DirectoryEntry(path=f"{folder}/{Path(name).name}", file_size=1, last_modified=as_number(md5))
        for name, md5 in files().items()
    ]
    return "dbfs:/Volumes/catalog/data", mock.patch("databricks.sdk.WorkspaceClient", lambda: client)


def sftp(endpoint):
    from paramiko import SFTPClient, SSHClient

    client, session = (mock.create_autospec(kind, instance=True) for kind in (SSHClient, SFTPClient))
    client.open_sftp.return_value = session
    session.listdir_attr.side_effect = lambda folder: [
        SimpleNamespace(filename=Path(name).name, st_size=1, st_mtime=as_number(md5))
        for name, md5 in files(folder[1:]).items()
    ]
    return "sftp://127.0.0.1/data", with_client(download.SFTPDownloader, "_ssh_client", client)


@contextlib.contextmanager
def local_downloads():
    def copy(self, remote, local, timeout=None):
        Path(local).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("remote", Path(remote).name), local)

    with mock.patch.object(download.CloudDownloader, "download", copy):
        yield


@pytest.mark.parametrize("store", [google, azure, data_lake, oracle, volumes, sftp])
def test_a_change_in_a_middle_shard_refuses_a_resume(numbers, endpoint, store, caplog):
    address, client = store(endpoint)
    with client, local_downloads():
        publish(50)
        state = loader(numbers, {"remote": address}).dataloader.dataset.state_dict()
        loader(numbers, {"remote": address, "local": "same"}).dataloader.dataset.load_state_dict(state)
        publish(60)
        with pytest.raises(PadlessError, match=f"data of {address}: was"):
            loader(numbers, {"remote": address, "local": "other"}).dataloader.dataset.load_state_dict(state)
    assert "cannot be listed" not in caplog.text


def test_a_store_that_may_not_be_listed_is_read_with_a_warning(numbers, caplog):
    publish(50)
    with (
        mock.patch.object(download.GCSDownloader, "_create_gcs_client", side_effect=PermissionError),
        local_downloads(),
    ):
        assert len(loader(numbers, {"remote": "gs://bucket/data"}).dataloader) == 10
    assert "a resume compares only the first" in caplog.text
