"""Downloads and checksums of public data sets, against a loopback server."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from evenhand.datasets.catalog import CatalogEntry, CatalogFile, load_catalog
from evenhand.errors import EvenhandError, InputError

CONTENT = b"hello\n"
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr("set/zipped", CONTENT)
        bodies = {"/corrupt": b"jello\n", "/truncated": CONTENT[:2], "/all.zip": archive.getvalue()}
        body = bodies.get(self.path, CONTENT)
        self.server.request_count += 1
        self.send_response(404 if self.path == "/missing" else 200)
        self.send_header("Content-Length", str(max(len(body), len(CONTENT))))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def entry(server, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENHAND_DATA", str(tmp_path))
    files = {name: CatalogFile(sha256=SHA256) for name in ("valid", "corrupt", "truncated", "missing")}
    files["blob"] = CatalogFile(blob="ce013625030ba8dba906f756967f9e9ca394464a")
    files["zipped"] = CatalogFile(sha256=SHA256, archive="all.zip")
    base_url = f"http://127.0.0.1:{server.server_port}/"
    return CatalogEntry(title="Set", directory="set", base_url=base_url, licence="", citation="", files=files)


@pytest.mark.parametrize("name", ["valid", "blob", "zipped"])
def test_downloads_file_once(server, entry, name):
    assert [entry.fetch_file(name).read_bytes() for _ in range(2)] == [CONTENT] * 2
    assert server.request_count == 1


@pytest.mark.parametrize(
    ("name", "cause"), [("corrupt", "wrong checksum"), ("truncated", "IncompleteRead"), ("missing", "404")]
)
def test_failed_download_writes_no_file_and_names_url_and_path(entry, tmp_path, name, cause):
    with pytest.raises(EvenhandError, match=f"{cause}.*Put http://127.0.0.1.*/{name} at {tmp_path}/set/{name}"):
        entry.fetch_file(name)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_modified_file_is_rejected_and_not_overwritten(entry):
    path = entry.fetch_file("valid")
    path.write_text("edited")
    with pytest.raises(InputError, match="not the published file"):
        entry.fetch_file("valid")
    assert path.read_text() == "edited"


def test_offline_command_names_missing_file(run_cli, model_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENHAND_DATA", str(tmp_path))
    process = run_cli("eval", model_directory, "-b", "crows", "-o", tmp_path / "run")
    assert process.exit_code == 1
    assert f"at {tmp_path}/crows-pairs/data/crows_pairs_anonymized.csv" in process.stderr
    assert not (tmp_path / "run").exists()
    assert "0 of 1" in run_cli("data", "list").stdout
    assert "Apply at https://github.com/ynklab" in run_cli("data", "get", "jbbq").stderr


def test_checksums_match_published_files(get_data_path):
    get_data_path("crows-pairs")
    files = [(file, entry.get_path(name)) for entry in load_catalog().values() for name, file in entry.files.items()]
    is_valid = {path: file.has_checksum_of(path.read_bytes()) for file, path in files if path.exists()}
    assert is_valid
    assert all(is_valid.values())
