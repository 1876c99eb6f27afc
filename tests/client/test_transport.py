import gzip
import io
import pickle
import shutil
import ssl
import subprocess

import pytest

from tests.support.faulty import HANG, HANG_UP, Faulty, reply
from tests.support.servers import Server, free_port
from tophub_server.client import (
    Client,
    ServerError,
    TopHubError,
    Unreachable,
    connections,
    transport,
)
from tophub_server.client.transport import Transport

LARGE = b"#" * (32 << 20)
TEXT = b"".join(b"line %d\n" % number for number in range(5000))
ZIPPED = gzip.compress(TEXT)
CUT_ANSWERS = {
    "short of its length": reply(200, TEXT[:100], length=len(TEXT)),
    "within a chunk": reply(200, b"ff\r\nabc", length=False, transfer_encoding="chunked"),
    "between chunks": reply(200, b"3\r\nabc\r\n", length=False, transfer_encoding="chunked"),
    "within gzip": reply(200, ZIPPED[:-20], content_encoding="gzip"),
    "before gzip": reply(200, b"", length=len(ZIPPED), content_encoding="gzip"),
    "damaged gzip": reply(200, ZIPPED[:50] + b"\0" * 9 + ZIPPED[59:], content_encoding="gzip"),
    "without a length": reply(200, TEXT[:100], length=False),
}


def connect(faulty, timeout=30, retries=2):
    return Transport(faulty.url, "secret", timeout, retries)


@pytest.mark.parametrize("fault", [HANG_UP, reply(502), reply(429), reply(200, b"{", length=9)])
def test_a_passing_fault_is_retried(fault):
    with Faulty(script=[fault, fault, reply(200, {"fine": True})]) as faulty:
        assert connect(faulty).json("GET", "/") == {"fine": True}


def test_retries_are_bounded():
    with Faulty(script=[reply(503)] * 9) as faulty, pytest.raises(ServerError, match="503"):
        connect(faulty, retries=3).json("GET", "/")
    assert len(faulty.requests) == 4


def test_a_refusal_is_not_retried():
    script = [reply(404, {"detail": "no such thing"})] * 3
    with Faulty(script=script) as faulty, pytest.raises(ServerError, match="no such thing"):
        connect(faulty).json("GET", "/")
    assert len(faulty.requests) == 1


def test_a_silent_server_is_waited_for_once():
    with Faulty(script=[HANG] * 3) as faulty, pytest.raises(Unreachable, match="timed out"):
        connect(faulty, timeout=0.3).json("GET", "/")
    assert len(faulty.requests) <= 1


def test_retry_after_is_obeyed_unless_it_is_long(monkeypatch):
    pauses = []
    with Faulty(script=[reply(429, retry_after=2), reply(429, retry_after=600)]) as faulty:
        monkeypatch.setattr(transport, "time", type("Clock", (), {"sleep": pauses.append}))
        with pytest.raises(ServerError, match="429"):
            connect(faulty).json("GET", "/")
    assert pauses == [2]


def test_a_retried_upload_starts_from_its_first_byte():
    with Faulty(script=[reply(503), reply(200, {})]) as faulty:
        connect(faulty).json("POST", "/", body=io.BytesIO(TEXT))
    assert [request.body for request in faulty.requests] == [TEXT, TEXT]


@pytest.mark.parametrize("cut", CUT_ANSWERS)
def test_a_cut_answer_is_never_taken_for_whole(cut):
    with Faulty(script=[CUT_ANSWERS[cut]] * 2) as faulty:
        with pytest.raises(Unreachable):
            connect(faulty, retries=0).fetch("GET", "/")
        with connect(faulty).open("GET", "/") as answer, pytest.raises(Unreachable):
            while answer.body.read(64):
                pass


def test_a_zipped_answer_is_unpacked():
    with Faulty(script=[reply(200, ZIPPED, content_encoding="gzip")]) as faulty:
        assert connect(faulty).fetch("GET", "/")[1] == TEXT


def test_a_redirect_is_explained_and_not_followed():
    with Faulty() as elsewhere, Faulty(script=[reply(301, location=elsewhere.url)]) as faulty:
        client = Client(faulty.url, "secret", cache=False)
        with pytest.raises(ServerError, match=f"redirects to {elsewhere.url}"):
            client.upload("team", TEXT)
    assert elsewhere.requests == []


def test_a_local_server_is_not_reached_through_a_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with Faulty(script=[reply(200, [1])]) as faulty:
        assert connect(faulty).json("GET", "/") == [1]


def test_any_other_server_is_reached_through_the_environments_proxy(monkeypatch):
    monkeypatch.setattr(connections, "_LOOPBACK", ())
    monkeypatch.setenv("no_proxy", "")
    with Faulty() as far, Faulty(script=[reply(200, [1])]) as near:
        monkeypatch.setenv("http_proxy", near.url)
        assert connect(far).json("GET", "/route") == [1]
    assert [request.path for request in near.requests] == [f"{far.url}/route"]


@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl is not installed")
def test_https_checks_the_certificate_and_hears_an_early_refusal(tmp_path, monkeypatch):
    make = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key "
        "-out certificate -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    faulty = Faulty(script=[reply(403)], reads_bodies=False)
    faulty.socket = tls.wrap_socket(faulty.socket, server_side=True)
    url = faulty.url.replace("http:", "https:")
    with faulty:
        with pytest.raises(Unreachable, match="certificate"):
            Client(url, cache=False).version("team")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
        with pytest.raises(ServerError, match="403"):
            Client(url, cache=False).upload("team", LARGE)


def test_an_answer_that_comes_before_the_body_is_sent_is_the_error():
    script = [reply(413, {"detail": "too large"})]
    with Faulty(script=script, reads_bodies=False) as faulty, pytest.raises(ServerError) as caught:
        Client(faulty.url, cache=False).upload("team", LARGE)
    assert (caught.value.status, len(faulty.requests)) == (413, 1)


def test_the_servers_early_refusals_of_a_large_upload_surface_as_themselves(tmp_path):
    with Server(tmp_path, "--no-starter", max_log_bytes=1000) as strict:
        made = strict.http.post("/v1/tokens", json={"name": "other", "packages": ["other"]})
        for token, status in [("wrong", 401), (made.json()["token"], 403), (strict.token, 413)]:
            with pytest.raises(ServerError) as caught:
                Client(strict.url, token, cache=False).upload("team", LARGE)
            assert caught.value.problem["status"] == status


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:8000", "file:///x", "http://", "http://127.0.0.1:x", "http://[", "http://a b"],
)
def test_a_bad_address_is_refused_before_any_request(url):
    with pytest.raises(TopHubError, match="address"):
        Client(url)


@pytest.mark.parametrize(
    ("url", "token"), [("http://me:hidden@127.0.0.1", None), ("http://127.0.0.1", "hidden\nmore")]
)
def test_an_error_never_shows_a_secret(url, token):
    with pytest.raises(TopHubError) as caught:
        Client(url, token)
    assert "hidden" not in str(caught.value)


def test_an_error_can_cross_from_a_worker_process():
    error = pickle.loads(pickle.dumps(ServerError(422, {"detail": "no", "findings": [{}]})))
    assert (str(error), error.status, error.findings) == ("no", 422, [{}])
