"""Batches, through the server and through `millrace batch`."""

import json
import re
import resource
import signal

import openai
import pytest
from harness import GOLDEN, TINY, millrace, notes, refusal, started, writable_tensor
from servers import (
    ANSWER,
    CHAT,
    COMPLETIONS,
    DEMO,
    LETTERS,
    QUESTION,
    RESPONSES,
    served,
    stored_bytes,
    stored_rows,
    until,
    user,
)


def line(name, body, url=CHAT):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def letter_lines(count, tokens):
    """The later ones end first."""
    bodies = [LETTERS | {"prompt": f"p{at}", "max_tokens": tokens - 10 * at, "seed": at} for at in range(count)]
    return bodies, "".join(line(f"r{at}", body, COMPLETIONS) + "\n" for at, body in enumerate(bodies))


def alone(bodies, path=COMPLETIONS, model=TINY):
    with served("--parallel", 1, "--draft", "off", "--state-limit", 0, model=model) as server:
        return [server.call(path, body)["choices"] for body in bodies]


def results_in(data):
    return [json.loads(text) for text in data.splitlines()]


def choices_in(data):
    return [result["response"]["body"]["choices"] for result in results_in(data)]


def unfinished_items(state_folder):
    return stored_rows(state_folder, "items WHERE need = 2")


def submit(client, content, endpoint=COMPLETIONS):
    file = client.files.create(
        file=("in.jsonl", content if isinstance(content, bytes) else content.encode()), purpose="batch"
    )
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", metadata={"a": "b"})


def ended(client, batch):
    until(lambda: client.batches.retrieve(batch.id).status in ("completed", "failed", "cancelled"))
    return client.batches.retrieve(batch.id)


def test_files_come_back_as_they_were_sent():
    content = bytes(range(256)) * 2000 + b"\r\n--\r\n"
    with served() as server:
        files = server.client().files
        large = files.create(file=("a; é.bin", content), purpose="user_data")
        empty = files.create(file=("empty", b""), purpose="batch")
    with served() as server:
        files = server.client().files
        assert (large.bytes, large.filename, files.retrieve(large.id)) == (len(content), "a; é.bin", large)
        assert [files.content(each.id).content for each in (large, empty)] == [content, b""]
        assert list(files.list(limit=1)) == [empty, large] == list(files.list(order="asc"))[::-1]
        assert list(files.list(purpose="batch")) == [empty]
        assert [files.delete(each.id).deleted for each in files.list(limit=1)] == [True, True]
        with pytest.raises(openai.NotFoundError):
            files.content(large.id)
        assert "multipart/form-data" in server.call("/v1/files", {"purpose": "batch"}, status=400)["error"]["message"]
        server.call(f"/v1/responses/{empty.id}", status=404)


def test_each_request_gets_the_answer_that_it_would_get_alone(tmp_path):
    entries = map(json.loads, (GOLDEN / "demo.prompts.jsonl").read_text().splitlines()[::2])
    bodies = [entry["request"] | {"logprobs": True, "temperature": 1, "seed": 1} for entry in entries]
    content = "\n".join(line(f"r{at}", body) for at, body in enumerate(bodies))
    with served() as server:
        client = server.client()
        batch = ended(client, submit(client, content, CHAT))
        counts = batch.request_counts
        assert (batch.status, counts.total, counts.completed, counts.failed) == ("completed", *[len(bodies)] * 2, 0)
        assert (list(client.batches.list()), batch.metadata, batch.error_file_id) == ([batch], {"a": "b"}, None)
        from_server = client.files.content(batch.output_file_id).text
        assert server.metric("generated_tokens_total") > 3 * server.metric("passes_total")
    (tmp_path / "in.jsonl").write_text(content)
    millrace("batch", tmp_path / "in.jsonl", "--out", tmp_path / "out", "--model-root", DEMO)

    def without_call_ids(choices):
        return re.sub(r"call_\w+", "", json.dumps(choices))

    expected = without_call_ids(alone(bodies, CHAT, DEMO))
    for data in (from_server, (tmp_path / "out").read_text()):
        assert [result["custom_id"] for result in results_in(data)] == [f"r{at}" for at in range(len(bodies))]
        assert without_call_ids(choices_in(data)) == expected


GOOD = line("good", {"messages": [user(QUESTION)]})
BAD_LINES = {
    "{": "JSON",
    GOOD: "also on line 1",
    "[1]": "object",
    line("", {"messages": [user("a")]}): "custom_id",
    line("url", {"input": "a"}, "/v1/embeddings"): "url is",
    line("role", {"messages": [{"role": "king"}]}): r"messages\[0\].role",
    line("long", {"messages": [user("q7 " * 9000)]}): "shorten it",
    json.dumps({"custom_id": "none"}): "body",
}


def test_bad_lines_are_reported_by_number_before_any_work(tmp_path):
    content = "\r\n".join([GOOD, "", *BAD_LINES])
    with served() as server:
        batch = ended(server.client(), submit(server.client(), content, CHAT))
        assert (batch.status, server.metric("passes_total")) == ("failed", 0)
        assert "no requests" in submit(server.client(), "\n", CHAT).errors.data[0].message
        assert "url is" in ended(server.client(), submit(server.client(), GOOD, RESPONSES)).errors.data[0].message
    (tmp_path / "in.jsonl").write_text(content)
    process = millrace("batch", tmp_path / "in.jsonl", "--out", tmp_path / "out", "--model-root", DEMO, status=1)
    assert not (tmp_path / "out").exists()
    reports = zip(BAD_LINES.values(), batch.errors.data, notes(process.stderr), strict=True)
    for number, (words, error, printed) in enumerate(reports, 3):
        assert error.line == number and re.search(words, error.message)
        assert re.fullmatch(rf"millrace: line {number} of .*in.jsonl': {re.escape(error.message)}", printed)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    with served() as server:
        client = server.client()
        batch = ended(client, submit(client, f"{GOOD}\r\n\r\n".encode(encoding), CHAT))
        assert choices_in(client.files.content(batch.output_file_id).text)[0][0]["message"]["content"] == ANSWER
    (tmp_path / "Prompts.TXT").write_bytes(f"{QUESTION}\r\n \r\n{{What is 2 + 2?\r\n".encode(encoding))
    arguments = ["--model-root", DEMO, "--reasoning-effort", "none", "--system", "Be brief."]
    millrace("batch", tmp_path / "Prompts.TXT", "--out", tmp_path / "out", *arguments)
    data = (tmp_path / "out").read_text()
    assert [result["custom_id"] for result in results_in(data)] == ["line-1", "line-3"]
    system = {"role": "system", "content": "Be brief."}
    bodies = [{"messages": [system, user(text)], "reasoning_effort": "none"} for text in (QUESTION, "{What is 2 + 2?")]
    assert choices_in(data) == alone(bodies, CHAT, DEMO)


def test_a_batch_yields_to_a_client_and_survives_kills_and_the_loss_of_its_file():
    bodies, content = letter_lines(5, 400)
    options = ["--draft", "off", "--parallel", 2]
    with served(*options, model=TINY) as server:
        batch = submit(server.client(), content)
        server.client().files.delete(batch.input_file_id)
        server.wait_for_tokens(20)
        server.call(COMPLETIONS, {"prompt": "a", "max_tokens": 3})
        assert server.client().batches.retrieve(batch.id).request_counts.completed == 0
        server.kill()
    with served(*options, model=TINY) as server:
        until(lambda: server.client().batches.retrieve(batch.id).request_counts.completed >= 2)
        server.wait_for_tokens(100)
        server.kill()
    with served(*options, model=TINY) as server:
        batch = ended(server.client(), batch)
        assert server.metric("generated_tokens_total") <= 380 + 370 + 360 - 100
        data = server.client().files.content(batch.output_file_id).text
    assert (choices_in(data), batch.request_counts.completed) == (alone(bodies), 5)


def test_a_cancelled_batch_keeps_its_results_and_told_its_time(state_folder):
    lines = [
        line(f"r{at}", LETTERS | {"prompt": "a", "max_tokens": 8000 if at else 5}, COMPLETIONS) for at in range(30)
    ]
    with served("--draft", "off", "--parallel", 2, model=TINY) as server:
        client = server.client()
        batch = submit(client, "\n".join(lines))
        assert until(lambda: client.batches.retrieve(batch.id).seconds_left) > 0
        assert client.batches.cancel(batch.id).status == "cancelling"
        batch = ended(client, batch)
        server.wait_until_idle()
        assert batch.status == "cancelled"
        assert results_in(client.files.content(batch.output_file_id).text)[0]["custom_id"] == "r0"
        client.files.delete(batch.input_file_id)
        assert not unfinished_items(state_folder) and not list(state_folder.rglob("*.state"))
        assert b"logit_bias" not in stored_bytes(state_folder)


def test_a_request_that_fails_fails_alone_and_is_tried_again(model, tmp_path):
    writable_tensor(model, "model.embed_tokens.weight")[13] = 0x7FC0
    content = "\n".join(line(str(token), {"prompt": [token], "max_tokens": 1}, COMPLETIONS) for token in (12, 13, 14))
    with served(model=model) as server:
        client = server.client()
        batch = ended(client, submit(client, content))
        assert (batch.status, batch.request_counts.completed, batch.request_counts.failed) == ("completed", 2, 1)
        [failure] = results_in(client.files.content(batch.error_file_id).text)
        assert (failure["custom_id"], failure["response"]["status_code"]) == ("13", 500)
    (tmp_path / "in").write_text(content)
    command = ["batch", tmp_path / "in", "--out", tmp_path / "out", "--model-root", model]
    assert "1 of the 3 requests failed" in refusal(*command)
    assert "NaN" in results_in((tmp_path / "out").read_text())[1]["error"]["message"]
    assert "1 of the 3 requests failed" in notes(millrace(*command, status=1).stderr)[-1]
    (tmp_path / "in").write_text(content.replace("[13]", "[15]"))
    assert b"has 2 of the 3 results" in millrace(*command).stderr
    assert [(each["custom_id"], each["error"]) for each in results_in((tmp_path / "out").read_text())] == [
        (name, None) for name in ("12", "13", "14")
    ]


def batch_of_letters(tmp_path, count, tokens):
    bodies, content = letter_lines(count, tokens)
    (tmp_path / "in.jsonl").write_text(content)
    return bodies, ["batch", tmp_path / "in.jsonl", "--out", tmp_path / "out", "--model-root", TINY, "--draft", "off"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_command_goes_on_where_it_was_stopped(tmp_path, state_folder, number):
    bodies, command = batch_of_letters(tmp_path, 5, 400)
    out = tmp_path / "out"
    with started(*command, "--parallel", 2) as process:
        until(lambda: out.exists() and out.read_bytes().count(b"\n") >= 2 and unfinished_items(state_folder))
        process.send_signal(signal.SIGSTOP)
        assert "another batch is writing" in refusal(*command)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert process.wait() in (130, -signal.SIGKILL)
    missing = set(range(5)) - {int(result["custom_id"][1:]) for result in results_in(out.read_text())}
    with out.open("a") as file:
        file.write('{"id":"batch_req_12')
    stats = millrace(*command, "--stats").stderr.decode()
    assert 0 < int(re.search(r"replies: (\d+) tokens", stats)[1]) < sum(bodies[at]["max_tokens"] for at in missing)
    assert choices_in(out.read_text()) == alone(bodies)
    finished, inode = out.read_bytes(), out.stat().st_ino
    assert b"has 5 of the 5 results" in millrace(*command).stderr
    assert (out.read_bytes(), out.stat().st_ino) == (finished, inode)
    assert millrace("stored").stdout == b""


def test_the_command_overwrites_nothing(tmp_path):
    _, command = batch_of_letters(tmp_path, 2, 20)
    millrace(*command)
    results = (tmp_path / "out").read_text()
    assert "no result of this input" in refusal(*command, "--max-new", 5)
    assert "for a file of prompts" in refusal(*command, "--seed", 5)
    assert "would overwrite the input" in refusal(*command[:3], command[1], *command[4:])
    assert "not a plain file" in refusal(*command[:3], "/dev/null", *command[4:])
    assert (tmp_path / "out").read_text() == results
    (tmp_path / "out").write_text("my notes")
    assert "line 1 of" in refusal(*command) and (tmp_path / "out").read_text() == "my notes"


@pytest.mark.parametrize(
    ("content", "words"), [(f"# Mine\n{GOOD}".encode(), "line 1 of"), (QUESTION.encode("utf-16-le"), "zero byte")]
)
def test_what_is_no_file_of_prompts_is_not_run_as_one(tmp_path, content, words):
    (tmp_path / "in.txt").write_bytes(content)
    assert words in refusal("batch", tmp_path / "in.txt", "--out", tmp_path / "out", "--model-root", DEMO)


def test_results_that_a_full_disk_refuses_are_printed(tmp_path):
    bodies, command = batch_of_letters(tmp_path, 4, 100)
    process = millrace(*command, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1200, 1200)))
    written = (tmp_path / "out").read_text().rpartition("\n")[0]
    assert sorted(map(str, choices_in(written) + choices_in(process.stdout))) == sorted(map(str, alone(bodies)))
    assert written and process.stdout


def test_shared_beginnings_are_computed_once(tmp_path):
    documents = [[97 + (at * step) % 26 for at in range(320)] for step in (1, 3)]
    prompts = [[65] * 160 + documents[at % 2] + [48 + at] * 4 for at in range(10)]
    bodies = [{"prompt": prompt, "max_tokens": 1, "logprobs": 1} for prompt in prompts]
    (tmp_path / "in.jsonl").write_text("\n".join(line(str(at), body, COMPLETIONS) for at, body in enumerate(bodies)))
    process = millrace("batch", tmp_path / "in.jsonl", "--out", tmp_path / "out", "--model-root", TINY, "--stats")
    assert f"passes of {160 + 2 * 320 + 10 * 4} rows".encode() in process.stderr
    assert choices_in((tmp_path / "out").read_text()) == alone(bodies)

    rates = ["--drive-rates", 1, "--memory-rate", 9, "--arithmetic-rate", 1, "--device", "cpu"]
    plan = json.loads(millrace("plan", "--model-root", TINY, "--batch", tmp_path / "in.jsonl", "--json", *rates).stdout)
    batch = plan["batch"]
    assert (batch["requests"], batch["prompt_tokens"], batch["reply_tokens"]) == (10, 160 + 2 * 320 + 10 * 4, 1)


def test_a_batch_runs_more_replies_at_once_than_clients_may(tmp_path):
    bodies = [LETTERS | {"prompt": [65 + at % 26, 65 + at // 26], "max_tokens": 10} for at in range(100)]
    (tmp_path / "in.jsonl").write_text("\n".join(line(str(at), body, COMPLETIONS) for at, body in enumerate(bodies)))
    command = ["batch", tmp_path / "in.jsonl", "--out", tmp_path / "out", "--model-root", TINY, "--draft", "off"]
    assert b"1000 tokens, with 10 passes" in millrace(*command, "--stats").stderr
