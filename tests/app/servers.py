"""Starts `millrace serve` on loopback, and talks to it with nothing but the standard library."""

import http.client
import json
import re
import socket
import sqlite3
import tempfile
import time
from contextlib import closing, contextmanager

from harness import PATIENCE_SECONDS, REPOSITORY, started

DEMO = REPOSITORY / "demo"
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
STORY = "Tell me a story about a brave fox named Mia."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather", "parameters": CITY}


# The tiny golden checkpoint then writes random letters, one a token, until its limit.
LETTERS = {"temperature": 2, "logit_bias": {str(letter): 100 for letter in b"abcdefghijklmnopqrstuvwxyz"}}


def user(text):
    return {"role": "user", "content": text}


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def events_of(response):
    """The data of each server-sent event, until the stream ends."""
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])


class Server:
    def __init__(self, process, log):
        self.process, self.log_file, self.is_killed = process, log, False
        until(lambda: "listening on" in self.log() or process.poll() is not None)
        assert process.poll() is None, self.log()
        self.port = int(re.search(r"listening on http://\S+:(\d+)", self.log())[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def log(self):
        with open(self.log_file.name, errors="replace") as file:
            return file.read()

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS))

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_SECONDS)

    @contextmanager
    def open(self, path, body=None, method=None, **headers):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with self.connect() as connection:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method or ("GET" if body is None else "POST"), path, data, named)
            with connection.getresponse() as response:
                yield response

    def call(self, path, body=None, status=200, **options):
        with self.open(path, body, **options) as response:
            data = response.read()
        assert response.status == status, data
        return json.loads(data)

    def stream(self, path, body):
        with self.open(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            return list(events_of(response))

    def chat(self, *messages, **fields):
        return self.call(CHAT, {"messages": [user(m) if isinstance(m, str) else m for m in messages], **fields})

    def text(self, path):
        with self.open(path) as response:
            return response.read().decode()

    def metric(self, name):
        return float(re.search(rf"^millrace_{re.escape(name)} (\S+)$", self.text("/metrics"), re.M)[1])

    def wait_until_idle(self):
        until(lambda: self.call("/health") == {"status": "ok", "running": 0, "waiting": 0})

    def wait_for_tokens(self, count):
        """Until it has written that many more."""
        wanted = self.metric("generated_tokens_total") + count
        until(lambda: self.metric("generated_tokens_total") >= wanted)

    def client(self):
        from openai import OpenAI  # It takes a second, which most tests need not pay.

        return OpenAI(base_url=self.url + "/v1", api_key="unused", max_retries=0, timeout=PATIENCE_SECONDS)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.is_killed = True

    def stop(self):
        self.process.terminate()
        assert self.is_killed or self.process.wait(PATIENCE_SECONDS) == 0, self.log()


@contextmanager
def served(*arguments, model=DEMO, port=0, **options):
    """It must still be running at the end, or have been stopped."""
    words = ["serve", "--port", port, "--model-root", model, "--threads", 1, *arguments]
    with tempfile.NamedTemporaryFile() as log, started(*words, stderr=log, **options) as process:
        server = Server(process, log)
        yield server
        server.stop()


def message_of(answer):
    return answer["choices"][0]["message"]


def stored_rows(state_folder, table):
    with closing(sqlite3.connect(state_folder / "millrace" / "work.sqlite")) as database:
        return database.execute(f"SELECT * FROM {table}").fetchall()


def stored_bytes(state_folder):
    """Of every file there, logs and journals too."""
    return b"".join(path.read_bytes() for path in state_folder.rglob("*") if path.is_file())


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]
