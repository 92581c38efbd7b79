"""No input is dropped, and no token that was made goes unprinted."""

import json
import os
import subprocess

import pytest
from harness import (
    PATIENCE_SECONDS,
    TINY,
    VOCAB,
    chat_ids,
    copy_model,
    edit_config,
    least_memory,
    millrace,
    notes,
    refusal,
    run_json,
    started,
)

NO_REPLY = ["--max-new", 0]


def cut_shards(model):
    for shard in model.glob("*.safetensors"):
        os.truncate(shard, 0)


def test_a_failed_read_leaves_the_json_and_the_events_of_the_tokens_before_it(endless, tmp_path):
    model = copy_model(endless, tmp_path / "model")
    os.mkfifo(tmp_path / "logits")
    options = [
        "--chat",
        "--prompt",
        "hi",
        "--json",
        "--cache",
        0,
        "--draft",
        "off",
        "--events-jsonl",
        tmp_path / "events",
    ]
    with (
        started(
            "run", "--model-root", model, *options, "--logits-out", tmp_path / "logits", stdin=subprocess.DEVNULL
        ) as process,
        (tmp_path / "logits").open("rb") as pipe,
    ):
        pipe.read((len(chat_ids(model, [("user", "hi")])) + 30) * VOCAB * 4)
        cut_shards(model)
        pipe.read()
        stdout, stderr = process.communicate(timeout=PATIENCE_SECONDS)
    reply = json.loads(stdout)
    assert (process.returncode, reply["finish_reason"], notes(stderr)[-1]) == (
        1,
        "error",
        f"millrace: {reply['error']}",
    )
    whole = run_json(endless, "--chat", "--prompt", "hi", "--max-new", len(reply["ids"]))
    assert len(reply["ids"]) >= 30 and "ends early" in reply["error"]
    assert [reply[key] for key in ("ids", "text", "reasoning")] == [whole[key] for key in ("ids", "text", "reasoning")]
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    assert [event["id"] for event in events if event["event"] == "token"] == reply["ids"]
    assert (events[-1]["event"], events[-1]["finish_reason"]) == ("end", "error")


@pytest.mark.parametrize("words", [["run", "--chat"], ["chat"]])
def test_a_failed_read_ends_the_text_with_its_line(words, endless, tmp_path):
    model = copy_model(endless, tmp_path / "model")
    (tmp_path / "prompt").write_text("hi\n")
    with (
        (tmp_path / "prompt").open() as prompt,
        started(*words, "--model-root", model, "--cache", 0, stdin=prompt) as process,
    ):
        assert process.stdout.peek(1)
        cut_shards(model)
        text = process.stdout.read().decode()
        assert (process.wait(PATIENCE_SECONDS), text[0], text[-1]) == (1, "é", "\n")


def test_a_failed_output_file_leaves_the_json():
    if not os.path.exists("/dev/full"):
        pytest.skip("no /dev/full")
    reply = run_json(TINY, "--prompt", "a", "--max-new", 1, "--events-jsonl", "/dev/full", status=1)
    assert reply["ids"] == run_json(TINY, "--prompt", "a", "--max-new", 1)["ids"]


def test_a_reply_that_fills_the_memory_ends_with_length(endless):
    least = least_memory(endless)
    options = ["--model-root", endless, "--device", "cpu", "--reasoning-effort", "none", "--max-new", 200]
    process = millrace("run", *options, "--chat", "--prompt", "hi", "--json", "--memory", least)
    reply = json.loads(process.stdout)
    assert reply["finish_reason"] == "length" and "raise --memory" in notes(process.stderr)[-1]
    roomy = json.loads(millrace("run", *options, "--chat", "--prompt", "hi", "--json", "--memory", 2 * least).stdout)
    assert len(roomy["ids"]) == 200 > len(reply["ids"]) > 0 and roomy["ids"][: len(reply["ids"])] == reply["ids"]
    process = millrace("chat", *options, "--memory", least, input=b"hi\n")
    assert process.stdout.decode() == reply["text"] + "\n" and "raise --memory" in notes(process.stderr)[-1]


def test_a_piped_document_comes_before_the_prompt(tmp_path):
    document = "Line one.\r\nLine é.\r\n".encode("utf-16")
    joined = "Line one.\nLine é.\n Why?"
    (tmp_path / "document").write_bytes(document)
    (tmp_path / "question").write_text("Why?")
    assert run_json(TINY, *NO_REPLY, "--chat", "--prompt", "Why?", input=document)["prompt_ids"] == chat_ids(
        TINY, [("user", joined)]
    )
    for question in [["--prompt", "Why?"], ["--prompt-file", tmp_path / "question"]]:
        with (tmp_path / "document").open() as file:
            assert bytes(run_json(TINY, *NO_REPLY, *question, stdin=file)["prompt_ids"]).decode() == joined
    for name in ["-", "/dev/stdin", tmp_path / "question"]:
        with (tmp_path / "question").open() as file:
            assert bytes(run_json(TINY, *NO_REPLY, "--prompt-file", name, stdin=file)["prompt_ids"]) == b"Why?"


def test_other_standard_input_adds_nothing():
    for streams in [{"input": b""}, {"stdin": subprocess.DEVNULL}, {"preexec_fn": lambda: os.close(0)}]:
        assert bytes(run_json(TINY, *NO_REPLY, "--prompt", "Why?", **streams)["prompt_ids"]) == b"Why?"


def test_a_pipe_that_stays_silent_is_given_up_and_text_that_comes_late_is_an_error(endless, tmp_path):
    with started("run", "--model-root", endless, "--chat", "--prompt", "hi", "--max-new", 20) as process:
        assert (process.wait(PATIENCE_SECONDS), process.stdout.read(2).decode()) == (0, "é")
    os.mkfifo(tmp_path / "logits")
    with started("run", "--model-root", endless, "--prompt", "hi", "--logits-out", tmp_path / "logits") as process:
        with (tmp_path / "logits").open("rb") as pipe:
            os.write(process.stdin.fileno(), b"late")
            pipe.read()
        assert process.wait(PATIENCE_SECONDS) == 1 and "give it with < FILE" in notes(process.stderr.read())[-1]


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")
def test_a_slow_program_in_a_pipeline_is_waited_for():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as slow,
        started("run", "--model-root", TINY, *NO_REPLY, "--json", "--prompt", "Why?", stdin=slow.stdout) as process,
    ):
        assert b"add < /dev/null" in process.stderr.readline()
        slow.stdin.write(b"Because.")
        slow.stdin.close()
        assert bytes(json.load(process.stdout)["prompt_ids"]) == b"Because. Why?"


@pytest.mark.parametrize("words", [["run"], ["run", "--chat"], ["chat"]])
def test_a_prompt_far_beyond_the_context_is_not_counted_to_its_end(words, model):
    edit_config(model, max_position_embeddings=100)
    line = refusal(*words, "--model-root", model, input=b"a " * 5_000_000)
    assert "the prompt's tokens do not fit the model's context of 100; shorten" in line
