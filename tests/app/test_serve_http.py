"""Who may call the server, and how long and how much."""

import json
import re
from contextlib import ExitStack

import pytest
from harness import TINY, refusal
from servers import CHAT, COMPLETIONS, MESSAGES, served, until

ASK = {"prompt": "a", "max_tokens": 1}
BODY = json.dumps(ASK).encode()


@pytest.fixture(scope="module")
def server():
    allowed = ["--allow-origin", "https://friend.example", "--allow-host", "Mill.Lan"]
    with served("--state-limit", 0, "--max-request-bytes", "2MiB", *allowed, model=TINY) as running:
        yield running


def raw(server, data):
    """All that the server says until it closes the connection."""
    with server.socket() as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def test_another_address_needs_a_key_or_an_override():
    assert "--api-key" in refusal("serve", "--demo", "--host", "0.0.0.0", "--port", 0)
    assert "empty" in refusal("serve", "--demo", "--api-key", "", status=2)


def test_a_port_that_is_taken_is_refused(server):
    assert "choose another --host or --port" in refusal("serve", "--demo", "--port", server.port)


def test_a_refused_key_leaves_the_connection_usable():
    with served(model=TINY, env={"MILLRACE_API_KEY": "sesame"}) as server, server.connect() as connection:
        sockets = set()
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer sesamesesame"}, 401),
            ({"x-api-key": "sesam"}, 401),
            ({"Authorization": "bearer sesame"}, 200),
            ({"x-api-key": "sesame"}, 200),
        ]:
            connection.request("POST", COMPLETIONS, json.dumps(ASK | {"padding": "x" * 300_000}), headers)
            sockets.add(connection.sock)
            response = connection.getresponse()
            assert (response.status, b"sesame" in response.read()) == (status, False)
        assert len(sockets) == 1
        server.call("/metrics", status=401)
        assert server.call("/health")["status"] == "ok"
        assert "sesame" not in server.log()


def test_foreign_pages_and_names_are_refused(server):
    for origin in ["https://stranger.example", "null", f"{server.url}0", "http://localhost:1"]:
        assert "--allow-origin" in server.call(COMPLETIONS, ASK, status=403, Origin=origin)["error"]["message"]
    for host in ["stranger.example", "localhost.stranger.example", "127.0.0.1.stranger.example:80"]:
        assert "--allow-host" in server.call("/", status=403, Host=host)["error"]["message"]
    for host in ["localhost:1", "[::1]:1", "mill.lan"]:
        server.call(COMPLETIONS, ASK, Host=host, Origin=f"http://{host}")

    asked = {"Origin": "https://friend.example", "Access-Control-Request-Headers": "authorization"}
    with server.open(CHAT, method="OPTIONS", **asked) as response:
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (204, asked["Origin"])
        assert response.headers["Access-Control-Allow-Headers"] == "authorization"


def test_paths_and_methods_that_do_not_exist(server):
    assert "/v1/chat/completions" in server.call("/v1/embeddings", ASK, status=404)["error"]["message"]
    assert "use POST" in server.call(CHAT, status=405)["error"]["message"]
    server.call(f"{COMPLETIONS}?beta=true", ASK)
    assert raw(server, b"HEAD / HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\n")


def test_every_size_has_a_limit(server):
    assert server.call(MESSAGES, b" " * 3_000_000, status=413)["error"]["type"] == "request_too_large"
    start = b"POST /v1/completions HTTP/1.1\r\nConnection: close\r\n"
    assert raw(server, start + b"Content-Length: 99999999999\r\n\r\n").startswith(b"HTTP/1.1 413")
    chunked = start + b"Transfer-Encoding: chunked\r\n\r\n"
    assert raw(server, chunked + (b"100000\r\n" + b" " * 0x100000 + b"\r\n") * 3).startswith(b"HTTP/1.1 413")
    # Boost 1.91 has a lower limit of its own.
    assert re.match(rb"(?s)HTTP/1.1 (431|400.*bad chunk extension)", raw(server, chunked + b"1;" + b"x" * 200_000))
    assert raw(server, start + b"X: " + b"y" * 200_000).startswith(b"HTTP/1.1 431")
    assert raw(server, b"\x16\x03\x01 hello\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert raw(server, chunked + b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)).startswith(b"HTTP/1.1 200")


def test_requests_may_follow_each_other_closely_or_wait_for_leave(server):
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n" % len(BODY)
    both = raw(server, head + b"\r\n" + BODY + head + b"Connection: close\r\n\r\n" + BODY)
    assert both.count(b"HTTP/1.1 200") == 2
    with server.socket() as connection:
        connection.sendall(head + b"Expect: 100-continue\r\n\r\n")
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
        connection.sendall(BODY)
        assert connection.recv(99).startswith(b"HTTP/1.1 200")


def test_idle_clients_are_dropped():
    with served("--idle-seconds", 0.2, model=TINY) as server:
        for data in [b"", b"GET /health HT", b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"]:
            assert raw(server, data) == b""


def test_connections_past_the_limit_are_told_so():
    with served("--max-connections", 3, model=TINY) as server:
        with ExitStack() as held:
            for _ in range(3):
                held.enter_context(server.socket())
            assert "too many connections" in server.call("/health", status=503)["error"]["message"]
        until(lambda: raw(server, b"GET /health HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 200"))
