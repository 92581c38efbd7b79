"""A Hugging Face Hub on loopback, with a second origin for signed URLs and faults on demand.

    with LoopbackHub(seed=1) as hub:
        hub.add("owner/name", folder)
        hub.faults.drop = 0.2
        subprocess.run([...], env=os.environ | hub.environment())

As a script, it serves one folder until it is interrupted: loopback_hub.py owner/name FOLDER
"""

import argparse
import hashlib
import hmac
import json
import os
import random
import re
import socket
import ssl
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

PIECE_BYTES = 4 << 20
PROXY_VARIABLES = ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"]


@dataclass
class Faults:
    """Each is the chance that a request which it could befall meets it."""

    expiry: float = 0  # A signed URL is refused, now and from then on.
    rate_limit: float = 0  # 429
    server_error: float = 0  # 500, 502, 503 or 504
    drop: float = 0  # A file's body breaks off, after at least one byte.
    ignore_range: float = 0
    # By chance, requests for one file meet at most this many faults between two bodies, so retries always suffice.
    most_in_a_row: int = 3
    retry_after: int | None = 0  # Sent with 429 and 5xx; 0 keeps tests quick.
    bytes_per_second: float | None = None  # Over all connections.


@dataclass
class Request:
    origin: str  # "hub" or "cdn"
    method: str
    path: str  # With its query, as it was sent.
    range: str | None
    authorized: bool  # Whether any Authorization header came.
    headers: dict[str, str]
    client_port: int
    file: str | None = None  # The repository's file that it is about.
    status: int = 0
    body_bytes: int = 0  # Of that file. A client that hangs up receives fewer.


@dataclass
class Reply:
    status: int
    headers: dict[str, object] = field(default_factory=dict)  # A Content-Length of None is left out.
    body: bytes = b""


@dataclass
class HubFile:
    name: str
    source: Path

    @property
    def large(self) -> bool:
        return self.name.endswith((".safetensors", "tiktoken.model"))

    @cached_property
    def size_bytes(self) -> int:
        return self.source.stat().st_size

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256() if self.large else hashlib.sha1(b"blob %d\0" % self.size_bytes)
        with self.source.open("rb") as stream:
            while piece := stream.read(PIECE_BYTES):
                digest.update(piece)
        return digest.hexdigest()

    def entry(self) -> dict[str, object]:
        entry = {"type": "file", "path": self.name, "size": self.size_bytes, "oid": self.digest}
        if not self.large:
            return entry
        lfs = {"oid": self.digest, "size": self.size_bytes, "pointerSize": 135}
        return entry | {"oid": hashlib.sha1(self.digest.encode()).hexdigest(), "lfs": lfs}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        self.reply = Reply(status, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}))


class LoopbackHub:
    """Its public attributes may be changed while it runs. `certificate` is a PEM file with a key, for https."""

    def __init__(self, token: str | None = None, seed: int = 0, prefix: str = "", certificate: Path | None = None):
        self.token = token  # If set, the Hub wants it.
        self.faults = Faults()
        self.page_entries = 4
        self.url_lifetime_seconds = 3600
        self.extra_entries: list[object] = []  # Added to every tree as they are.
        self.intercept: Callable[[Request], Reply | None] | None = None  # May answer in the server's place, or block.
        self.requests: list[Request] = []
        self.prefix = prefix
        self.lock = threading.RLock()
        self.stopping = threading.Event()
        self._random = random.Random(seed)
        self._revisions: dict[str, dict[str, tuple[str, dict[str, HubFile]]]] = {}
        self._links: list[tuple[HubFile, str | None, int] | None] = []
        self._forced: Counter[str] = Counter()
        self._in_a_row: Counter[str | None] = Counter()
        self._wrong_bytes: Counter[tuple[str, int]] = Counter()
        self._alarms: list[tuple[int, Callable[[], object]]] = []
        self._total_bytes = 0
        self._link_free_at = 0.0
        self._servers = [Server(self, origin, certificate) for origin in ("hub", "cdn")]
        self.endpoint = self._servers[0].url + prefix
        self.cdn = self._servers[1].url

    def __enter__(self) -> "LoopbackHub":
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Closes every connection, and refuses new ones."""
        if not self.stopping.is_set():
            self.stopping.set()
            for server in self._servers:
                server.stop()

    def add(self, name: str, folder: Path | str, commit: str | None = None, branch: str = "main") -> str:
        """Serves the folder's files as a commit, which it returns, and moves the branch there."""
        sources = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
        files = {path: HubFile(path, sources[path]) for path in sorted(sources)}
        content = json.dumps([file.entry() for file in files.values()])
        commit = commit or hashlib.sha1(content.encode()).hexdigest()
        self._revisions.setdefault(name, {}).update({commit: (commit, files), branch: (commit, files)})
        return commit

    def environment(self) -> dict[str, str]:
        """Points a program here, and hides the user's token and proxies. An empty variable counts as unset."""
        unset = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_DOWNLOAD_TIMEOUT", *PROXY_VARIABLES]
        direct = dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1")
        return dict.fromkeys(unset, "") | direct | {"HF_ENDPOINT": self.endpoint, "HF_TOKEN_PATH": os.devnull}

    def sent_bytes(self, file: str | None = None) -> int:
        """Of one file's content, or of all files'."""
        with self.lock:
            return sum(request.body_bytes for request in self.requests if file in (None, request.file))

    def force(self, fault: str, times: int = 1) -> None:
        """The next requests that this member of Faults could befall meet it."""
        assert hasattr(self.faults, fault)
        with self.lock:
            self._forced[fault] += times

    def expire_urls(self) -> None:
        with self.lock:
            self._links = [None] * len(self._links)

    def corrupt(self, file: str, offset: int, times: int = 1) -> None:
        """Inverts that byte the next times that it is sent."""
        with self.lock:
            self._wrong_bytes[file, offset] += times

    def after_bytes(self, count: int, callback: Callable[[], object] | None = None) -> threading.Event:
        """Once that many more bytes of files have gone, calls back, with that body held up, and sets the event."""
        event = threading.Event()

        def ring() -> None:
            if callback:
                callback()
            event.set()

        with self.lock:
            self._alarms.append((self._total_bytes + count, ring))
        return event

    def befalls(self, fault: str, request: Request) -> bool:
        with self.lock:
            if self._forced[fault] > 0:
                self._forced[fault] -= 1
                return True
            chance = getattr(self.faults, fault)
            if not chance or self._in_a_row[request.file] >= self.faults.most_in_a_row:
                return False
            befallen = self._random.random() < chance
            self._in_a_row[request.file] += befallen
            return befallen

    def answer(self, request: Request) -> Reply | tuple[HubFile, dict[str, object]]:
        """A whole reply, or a file to send and the headers for it."""
        url = urlsplit(request.path)
        if request.origin == "cdn":
            return self._signed_file(request, url.query), {"ETag": '"not-a-digest"'}
        path = url.path[len(self.prefix) :] if url.path.startswith(self.prefix + "/") else ""
        if match := re.fullmatch("/api/models/([^/]+/[^/]+)/tree/([^/]+)", path):
            _, files = self._revision(request, *match.groups())
            self._check_health(request)
            return self._tree_page(files, url.path, parse_qs(url.query))
        cached = re.fullmatch("/api/resolve-cache/models/([^/]+/[^/]+)/([^/]+)/(.+)", path)
        if not (match := cached or re.fullmatch("/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            raise Refusal(404, "No such page")
        commit, files = self._revision(request, match[1], match[2])
        if not (file := files.get(unquote(match[3]))):
            raise Refusal(404, "Entry not found", "EntryNotFound")
        request.file = file.name
        self._check_health(request)
        headers: dict[str, object] = {"X-Repo-Commit": commit}
        if cached:
            return file, headers | {"ETag": f'W/"{file.digest}"'}
        headers["X-Linked-Etag"] = f'"{file.digest}"'
        if file.large:
            return Reply(302, headers | {"X-Linked-Size": file.size_bytes, "Location": self._sign(file, request.range)})
        location = f"{self.prefix}/api/resolve-cache/models/{match[1]}/{commit}/{quote(file.name)}?etag=%22x%22"
        return Reply(307, headers | {"Location": location})

    def _revision(self, request: Request, name: str, revision: str) -> tuple[str, dict[str, HubFile]]:
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            raise Refusal(401, "Invalid username or password.")
        if name not in self._revisions:
            raise Refusal(404 if request.authorized else 401, "Repository not found", "RepoNotFound")
        if unquote(revision) not in self._revisions[name]:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return self._revisions[name][unquote(revision)]

    def _check_health(self, request: Request) -> None:
        if self.befalls("rate_limit", request):
            refusal = Refusal(429, "Too many requests")
        elif self.befalls("server_error", request):
            refusal = Refusal(self._random.choice([500, 502, 503, 504]), "Internal error")
        else:
            return
        if self.faults.retry_after is not None:
            refusal.reply.headers["Retry-After"] = self.faults.retry_after
        raise refusal

    def _tree_page(self, files: dict[str, HubFile], path: str, query: dict[str, list[str]]) -> Reply:
        self._in_a_row[None] = 0
        folders = sorted({str(parent) for name in files for parent in Path(name).parents} - {"."})
        entries = [{"type": "directory", "path": folder, "size": 0, "oid": "0" * 40} for folder in folders]
        entries += [file.entry() for file in files.values()]
        if query.get("recursive") != ["true"]:
            entries = [entry for entry in entries if "/" not in entry["path"]]
        entries += self.extra_entries
        start = int(query.get("cursor", ["0"])[0])
        end = start + self.page_entries
        headers: dict[str, object] = {"Content-Type": "application/json"}
        if end < len(entries):
            headers["Link"] = f'<{self._servers[0].url}{path}?recursive=true&cursor={end}>; rel="next"'
        return Reply(200, headers, json.dumps(entries[start:end]).encode())

    def _link_path(self, number: int, expires: int) -> str:
        """A client that reorders or decodes any of this breaks it. libcurl 8.20 makes a path's escapes upper case."""
        signature = hmac.new(self.cdn.encode(), b"%d" % number, "sha1").hexdigest()
        return f"/blobs/%7E%2F?link={number}&Expires={expires}&Policy=a%2fb%2B+~&Signature={signature}"

    def _sign(self, file: HubFile, only_range: str | None) -> str:
        expires = int(time.time() + self.url_lifetime_seconds)
        with self.lock:
            self._links.append((file, only_range, expires))
            return self.cdn + self._link_path(len(self._links) - 1, expires)

    def _signed_file(self, request: Request, query: str) -> HubFile:
        match = re.match(r"link=(\d+)&", query)
        number = int(match[1]) if match else len(self._links)
        if number >= len(self._links) or not (link := self._links[number]):
            raise Refusal(403, "Auth failed: unknown or expired")
        file, only_range, expires = link
        request.file = file.name
        if request.path != self._link_path(number, expires):
            raise Refusal(403, "Auth failed: invalid signature")
        if only_range not in (None, request.range):
            raise Refusal(403, "Auth failed: invalid range")
        if time.time() > expires or self.befalls("expiry", request):
            self._links[number] = None
            raise Refusal(403, "Auth failed: expired")
        self._check_health(request)
        return file

    def send_body(self, request: Request, file: HubFile, start: int, end: int, connection: socket.socket) -> bool:
        """False if it broke off."""
        stop = self._random.randrange(start + 1, end) if end - start > 1 and self.befalls("drop", request) else end
        with self.lock:
            self._in_a_row[request.file] = 0
        with file.source.open("rb") as stream:
            while start < stop:
                count, wrong, due, delay_seconds = self._take_piece(request, start, stop)
                try:
                    if delay_seconds > 0 and self.stopping.wait(delay_seconds):
                        return False
                    if wrong:
                        connection.sendall(bytes([os.pread(stream.fileno(), 1, start)[0] ^ 0xFF]))
                    elif count:
                        stream.seek(start)
                        connection.sendfile(stream, start, count)
                finally:
                    for ring in due:
                        ring()
                start += count
        return stop == end

    def _take_piece(self, request: Request, start: int, stop: int) -> tuple[int, bool, list[Callable], float]:
        """Counts the next piece before it goes, so that the log is whole by the time that a client has it."""
        with self.lock:
            rate = self.faults.bytes_per_second
            count = min(stop - start, max(1, int(rate / 50)) if rate else PIECE_BYTES)
            count = min([count, *(at - self._total_bytes for at, _ in self._alarms)])
            ahead = [at - start for name, at in +self._wrong_bytes if name == request.file and at >= start]
            wrong = count > 0 and 0 in ahead
            if wrong:
                self._wrong_bytes[request.file, start] -= 1
            count = 1 if wrong else min([count, *ahead])
            request.body_bytes += count
            self._total_bytes += count
            due = [ring for at, ring in self._alarms if at <= self._total_bytes]
            self._alarms = [alarm for alarm in self._alarms if alarm[0] > self._total_bytes]
            now = time.monotonic()
            self._link_free_at = max(self._link_free_at, now) + count / rate if rate else now
            return count, wrong, due, self._link_free_at - now


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        hub = self.server.hub
        self.entry = Request(
            origin=self.server.origin,
            method=self.command,
            path=self.path,
            range=self.headers["Range"],
            authorized="Authorization" in self.headers,
            headers=dict(self.headers),
            client_port=self.client_address[1],
        )
        with hub.lock:
            hub.requests.append(self.entry)
        try:
            answer = (hub.intercept and hub.intercept(self.entry)) or hub.answer(self.entry)
        except Refusal as refusal:
            answer = refusal.reply
        if isinstance(answer, Reply):
            self.send_reply(answer)
        else:
            self.send_file(*answer)

    do_HEAD = do_GET

    def send_head(self, status: int, headers: dict[str, object]) -> None:
        self.entry.status = status
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def send_reply(self, reply: Reply) -> None:
        headers = {"Content-Length": len(reply.body)} | reply.headers
        self.send_head(reply.status, headers)
        if self.command != "HEAD":
            self.wfile.write(reply.body)
            self.close_connection |= headers["Content-Length"] != len(reply.body)

    def send_file(self, file: HubFile, headers: dict[str, object]) -> None:
        hub, status, start, end = self.server.hub, 200, 0, file.size_bytes
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.entry.range or "")
        if match and not hub.befalls("ignore_range", self.entry):
            status, start, end = 206, int(match[1]), min(end, int(match[2] or end) + 1)
            if start >= end:
                return self.send_reply(Reply(416, {"Content-Range": f"bytes */{file.size_bytes}"}))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size_bytes}"
        self.send_head(status, headers | {"Accept-Ranges": "bytes", "Content-Length": end - start})
        if self.command != "HEAD" and not hub.send_body(self.entry, file, start, end, self.connection):
            self.close_connection = True


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, hub: LoopbackHub, origin: str, certificate: Path | None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.origin = hub, origin
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.connections: set[socket.socket] = set()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def process_request(self, request: socket.socket, client_address: tuple[str, int]) -> None:
        self.connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: socket.socket) -> None:
        self.connections.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request: socket.socket, client_address: tuple[str, int]) -> None:
        # Clients hang up, and are killed.
        if not isinstance(sys.exc_info()[1], ConnectionError | ssl.SSLError):
            super().handle_error(request, client_address)

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a folder as a repository of a Hub on loopback.")
    parser.add_argument("name", help="owner/name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--commit", help="40 hex digits; by default, a hash of the files")
    parser.add_argument("--token", help="refuse requests that lack it")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    with LoopbackHub(token=arguments.token) as hub, suppress(KeyboardInterrupt):
        commit = hub.add(arguments.name, arguments.folder, arguments.commit)
        print(f"HF_ENDPOINT={hub.endpoint}\n{arguments.name} is served at main and {commit}", flush=True)
        hub.stopping.wait()


if __name__ == "__main__":
    main()
