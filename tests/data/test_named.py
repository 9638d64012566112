import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tzoo.core.errors import TzooError
from tzoo.data import named

PLAY = b"".join(b"To be, or not to be%d\n" % n for n in range(10))


@pytest.fixture
def server(tmp_path, write, monkeypatch):
    """Serves a stand-in for Shakespeare; yields the list of requests."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    served = write("served/input.txt", PLAY).parent
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=served)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}/input.txt"
        monkeypatch.setattr(named, "SHAKESPEARE_URL", url)
        monkeypatch.setattr(named, "SHAKESPEARE_SHA256", hashlib.sha256(PLAY).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TZOO_DATA", str(tmp_path / "data"))
        monkeypatch.setenv("TZOO_CACHE", str(tmp_path / "cache"))
        yield requests
        http.shutdown()


def test_a_named_set_is_downloaded_once(prepare, server):
    for _ in range(2):
        assert prepare("shakespeare", "text").counts["train/tokens"] == 189
    assert server == ["/input.txt"]


def test_a_download_with_the_wrong_checksum_is_not_kept(prepare, server, write, tmp_path):
    write("served/input.txt", b"something else")
    with pytest.raises(TzooError, match=r"checksum is wrong.*TZOO_DATA"):
        prepare("shakespeare", "text")
    assert not list((tmp_path / "cache").rglob("input.txt"))


def test_a_failed_download_says_where_to_put_the_file(prepare, server, tmp_path):
    (tmp_path / "served/input.txt").unlink()
    with pytest.raises(TzooError, match=r"shakespeare/input\.txt in a folder"):
        prepare("shakespeare", "text")


def test_a_local_copy_is_used_and_checked(prepare, server, write):
    write("data/shakespeare/input.txt", PLAY)
    assert prepare("shakespeare", "text").counts["val/tokens"] == 21
    write("data/shakespeare/input.txt", b"something else")
    with pytest.raises(TzooError, match="is not the published file"):
        prepare("shakespeare", "text")
    assert not server


def test_python_docs_need_no_files_and_hardly_leak(prepare):
    counts = prepare("python_docs", "text").counts
    assert counts["train/tokens"] > 250_000 and counts["val/in_train"] < 20


def test_shakespeare_has_the_usual_split(prepare, public_data):
    counts = prepare("shakespeare", "text").counts
    assert (counts["train/tokens"], counts["val/tokens"]) == (1_003_854, 111_540)


@pytest.mark.parametrize("options", [{"source": "fr"}, {"tokenized": True}])
def test_multi30k_has_the_published_sizes(public_data, options):
    splits = named.Multi30k(**options).examples("pairs")
    assert [len(rows) for rows in splits.values()] == [29_000, 1014, 1000]
    assert splits["val"][0].answer.islower() == ("tokenized" in options)


def test_sst2_tests_on_the_development_set(public_data):
    splits = named.Sst2().examples("classes")
    assert [len(rows) for rows in splits.values()] == [6228, 692, 872]
    assert {row.answer for row in splits["test"]} == {"negative", "positive"}
