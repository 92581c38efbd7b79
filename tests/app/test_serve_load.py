"""Many clients at once, some of them badly behaved."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from harness import GOLDEN, IS_SANITIZED
from servers import CHAT, COMPLETIONS, MESSAGES, RESPONSES, events_of, served, until

REQUESTS = int(os.environ.get("MILLRACE_LOAD_REQUESTS", 2000))
CLIENTS = 32
TOKENS = 12
MANNERS = {"whole": 40, "streamed": 30, "slow": 5, "leaves": 12, "malformed": 10, "cut off": 3, "stored": 10}


def bodies():
    entries = map(json.loads, (GOLDEN / "demo.prompts.jsonl").read_text().splitlines())
    for seed, entry in enumerate(entries):
        messages = entry["request"]["messages"]
        shared = {"temperature": seed % 2, "seed": seed, "max_tokens": TOKENS}
        yield CHAT, shared | {"messages": messages, "reasoning_effort": "none"}
        yield MESSAGES, shared | {"messages": messages}
        yield RESPONSES, shared | {"input": messages, "max_output_tokens": TOKENS, "reasoning": {"effort": "none"}}
        yield COMPLETIONS, shared | {"prompt": messages[0]["content"][:60]}


def text_in(path, answer):
    if path == MESSAGES:
        return "".join(block.get("text", "") for block in answer["content"])
    if path == RESPONSES:
        return "".join(part["text"] for item in answer["output"] for part in item.get("content", []))
    [choice] = answer["choices"]
    return choice["text"] if path == COMPLETIONS else choice["message"]["content"]


def text_in_event(path, event):
    assert "error" not in event
    if path == MESSAGES:
        return event.get("delta", {}).get("text", "")
    if path == RESPONSES:
        return event["delta"] if event["type"] == "response.output_text.delta" else ""
    [choice] = event["choices"]
    return choice["text"] if path == COMPLETIONS else choice["delta"].get("content", "")


def answer_of_stored_work(server, random, path, body):
    """From a background response or a batch, which is then deleted or left to the limit."""
    if path == RESPONSES:
        stored = f"{RESPONSES}/{server.call(path, body | {'background': True})['id']}"
        with server.open(f"{stored}?stream=true") as response:
            answer = list(events_of(response))[-1]["response"]
    else:
        form = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
        line = json.dumps({"custom_id": "a", "body": body}).encode()
        upload = form % (b"purpose", b"batch") + form % (b"file", line) + b"--b--"
        file = server.call("/v1/files", upload, Content_Type="multipart/form-data; boundary=b")
        batch = server.call("/v1/batches", {"input_file_id": file["id"], "endpoint": path})
        while not batch["output_file_id"]:
            time.sleep(0.2)
            batch = server.call(f"/v1/batches/{batch['id']}")
            assert batch["status"] in ("validating", "in_progress") or batch["output_file_id"]
        stored = f"/v1/files/{batch['output_file_id']}"
        answer = server.call(f"{stored}/content")["response"]["body"]
    if random.random() < 0.5:
        server.call(stored, method="DELETE")
    return answer


def act(server, random, path, body, expected):
    [manner] = random.choices(list(MANNERS), list(MANNERS.values()))
    data = json.dumps(body).encode()
    if manner == "whole":
        assert text_in(path, server.call(path, body)) == expected
    elif manner == "stored":
        assert text_in(path, answer_of_stored_work(server, random, path, body)) == expected
    elif manner == "malformed":
        server.call(path, random.choice([data[: random.randrange(len(data))], random.randbytes(99)]), status=400)
    elif manner == "cut off":
        with server.socket() as connection:
            connection.sendall(
                b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (path.encode(), len(data)) + data[:9]
            )
    else:
        # One that leaves asks for something new, so that it can leave at any stage.
        changes = {"seed": random.getrandbits(32), "max_tokens": 500, "instructions": str(random.random())}
        with server.open(path, body | {"stream": True} | (changes if manner == "leaves" else {})) as response:
            assert response.status == 200
            if manner == "leaves":
                return time.sleep(random.random() / 50)
            text = ""
            for event in events_of(response):
                text += text_in_event(path, event)
                time.sleep(0.03 if manner == "slow" else 0)
        assert text == expected


@pytest.mark.slow
def test_mixed_requests_all_get_their_own_answers_in_flat_memory():
    with served("--parallel", 1, "--draft", "off", "--state-limit", 0) as server:
        cases = [(path, body, text_in(path, server.call(path, body))) for path, body in bodies()]
    assert len({text for _, _, text in cases}) > 30

    done = threading.Event()
    with served("--state-limit", "30MB") as server, ThreadPoolExecutor(CLIENTS + 1) as pool:

        def watch_health():
            while not done.wait(0.05):
                assert server.call("/health")["status"] == "ok"

        def client(seed):
            random = Random(seed)
            for _ in range(-(-REQUESTS // CLIENTS // 4)):
                act(server, random, *random.choice(cases))

        watcher = pool.submit(watch_health)
        peaks = []
        try:
            for quarter in range(4):
                list(pool.map(client, range(quarter * CLIENTS, (quarter + 1) * CLIENTS)))
                peaks.append(server.metric("peak_resident_bytes"))
        finally:
            done.set()
        watcher.result()
        until(lambda: server.call("/health") == {"status": "ok", "running": 0, "waiting": 0})
        assert "failed" not in server.log()
    print("peak memory after each quarter:", peaks)
    # The caches fill in the first half.
    assert peaks[-1] <= 1.1 * peaks[1] or IS_SANITIZED
