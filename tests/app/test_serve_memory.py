"""The budget covers all that a request causes: its body, its place in the queue, and its answer."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from harness import IS_SANITIZED, TINY, least_memory
from servers import CHAT, COMPLETIONS, DEMO, MESSAGES, RESPONSES, events_of, served, until, user

MB = 10**6
MIB = 2**20
# What the least budget holds for requests.
LEAST_REQUEST_BYTES = 96 * MIB
ASK = {"prompt": "a", "max_tokens": 1}
SCORED = {"echo": True, "logprobs": 20, "max_tokens": 0}


def smallest(*arguments, model=DEMO, spare_bytes=40 * MB):
    budget = least_memory(model) + spare_bytes
    return served("--memory", budget, "--device", "cpu", "--state-limit", 0, *arguments, model=model)


class Growth:
    """Of a server's peak memory, from after its first answer."""

    def __init__(self, server):
        self.server = server
        server.call(COMPLETIONS, ASK)
        self.start_bytes = server.metric("peak_resident_bytes")

    def stays_below(self, limit_bytes):
        grown_bytes = self.server.metric("peak_resident_bytes") - self.start_bytes
        assert grown_bytes < limit_bytes or IS_SANITIZED


def answer_to(server, path, data):
    with server.open(path, data) as response:
        return response.status, json.load(response)


def at_once(count, server, path, data):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: answer_to(server, path, data), range(count)))


def filled(frame, unit, size_bytes):
    """`frame` as JSON, with `unit` repeated in place of its @."""
    return frame.encode().replace(b"@", unit.encode() * (size_bytes // len(unit)))


@pytest.mark.parametrize(
    ("path", "frame", "unit"),
    [
        (COMPLETIONS, '{"prompt": "@"}', "word "),
        (COMPLETIONS, '{"prompt": ["a", "@"]}', "\\u4e16"),
        (COMPLETIONS, '{"prompt": [@1]}', "1,"),
        (CHAT, '{"messages": [{"role": "user", "content": "@"}]}', "a"),
        (CHAT, '{"messages": [@{}]}', '{"role":"user","content":"a"},'),
        (CHAT, '{"tools": [{"function": {"name": "a", "description": "@"}}]}', "word "),
        (RESPONSES, '{"input": "@"}', "word "),
        (MESSAGES, '{"system": "@"}', "word "),
    ],
)
def test_four_huge_prompts_are_refused_in_memory_that_the_context_bounds(path, frame, unit):
    with served("--memory", "600M") as server:
        growth = Growth(server)
        for status, answer in at_once(4, server, path, filled(frame, unit, 46 * MB)):
            assert status == 400 and answer["error"]["message"].startswith("prompt is too long"), answer
            assert path == MESSAGES or answer["error"]["code"] == "context_length_exceeded"
        growth.stays_below(46 * MB)


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer takes more")
def test_the_peak_is_the_servers_own_and_not_that_of_the_program_that_started_it():
    ballast = b"x" * (200 * MB)
    with smallest() as server:
        assert server.metric("peak_resident_bytes") < len(ballast)


def test_a_prompt_is_refused_before_the_rest_of_it_is_sent():
    with served() as server, server.socket() as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 46000000\r\n\r\n")
        connection.sendall(b'{"prompt": "' + b"word " * MB)
        assert b"context_length_exceeded" in connection.makefile("rb").read()


def test_the_context_is_what_the_memory_holds():
    with smallest(model=TINY, spare_bytes=0) as server:
        error = server.call(COMPLETIONS, {"prompt": "word " * MB}, status=400)["error"]
        assert error["code"] == "context_length_exceeded" and "the memory holds" in error["message"]


def test_a_prompt_beyond_the_context_can_still_be_counted():
    with served() as server:
        assert server.call(f"{MESSAGES}/count_tokens", {"messages": [user("\x01" * 500_000)]})["input_tokens"] > 500_000


@pytest.mark.parametrize(
    ("path", "frame", "unit"),
    [
        (COMPLETIONS, '{"prompt": "a", "unknown": "@"}', "a"),
        (COMPLETIONS, '{"prompt": "a", "unknown": [@0]}', "[]," * 9 + " " * 200),
        (COMPLETIONS, '{"prompt": "a", "@": 0}', "a"),
        (RESPONSES, '{"input": "a", "metadata": {"a": "@"}}', "a"),
        ("/tokenize", '{"prompt": "@"}', "word "),
        ("/detokenize", '{"tokens": [@1]}', "1,"),
        (f"{MESSAGES}/count_tokens", '{"messages": [{"role": "user", "content": "@"}]}', "word "),
    ],
    ids=lambda value: value[:40],
)
def test_a_body_that_the_memory_cannot_hold_is_refused(path, frame, unit):
    data = filled(frame, unit, 46 * MB)
    with smallest() as server:
        growth = Growth(server)
        assert {status for status, _ in at_once(4, server, path, data)} <= {413, 503}
        assert "raise --memory" in server.call(path, data, status=413)["error"]["message"]
        growth.stays_below(LEAST_REQUEST_BYTES)


def test_of_requests_that_fit_only_alone_one_is_answered():
    with smallest() as server:
        answers = at_once(8, server, COMPLETIONS, filled('{"prompt": "a", "max_tokens": 1, "b": "@"}', "a", 4 * MB))
        assert 200 in {status for status, _ in answers} <= {200, 503}


def test_a_large_answer_is_never_held_as_text():
    """The text has 26 MB. Passes keep the first one's width, so that their memory does not grow."""
    ids = list(range(256))
    with served("--state-limit", 0, "--pass-rows", 256, "--parallel", 2, model=TINY) as server:
        [alone] = server.call(COMPLETIONS, SCORED | {"prompt": ids})["choices"]
        growth = Growth(server)
        with server.open(COMPLETIONS, SCORED | {"prompt": ids, "n": 128}) as response:
            choices = json.load(response)["choices"]
        assert choices == [alone | {"index": index} for index in range(128)]
        growth.stays_below(45 * MB)


def test_long_text_is_whole_across_the_pieces_of_an_answer():
    text = 'é世😀"\\\n\u2028a' * 20_000
    with served() as server:
        ids = server.call("/tokenize", {"prompt": text})["tokens"]
        assert server.call("/detokenize", {"tokens": ids})["prompt"] == text
        body = {"input": "a", "max_output_tokens": 1, "metadata": {text: text}}
        assert server.call(RESPONSES, body)["metadata"] == {text: text}
        assert server.stream(RESPONSES, body)[-1]["response"]["metadata"] == {text: text}


def test_scores_that_cannot_fit_are_refused_before_any_is_computed():
    with smallest() as server:
        error = server.call(COMPLETIONS, SCORED | {"prompt": [1] * 2000, "n": 128}, status=413)["error"]
        assert "fewer choices or logprobs" in error["message"] and server.metric("passes_total") == 0


@pytest.mark.slow
def test_a_reply_that_nobody_reads_ends_when_its_memory_is_full():
    body = {"messages": [user("a")], "reasoning_effort": "none", "n": 128, "top_logprobs": 20, "max_tokens": 600}
    body["temperature"] = 0
    with smallest("--parallel", 32, model=TINY, spare_bytes=60 * MB) as server:
        growth = Growth(server)
        more = {"logit_bias": {"97": 100}, "stream": True, "stream_options": {"include_usage": True}}
        with server.open(CHAT, body | more) as response:
            until(lambda: server.log().count("prompt of") == 1 + 128)
            server.call(COMPLETIONS, ASK)
            letters, reasons = 0, []
            for event in events_of(response):
                for choice in event["choices"]:
                    letters += len(choice["delta"].get("content", ""))
                    reasons += filter(None, [choice["finish_reason"]])
        assert reasons == ["length"] * 128
        assert 128 * 100 < letters == event["usage"]["completion_tokens"] < 128 * 600
        growth.stays_below(LEAST_REQUEST_BYTES + 60 * MB)


def test_requests_that_wait_take_no_more_than_their_memory_and_give_it_back():
    # Each holds its metadata until it has been answered, which the first does not allow.
    body = {"input": "a", "stream": True, "logit_bias": {"97": 100}, "metadata": {"a": "a" * 2 * MB}}
    with smallest("--parallel", 1, model=TINY) as server:
        growth = Growth(server)
        with ExitStack() as held:
            statuses = [held.enter_context(server.open(RESPONSES, body)).status for _ in range(40)]
            assert statuses[:2] == [200, 200] and set(statuses) == {200, 503}
            assert server.call("/health")["status"] == "ok"
            growth.stays_below(LEAST_REQUEST_BYTES)
        until(lambda: server.metric("request_memory_bytes") < MIB)
        server.call(RESPONSES, body | {"stream": False, "max_output_tokens": 1})


def test_connections_and_their_headers_count_too():
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\nExpect: 100-continue\r\n"
    head += b"".join(b"%x:\r\n" % number for number in range(8000)) + b"\r\n"
    with smallest() as server:
        growth = Growth(server)
        statuses = set()
        with ExitStack() as held:
            for _ in range(200):
                connection = held.enter_context(server.socket())
                connection.sendall(head)
                statuses.add(connection.recv(12))
        assert statuses == {b"HTTP/1.1 100", b"HTTP/1.1 503"}
        until(lambda: answer_to(server, "/health", None)[0] == 200)
        growth.stays_below(LEAST_REQUEST_BYTES)
