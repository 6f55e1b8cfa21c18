import gzip
import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from seqrec.data.reading import read_interactions
from seqrec.data.reading.datasets import DATASETS, SHA256
from seqrec.errors import SeqrecError

LOGS = {
    "ml-100k": "1\t5\t3\t900000002\n1\t4\t1\t900000001\n",
    "ml-1m": "1::5::3::900000002\n1::4::1::900000001\n",
    "ml-20m": "userId,movieId,rating,timestamp\n1,5,3.5,900000002\n1,4,1.0,900000001\n",
    "amazon-beauty": '{"reviewerID": "1", "asin": "5", "unixReviewTime": 2}\n'
    '{"reviewerID": "1", "asin": "4", "unixReviewTime": 1}\n',
}


def pack_dataset(name):
    if DATASETS[name][1] is None:
        return gzip.compress(LOGS[name].encode())
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(DATASETS[name][1], LOGS[name])
    return content.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.path not in self.server.files:
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.files[self.path])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Point every data set at a server on this machine, and the cache at an empty directory."""
    monkeypatch.setenv("SEQREC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {f"/{name}": pack_dataset(name) for name in DATASETS}
        server.requests = 0
        for name, (_, archive_path) in list(DATASETS.items()):
            monkeypatch.setitem(DATASETS, name, (f"http://127.0.0.1:{server.server_port}/{name}", archive_path))
            monkeypatch.setitem(SHA256, name, hashlib.sha256(server.files[f"/{name}"]).hexdigest())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", LOGS)
def test_dataset_is_downloaded_once(server, name):
    assert read_interactions(name).histories() == {"1": ["4", "5"]}
    assert read_interactions(name.upper()).histories() == {"1": ["4", "5"]}
    assert server.requests == 1


def test_damaged_cache_is_replaced(server, tmp_path):
    read_interactions("ml-1m")
    (tmp_path / "cache" / "ml-1m").write_bytes(b"damaged")
    assert read_interactions("ml-1m").num_events == 2
    assert server.requests == 2


def test_failed_download_leaves_no_file(server, tmp_path):
    server.files["/ml-1m"] = server.files["/ml-1m"][:-5]
    with pytest.raises(SeqrecError, match="does not match the known hash"):
        read_interactions("ml-1m")
    del server.files["/ml-1m"]
    with pytest.raises(SeqrecError, match=r"Cannot download .*ml-1m: 404.*put that file at"):
        read_interactions("ml-1m")
    assert list((tmp_path / "cache").iterdir()) == []


def test_local_file_overrides_dataset_name(server, tmp_path):
    (tmp_path / "ml-1m").write_text("8 9\n")
    assert read_interactions("ml-1m").histories() == {"8": ["9"]}
    assert server.requests == 0


def test_dataset_name_overrides_directory(tmp_path):
    (tmp_path / "ml-1m").mkdir()
    (tmp_path / "ml-1m" / "pairs").write_text("8 9\n")
    assert [list(read_interactions(source).histories()) for source in ("ml-1m", "./ml-1m")] == [["1"], ["8"]]
