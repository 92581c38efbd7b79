"""Runs hub_driver, which is Repository behind a few lines of text, against loopback servers."""

import select
import signal
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from harness import BINARY, PATIENCE_SECONDS, environment

DRIVER = BINARY.parent / "tests" / "storage" / "hub_driver"
NAME = "owner/name"
SHARD = "model.safetensors"
SHARD_BYTES = 300_000
TOKEN = "hf_SecretSecret"


class Client:
    """One Repository. A step returns the lines that it printed; the last is "done" or what it threw."""

    def __init__(self, process, scratch):
        self.process = process
        self.scratch = scratch

    def begin(self, *fields):
        print(*fields, sep="\t", file=self.process.stdin, flush=True)

    def finish(self):
        lines = []
        for line in self.process.stdout:
            assert TOKEN not in line and "Signature" not in line
            lines.append(line.rstrip("\n"))
            if line.startswith(("done", "error: ", "unreachable: ", "cancelled: ")):
                return lines
        raise AssertionError(f"the driver ended: {self.process.stderr.read()}")

    def step(self, *fields):
        self.begin(*fields)
        return self.finish()

    def begin_read(self, offset=1000, size=100_000, path=SHARD, file_bytes=SHARD_BYTES):
        self.begin("read", path, file_bytes, offset, size, self.scratch / "out")

    def try_read(self, *arguments, **options):
        self.begin_read(*arguments, **options)
        return self.finish()[-1]

    def received(self):
        return (self.scratch / "out").read_bytes()

    def read(self, *arguments, **options):
        assert self.try_read(*arguments, **options) == "done"
        return self.received()

    def start_reads(self, ranges):
        for offset, size in ranges:
            assert self.step("start", SHARD, SHARD_BYTES, offset, size, self.scratch / f"{offset}-{size}") == ["done"]

    def join_reads(self, ranges):
        assert self.step("join") == ["done"]
        return [(self.scratch / f"{offset}-{size}").read_bytes() for offset, size in ranges]

    def cancel(self):
        self.process.send_signal(signal.SIGINT)
        return self.finish()[-1]

    def next_notice(self):
        return self.process.stderr.readline()

    def notices(self):
        """Ends the driver."""
        text = self.process.communicate()[1]
        assert self.process.returncode == 0, text
        assert TOKEN not in text and "Signature" not in text
        return text.splitlines()


@contextmanager
def connected(hub, scratch, name=NAME, revision="main", retries=5, **variables):
    no_certificates = dict.fromkeys(["CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR"], "")
    settings = no_certificates | hub.environment() | {key: str(value) for key, value in variables.items()}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [DRIVER, name, revision, str(retries)], env=environment(**settings), text=True, **pipes
    ) as process:
        watchdog = threading.Timer(PATIENCE_SECONDS, process.kill)
        watchdog.start()
        try:
            client = Client(process, scratch)
            yield client
            if process.returncode is None:
                client.notices()
        finally:
            watchdog.cancel()
            process.kill()


def on_cdn(reply):
    return lambda request: reply if request.origin == "cdn" else None


def holding(applies, *steps):
    """Takes the steps before the server answers such a request."""

    def intercept(request):
        for step in steps if applies(request) else ():
            step()

    return intercept


def resolves(hub):
    return [request for request in hub.requests if "/resolve/" in request.path]


def downloads(hub):
    return [request for request in hub.requests if request.origin == "cdn"]


class Relay(socketserver.StreamRequestHandler):
    def handle(self):
        method, target, version = self.rfile.readline().decode().split()
        headers = b"".join(iter(self.rfile.readline, b"\r\n"))
        self.server.seen.append((method, headers.decode()))
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        if url.port not in self.server.ports:
            self.wfile.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", url.port)) as upstream, suppress(ConnectionError):
            if method == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            else:
                path = target.split(url.netloc, 1)[1]
                upstream.sendall(f"{method} {path} {version}\r\nConnection: close\r\n".encode() + headers + b"\r\n")
            other = {upstream: self.connection, self.connection: upstream}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)


@contextmanager
def proxy_to(*urls):
    """Relays to those loopback servers alone. `seen` has each request's method and headers."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        server.ports = {urlsplit(url).port for url in urls}
        server.seen = []
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
