"""A reply outlives its connection and the process."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import islice
from random import Random

import pytest
from harness import TINY, millrace, notes, prompt_counts, refusal, run_json, scripted_model, started, writable_tensor
from servers import (
    ANSWER,
    CHAT,
    COMPLETIONS,
    DEMO,
    LETTERS,
    MESSAGES,
    QUESTION,
    RESPONSES,
    events_of,
    served,
    until,
    user,
)

TOKENS = 600
KILLS = int(os.environ.get("MILLRACE_KILLS", 500))
BODIES = {
    COMPLETIONS: {"prompt": "a", "max_tokens": TOKENS},
    CHAT: {"messages": [user("a")], "reasoning_effort": "none", "max_tokens": TOKENS},
    MESSAGES: {"messages": [user("b")], "max_tokens": TOKENS},
    RESPONSES: {"input": "c", "reasoning": {"effort": "none"}, "max_output_tokens": TOKENS},
}
BODY = BODIES[COMPLETIONS] | LETTERS


def tiny(*arguments):
    return served("--draft", "off", *arguments, model=TINY)


def letters_of(events):
    for event in events:
        [choice] = event.get("choices") or [{}]
        delta = event.get("delta") or choice.get("delta") or choice
        yield from delta if isinstance(delta, str) else delta.get("text") or delta.get("content") or ""


def read_some(server, count, path=COMPLETIONS, body=BODY):
    """Leaves after that many letters."""
    with server.open(path, body | {"stream": True}) as response:
        return "".join(islice(letters_of(events_of(response)), count))


def text_of(server, body=BODY):
    return server.call(COMPLETIONS, body)["choices"][0]["text"]


def send_and_leave(server, body):
    with server.connect() as connection:
        connection.request("POST", COMPLETIONS, json.dumps(body))
        server.wait_for_tokens(5)


@pytest.mark.parametrize("path", BODIES)
def test_a_dropped_stream_pauses_and_its_retry_goes_on_and_then_the_next_is_new(path):
    body = BODIES[path] | LETTERS
    with tiny() as server:
        seen = read_some(server, 30, path, body)
        server.wait_until_idle()
        assert server.metric("generated_tokens_total") < TOKENS
        whole = "".join(letters_of(server.stream(path, body)))
        assert whole.startswith(seen) and len(whole) == TOKENS == server.metric("generated_tokens_total")
        assert server.metric("pass_rows_total") < server.metric("prompt_tokens_total") + TOKENS
        assert read_some(server, 30, path, body) != seen


def test_a_retry_that_comes_at_once_finds_the_reply():
    with tiny() as server:
        for attempt in range(5):
            body = BODY | {"prompt": str(attempt), "max_tokens": 8000}
            assert read_some(server, 20, body=body) == read_some(server, 20, body=body)


def test_what_is_written_comes_at_once_while_the_engine_is_busy():
    with tiny("--parallel", 1) as server:
        seen = read_some(server, 30)
        with server.open(COMPLETIONS, BODY | {"prompt": "b", "max_tokens": 8000, "stream": True}) as other:
            next(events_of(other))
            assert read_some(server, 30) == seen
            assert server.log().count("prompt of") == 1


def test_a_second_stop_at_once_asks_for_another_answer_unless_it_would_be_the_same():
    with tiny() as server:
        first, resumed, third = (read_some(server, 30) for _ in range(3))
        assert first == resumed != third

        seeded = BODY | {"seed": 1}
        server.wait_until_idle()
        before = server.metric("generated_tokens_total")
        read_some(server, 30, body=seeded)
        read_some(server, 60, body=seeded)
        text_of(server, seeded)
        assert server.metric("generated_tokens_total") == before + TOKENS


def test_equal_requests_that_are_both_awaited_get_their_own_replies():
    with tiny() as server, server.open(COMPLETIONS, BODY | {"max_tokens": 8000, "stream": True}) as response:
        first = "".join(islice(letters_of(events_of(response)), 30))
        assert read_some(server, 30, body=BODY | {"max_tokens": 8000}) != first


@pytest.mark.parametrize(
    "change", [{"prompt": "b"}, {"temperature": 1.9}, {"top_k": 20}, {"stop": "?"}, {"seed": 1}, {"max_tokens": 599}]
)
def test_another_request_does_not_get_the_reply(change):
    with tiny() as server:
        assert read_some(server, 30) != read_some(server, 30, body=BODY | change)


def test_other_weights_do_not_get_the_reply(model):
    with served("--draft", "off", model=model) as server:
        seen = read_some(server, 30)
    writable_tensor(model, "model.norm.weight")[0] = 0
    with served("--draft", "off", model=model) as server:
        assert read_some(server, 30) != seen


def test_after_a_kill_all_choices_go_on_with_their_scores():
    body = BODY | {"n": 2, "seed": 5, "max_tokens": 600, "logprobs": 2, "echo": True, "prompt": "abc"}
    with tiny("--state-limit", 0) as server:
        expected = server.call(COMPLETIONS, body)
    with tiny() as server, server.open(COMPLETIONS, body | {"stream": True}) as response:
        list(islice(events_of(response), 100))
        server.kill()
    with tiny() as server:
        answer = server.call(COMPLETIONS, body)
        assert server.metric("generated_tokens_total") <= 2 * 600 - 100
    assert (answer["choices"], answer["usage"]["total_tokens"]) == (expected["choices"], 3 + 2 * 600)


def test_a_request_that_timed_out_is_finished_for_its_retry_even_across_a_restart():
    with tiny() as server:
        send_and_leave(server, BODY)
        until(lambda: server.metric("generated_tokens_total") == TOKENS)
        server.wait_until_idle()
        assert server.metric('requests_total{status="499"}') == 1
    with tiny() as server:
        assert len(text_of(server)) == TOKENS
        assert server.metric("passes_total") == 0
        text_of(server)
        assert server.metric("generated_tokens_total") == TOKENS


def test_retries_take_over_from_each_other():
    body = BODY | {"max_tokens": 1500}
    with tiny() as server:
        for count in range(1, 4):
            send_and_leave(server, body)
            until(lambda count=count: f'{{status="499"}} {count}' in server.text("/metrics"))
        assert len(text_of(server, body)) == 1500
        server.wait_until_idle()
        assert server.metric("generated_tokens_total") == 1500


def test_a_request_that_timed_out_goes_on_only_for_its_time():
    with tiny("--unattended-seconds", 0.05) as server:
        send_and_leave(server, BODY | {"max_tokens": 8000})
        server.wait_until_idle()
        assert server.metric("generated_tokens_total") < 8000


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_reply_that_nobody_awaits_gets_no_row_beside_one_that_is_awaited(parallel):
    unattended, awaited = BODY | {"max_tokens": 1000, "seed": 1}, BODY | {"prompt": "b", "max_tokens": 50}
    with tiny("--parallel", parallel, "--queue", 0) as server:
        send_and_leave(server, unattended)
        until(lambda: '{status="499"}' in server.text("/metrics"))
        text_of(server, awaited)
        assert server.metric("generated_tokens_total") < 1000
        text = text_of(server, unattended)
        assert server.metric("passes_total") == server.metric("pass_rows_total") == 1050
    with tiny("--state-limit", 0) as server:
        assert text_of(server, unattended) == text


@pytest.mark.slow
def test_no_kill_loses_or_repeats_a_token_that_a_client_has_seen():
    """Each client sends its request again until it is whole. It has no seed, so only the record can repeat its text."""
    random = Random(18)
    tokens = 400
    bodies = [(path, BODIES[path] | LETTERS | {"max_tokens": tokens, "max_output_tokens": tokens}) for path in BODIES]
    seen = dict.fromkeys(BODIES, "")
    whole_replies = 0

    def follow(server, path, body):
        text, is_whole = "", False
        try:
            with server.open(path, body | {"stream": True}) as response:
                for letter in letters_of(events_of(response)):
                    text += letter
                is_whole = response.read() == b"" and len(text) == tokens
        except (HTTPException, OSError, ValueError):
            pass
        return path, text, is_whole

    with ThreadPoolExecutor(len(bodies)) as pool:
        for _ in range(KILLS):
            with tiny() as server:
                clients = [pool.submit(follow, server, *each) for each in bodies]
                wanted = random.randrange(150)
                until(lambda: server.metric("generated_tokens_total") >= wanted or all(c.done() for c in clients))  # noqa: B023
                server.kill()
                for path, text, is_whole in (client.result() for client in clients):
                    # A kill may also come between the last token and the note that it was delivered.
                    is_anew = len(seen[path]) == tokens and not seen[path].startswith(text)
                    assert is_anew or text.startswith(seen[path]) or seen[path].startswith(text)
                    assert len(text) <= tokens
                    seen[path] = text if is_anew else max(text, seen[path], key=len)
                    whole_replies += is_whole
    print(f"{KILLS} kills, {whole_replies} whole replies")
    assert whole_replies > KILLS / 20


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """A model and options that give the ids 0, 1 and 2 at random, and so never a stop token."""
    model = scripted_model(tmp_path_factory.mktemp("sampled"), [])
    return ["--model-root", model, "--temperature", 1, "--top-k", 3, "--max-new", 1500, "--draft", "off"]


def cut_off_run(tmp_path, sampled, number, at_least):
    """The ids that it had given when the signal came."""
    events = tmp_path / "events"
    if not events.exists():
        os.mkfifo(events)
    with started("run", *sampled, "--prompt", "a", "--json", "--events-jsonl", events, stdin=None) as process:
        with open(events) as lines:
            tokens = (event["id"] for event in map(json.loads, lines) if event["event"] == "token")
            ids = list(islice(tokens, at_least))
            process.send_signal(number)
            ids += tokens
        assert process.wait() in (130, -signal.SIGKILL)
    return ids


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_run_goes_on_and_then_begins_anew(tmp_path, sampled, number):
    seen = cut_off_run(tmp_path, sampled, number, 40)
    process = millrace("run", *sampled, "--prompt", "a", "--json")
    result = json.loads(process.stdout)
    assert result["ids"][: len(seen)] == seen
    assert result["stats"]["decode"]["passes"] < len(result["ids"]) - len(seen)
    assert "going on with a reply that was cut off" in notes(process.stderr)[0]
    assert run_json(*sampled[1:], "--prompt", "a")["ids"][:40] != seen[:40]
    assert run_json(*sampled[1:], "--prompt", "a", "--seed", result["seed"])["ids"] == result["ids"]


def test_run_that_is_stopped_again_at_once_begins_anew(tmp_path, sampled):
    first, resumed, third = (cut_off_run(tmp_path, sampled, signal.SIGINT, 40)[:40] for _ in range(3))
    assert first == resumed != third


def conversations():
    return re.findall(r"^(conv_\w+) .* ago  (.*)$", millrace("stored").stdout.decode(), re.M)


def test_chat_reopens_a_conversation():
    chat = ["chat", "--model-root", DEMO, "--stats"]
    assert "begin one without --resume" in refusal(*chat, "--resume", "last")
    together = millrace(*chat, "--system", "Be brief.", input=f"{QUESTION}\nWhat is 2 + 2?\n".encode())
    first = millrace(*chat, "--system", "Be brief.", input=f"{QUESTION}\n".encode())
    [(name, title), _] = conversations()
    assert (title, first.stdout) == (QUESTION, f"{ANSWER}\n".encode())
    second = millrace(*chat, "--resume", name, input=b"What is 2 + 2?\n")
    assert first.stdout + second.stdout == together.stdout
    assert prompt_counts(second.stderr)[0][0] == prompt_counts(together.stderr)[1][0]
    assert len(conversations()) == 2
    assert "millrace stored lists them" in refusal(*chat, "--resume", "conv_0")


@pytest.mark.parametrize(
    "again", [{"arguments": ["--resume", "last"], "input": b""}, {"arguments": [], "input": b"a\n"}]
)
def test_chat_goes_on_with_a_reply_after_a_kill(sampled, again):
    chat = ["chat", *sampled, "--reasoning-effort", "none"]
    with started(*chat) as process:
        process.stdin.write(b"a\n")
        process.stdin.flush()
        seen = process.stdout.read(30)
    resumed = millrace(*(chat[:3] if again["arguments"] else chat), *again["arguments"], input=again["input"])
    assert resumed.stdout.startswith(seen) and b"cut off after" in resumed.stderr
