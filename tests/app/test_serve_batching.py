"""Requests that share passes, wait, leave and fail."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import pytest
from harness import GOLDEN, writable_tensor
from servers import CHAT, COMPLETIONS, MESSAGES, QUESTION, RESPONSES, cached, events_of, served, until, user

ENDLESS = {"prompt": "a", "max_tokens": 8000, "logit_bias": {"97": 100}, "stream": True}
LONG_PROMPT = [97 + (at * at) % 26 for at in range(3000)]


def test_each_answer_is_what_it_would_be_alone():
    entries = map(json.loads, (GOLDEN / "demo.prompts.jsonl").read_text().splitlines()[::2])
    bodies = [entry["request"] | {"logprobs": True, "temperature": 1, "seed": 1} for entry in entries]

    def answer(server, body):
        [choice] = server.call(CHAT, body)["choices"]
        for call in choice["message"].get("tool_calls", []):
            del call["id"]
        return choice

    with served("--parallel", 1, "--draft", "off", "--state-limit", 0) as server:
        alone = [answer(server, body) for body in bodies]
    with served("--parallel", 8) as server, ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: answer(server, body), bodies)) == alone
        assert server.metric("generated_tokens_total") > 3 * server.metric("passes_total")


def test_a_full_queue_says_so_and_a_disconnect_frees_its_place():
    with served("--parallel", 1, "--queue", 1, "--draft", "off") as server:
        with ExitStack() as streams:
            for _ in range(2):
                assert streams.enter_context(server.open(COMPLETIONS, ENDLESS)).status == 200
            with server.open(MESSAGES, {"messages": [user("Hi")], "stream": True}) as refused:
                assert (refused.status, refused.headers["Retry-After"]) == (429, "10")
                assert json.load(refused)["error"]["type"] == "rate_limit_error"
            until(lambda: server.call("/health") == {"status": "ok", "running": 1, "waiting": 1})
        until(lambda: server.call("/health") == {"status": "ok", "running": 0, "waiting": 0})
        assert server.metric("generated_tokens_total") < 8000
        server.chat(QUESTION)


def test_a_long_prompt_does_not_stall_a_stream():
    with served("--pass-rows", 100, "--draft", "off") as server:
        with server.open(COMPLETIONS, ENDLESS) as stream:
            next(events_of(stream))
            server.call(COMPLETIONS, {"prompt": LONG_PROMPT[:1500], "max_tokens": 0})
        until(lambda: server.call("/health")["running"] == 0)
        # The prompt took 16 passes, and each of them gave the stream a token too.
        assert server.metric("passes_total") == server.metric("generated_tokens_total") > 16


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_a_stream_lives_through_a_prefill_with_events_that_show_nothing(path):
    text = bytes(LONG_PROMPT).decode()
    body = {"messages": [user(text)], "prompt": text, "input": text, "stream": True, "return_progress": True}
    with served("--keep-alive-seconds", 0.001, "--pass-rows", 64) as server, server.open(path, body) as response:
        events = list(islice(events_of(response), 12))[2:]
    if path == MESSAGES:
        assert all(event == {"type": "ping"} for event in events)
    elif path == RESPONSES:
        assert all(event["type"] == "response.in_progress" for event in events)
    else:
        assert not any(event["choices"][0].get("delta") or event["choices"][0].get("text") for event in events)


def progress_events(response):
    return (event["prompt_progress"] for event in events_of(response) if "prompt_progress" in event)


@pytest.mark.slow
def test_a_retry_picks_up_the_prefill_that_was_done_or_is_under_way():
    body = {"prompt": LONG_PROMPT, "max_tokens": 4, "logprobs": 0}
    watched = body | {"stream": True, "return_progress": True}
    with served("--pass-rows", 8, "--keep-alive-seconds", 0.001, "--draft", "off") as server:
        with server.open(COMPLETIONS, watched) as first:
            reached = next(step for step in progress_events(first) if step["processed"] > 200)
        assert reached["total"] == 3000 and reached["seconds_left"] > 0
        with server.open(COMPLETIONS, watched) as second:
            assert 200 <= next(progress_events(second))["cache"] < 3000
            third = server.call(COMPLETIONS, body)
        assert cached(third) == 3000
        assert server.metric("pass_rows_total") <= 3000 + 2 * 3
    with served("--state-limit", 0) as server:
        assert server.call(COMPLETIONS, body)["choices"] == third["choices"]


def test_a_signal_saves_the_prefill_and_tells_every_client():
    body = {"prompt": LONG_PROMPT, "max_tokens": 1, "stream": True, "return_progress": True}
    with served("--pass-rows", 8, "--keep-alive-seconds", 0.001) as server, server.open(COMPLETIONS, body) as response:
        next(step for step in progress_events(response) if step["processed"] > 200)
        server.stop()
        assert "shutting down" in list(events_of(response))[-1]["error"]["message"]
    with served() as server:
        assert 200 <= cached(server.call(COMPLETIONS, body | {"stream": False})) < 3000


def test_a_request_that_breaks_a_pass_fails_alone(model):
    writable_tensor(model, "model.embed_tokens.weight")[13] = 0x7FC0
    body = {
        "prompt": [1, 2, 3],
        "max_tokens": 1500,
        "logit_bias": {"13": -100},
        "frequency_penalty": 0.1,
        "logprobs": 1,
    }
    body["logit_bias"] |= {str(token): -100 for token in range(256, 512)}
    with served("--draft", "off", model=model) as server:
        expected = server.call(COMPLETIONS, body)["choices"][0]["logprobs"]["token_logprobs"]
        with server.open(COMPLETIONS, body | {"stream": True}) as response:
            chunks = events_of(response)
            first = next(chunks)
            for _ in range(3):
                assert (
                    "token 13 is NaN" in server.call(COMPLETIONS, {"prompt": [4, 13]}, status=500)["error"]["message"]
                )
            scores = [(chunk["choices"][0]["logprobs"] or {}).get("token_logprobs", []) for chunk in [first, *chunks]]
        assert [score for part in scores for score in part] == expected
        assert server.log().count("a pass failed") > 3
        assert "NaN" in server.stream(COMPLETIONS, {"prompt": [13]})[-1]["error"]["message"]
