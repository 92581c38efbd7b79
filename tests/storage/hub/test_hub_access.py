import socket
import subprocess

import pytest
from hub_harness import TOKEN, downloads, on_cdn, proxy_to
from loopback_hub import Reply

NO_EXCEPTIONS = {"no_proxy": "", "NO_PROXY": ""}


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate -subj /CN=hub"
    command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (folder / "both").write_bytes((folder / "key").read_bytes() + (folder / "certificate").read_bytes())
    return folder / "both"


def test_only_the_endpoints_origin_sees_the_token(serve, connect):
    hub = serve(token=TOKEN)
    assert "set HF_TOKEN" in connect(hub).step("verify")[-1]
    hub.requests.clear()
    assert connect(hub, HF_TOKEN=TOKEN).step("verify")[-1] == "done"
    assert {(request.origin, request.authorized) for request in hub.requests} == {("hub", True), ("cdn", False)}
    assert not any(TOKEN in repr(request) for request in downloads(hub))


def test_the_token_does_not_follow_a_redirect_to_another_hub(serve, connect):
    hub, mirror = serve(), serve()
    mirror.intercept = lambda request: Reply(308, {"Location": hub.endpoint + request.path})
    assert connect(mirror, HF_TOKEN=TOKEN).step("verify")[-1] == "done"
    assert {request.authorized for request in mirror.requests} == {True}
    assert {request.authorized for request in hub.requests} == {False}


def test_token_sources_in_order(hub, connect, tmp_path):
    files = {
        "HF_TOKEN_PATH": "",
        "HF_HOME": "token",
        "XDG_CACHE_HOME": "huggingface/token",
        "HOME": ".cache/huggingface/token",
    }
    sources = {name: f" {name}\n" for name in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]}
    for name, rest in files.items():
        sources[name] = tmp_path / name
        (sources[name] / rest).parent.mkdir(parents=True, exist_ok=True)
        (sources[name] / rest).write_text(f"{name}\r\n")
    for name in sources:
        connect(hub, **sources).read()
        assert hub.requests[-2].headers["Authorization"] == f"Bearer {name}"
        sources[name] = ""
    connect(hub, **sources | {"HOME": tmp_path}).read()
    assert not hub.requests[-2].authorized


def refusing(*tokens):
    """As the Hub does, even for a public repository."""
    bad = {f"Bearer {token}" for token in tokens}
    return lambda request: Reply(401) if request.headers.get("Authorization") in bad else None


def test_a_refused_token_is_dropped_with_one_notice(hub, connect, shard):
    hub.intercept = refusing(TOKEN)
    client = connect(hub, HF_TOKEN=TOKEN)
    assert client.step("verify")[-1] == "done"
    assert client.read() == shard[1000:101_000]
    assert sum(request.authorized for request in hub.requests) == 1
    [notice] = client.notices()
    assert notice.endswith("refuses the token in HF_TOKEN, which may have expired; going on without it")


@pytest.mark.parametrize("rewritten", [TOKEN, "", "half writ"])
def test_a_token_that_expires_in_mid_download_stops_no_thread(hub, connect, shard, tmp_path, rewritten):
    (tmp_path / "token").write_text(TOKEN)
    client = connect(hub, HF_TOKEN_PATH=tmp_path / "token")
    assert client.step("list")[-1] == "done"
    hub.intercept = refusing(TOKEN)
    (tmp_path / "token").write_text(rewritten)
    ranges = [(offset, 5000) for offset in range(0, 40_000, 5000)]
    client.start_reads(ranges)
    assert b"".join(client.join_reads(ranges)) == shard[:40_000]
    assert len(client.notices()) == 1


def test_a_renewed_login_is_used_without_a_restart(serve, connect, tmp_path):
    hub = serve(token=TOKEN)
    (tmp_path / "token").write_text(TOKEN)
    client = connect(hub, HF_TOKEN_PATH=tmp_path / "token")
    assert client.step("list")[-1] == "done"
    hub.token = TOKEN + "2"
    refusal = client.try_read()
    assert "token' is refused and may have expired" in refusal and "; renew the token" in refusal
    (tmp_path / "token").write_text(hub.token)
    assert client.step("verify")[-1] == "done"
    hub.requests.clear()
    assert client.step("list")[-1] == "done"
    assert {request.headers["Authorization"] for request in hub.requests} == {f"Bearer {hub.token}"}
    assert not client.notices()


def test_one_stray_refusal_does_not_cost_a_private_repository_its_token(serve, connect):
    hub = serve(token=TOKEN)
    replies = [Reply(401)]
    hub.intercept = lambda _: replies.pop() if replies else None
    client = connect(hub, HF_TOKEN=TOKEN)
    assert [client.try_read()[:5] for _ in range(2)] == ["error", "done"]


@pytest.mark.parametrize("ending", ["\r\nX-More: 1", "\x01", " more", "é", pytest.param("x" * 9000, id="long")])
def test_a_malformed_token_is_refused_unsent(hub, connect, ending):
    assert "the token in HF_TOKEN" in connect(hub, HF_TOKEN=TOKEN + ending).try_read()
    assert not hub.requests


def test_messages_repeat_no_secret_that_a_server_echoes(hub, connect):
    """The client looks for the token and for signatures in every line."""
    for message in [f"bad token {TOKEN}", f"cannot sign {hub.cdn}/?Signature=1"]:
        hub.intercept = lambda _, message=message: Reply(401, {"X-Error-Message": message})
        assert "answered 401)" in connect(hub, HF_TOKEN=TOKEN).try_read()
    hub.intercept = on_cdn(Reply(418, {"X-Error-Message": "Signature 1"}))
    assert "answered 418)" in connect(hub, HF_TOKEN=TOKEN).try_read()


def test_bad_settings_are_named(hub, connect):
    address = hub.endpoint.removeprefix("http://")
    for endpoint in [address, f"ftp://{address}", f"http://me:{TOKEN}@{address}", f"http://{address}/?a=1"]:
        assert "HF_ENDPOINT is not a plain" in connect(hub, HF_ENDPOINT=endpoint).try_read()
    assert "give whole seconds" in connect(hub, HF_HUB_DOWNLOAD_TIMEOUT="soon").try_read()
    assert "is no path within a repository" in connect(hub).try_read(path="../other")
    assert not hub.requests


def test_offline_touches_no_network(hub, connect):
    client = connect(hub, HF_HUB_OFFLINE=1)
    assert (
        client.step("list")
        == [client.try_read()]
        == ["unreachable: HF_HUB_OFFLINE forbids the use of the network; unset it"]
    )
    assert not hub.requests
    assert connect(hub, HF_HUB_OFFLINE=0).try_read() == "done"


def test_a_hub_that_never_answered_is_soon_unreachable(hub, connect):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        client = connect(hub, HF_ENDPOINT=f"http://{address}", HF_HUB_DOWNLOAD_TIMEOUT=1)
        assert client.try_read().startswith(f"unreachable: cannot connect to {address}")
        assert len(client.notices()) == 1

        hub.intercept = lambda _: Reply(302, {"Location": f"http://{address}/?Signature=1"})
        client = connect(hub, HF_HUB_DOWNLOAD_TIMEOUT=1)
        client.begin_read()
        assert [client.next_notice().split(" in ")[1] for _ in range(2)] == ["1.00 s\n", "2.00 s\n"]
        assert client.cancel().startswith("cancelled")


@pytest.mark.parametrize("variable", ["CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_https_needs_a_trusted_certificate(serve, connect, certificate, variable):
    hub = serve(certificate=certificate)
    assert "cannot verify the certificate" in connect(hub).try_read()
    assert not hub.requests
    assert connect(hub, **{variable: certificate}).step("verify")[-2].endswith("true")


def test_never_goes_from_https_to_http(serve, connect, certificate):
    secure, plain = serve(certificate=certificate), serve()
    secure.intercept = lambda request: Reply(302, {"Location": plain.endpoint + request.path})
    assert "from https to http" in connect(secure, CURL_CA_BUNDLE=certificate).try_read()
    assert not plain.requests


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_http_goes_through_a_proxy_unless_it_is_excepted(hub, connect, stack, variable):
    proxy = stack.enter_context(proxy_to(hub.endpoint, hub.cdn))
    setting = {variable: f"http://{proxy.address}"}
    assert connect(hub, **setting, **NO_EXCEPTIONS).try_read() == "done"
    assert [method for method, _ in proxy.seen] == ["HEAD", "GET"]
    assert connect(hub, **setting).try_read() == "done"
    assert len(proxy.seen) == 2


@pytest.mark.parametrize("variable", ["https_proxy", "HTTPS_PROXY"])
def test_https_is_tunnelled_and_the_proxy_sees_no_token(serve, connect, stack, certificate, variable):
    hub = serve(certificate=certificate, token=TOKEN)
    proxy = stack.enter_context(proxy_to(hub.endpoint, hub.cdn))
    setting = {variable: f"http://{proxy.address}", "CURL_CA_BUNDLE": certificate, "HF_TOKEN": TOKEN}
    assert connect(hub, **setting, **NO_EXCEPTIONS).step("verify")[-2].endswith("true")
    assert [method for method, _ in proxy.seen] == ["CONNECT", "CONNECT"]
    assert TOKEN not in repr(proxy.seen)


def test_a_proxys_refusal_is_told_without_its_password(serve, connect, stack, certificate):
    proxy = stack.enter_context(proxy_to())
    setting = {"all_proxy": f"http://me:{TOKEN}@{proxy.address}", **NO_EXCEPTIONS}
    assert "the proxy answered 407" in connect(serve(certificate=certificate), retries=0, **setting).try_read()
    assert "the proxy wants a password" in connect(serve(), **setting).try_read()
