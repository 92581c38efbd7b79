"""The options and output of `run`."""

import json
import os
import re
import signal
import sys
from subprocess import DEVNULL

import numpy as np
import pytest
from harness import (
    END_OF_MESSAGE,
    EOS,
    OPEN,
    PATIENCE_SECONDS,
    SEPARATOR,
    TINY,
    TOKENIZER_FILES,
    VOCAB,
    chat_ids,
    edit_config,
    millrace,
    notes,
    refusal,
    run_json,
    scripted_model,
    started,
)

TEXT = "Café 世界 😀\n\n\tsecond line\n"
SHORT = ["--prompt", "hello", "--max-new", 4]
# Three 64 x 64 matrices of 4-bit codes, with a scale for every 32.
TINY_EXPERT_BYTES = 3 * (2048 + 128)


def prompt_of(*arguments, **options):
    return run_json(TINY, "--max-new", 0, *arguments, **options)["prompt_ids"]


def test_json_fields_and_each_expert_read_once_a_pass(tmp_path):
    reply = run_json(TINY, *SHORT, "--router-trace", tmp_path / "trace", "--device", "cpu", "--cache", 0)
    assert list(reply) == ["prompt_ids", "ids", "text", "finish_reason", "stats"]
    assert (reply["prompt_ids"], len(reply["ids"]), reply["finish_reason"]) == (list(b"hello"), 4, "length")
    stats = reply["stats"]
    totals = {"prefill_seconds", "decode_seconds", "passes", "expert_bytes_read", "reused_tokens"}
    assert set(stats) == totals | {"drafted", "accepted", "tokens_per_pass", "prefill", "decode"}
    assert min(stats["prefill_seconds"], stats["decode_seconds"]) > 0
    assert stats["passes"] == 4

    trace = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    assert {row["pos"] for row in trace} == set(range(8))
    reads = {(max(row["pos"], 4), row["layer"], expert) for row in trace for expert in row["experts"]}
    assert stats["expert_bytes_read"] == len(reads) * TINY_EXPERT_BYTES


def test_standard_output_holds_the_text_and_nothing_else():
    process = millrace("run", "--model-root", TINY, *SHORT)
    assert process.stdout.decode() == run_json(TINY, *SHORT)["text"] + "\n"
    assert notes(process.stderr) == []


@pytest.mark.parametrize("stop", [EOS, END_OF_MESSAGE])
def test_a_stop_token_is_in_the_ids_and_not_in_the_text(stop, tmp_path):
    model = scripted_model(tmp_path / "model", [*"a世".encode(), stop])
    reply = run_json(model, "--prompt", "a", "--logits-out", tmp_path / "logits")
    assert (reply["ids"], reply["text"], reply["finish_reason"]) == ([*"世".encode(), stop], "世", "stop")
    assert (tmp_path / "logits").stat().st_size == 4 * VOCAB * 4
    assert run_json(model, "--prompt", "a", "--max-new", 2)["text"] == "\ufffd"


def test_the_default_limit_is_announced_and_a_chat_has_none(endless, tmp_path):
    process = millrace("run", "--model-root", endless, "--prompt", "a", "--json")
    assert len(json.loads(process.stdout)["ids"]) == 256
    assert notes(process.stderr) == ["stopped after 256 tokens; --max-new allows more"]

    short = scripted_model(tmp_path, [SEPARATOR, SEPARATOR])
    edit_config(short, max_position_embeddings=700)
    process = millrace("run", "--model-root", short, "--prompt", "a", "--json", "--chat")
    reply = json.loads(process.stdout)
    assert (len(reply["prompt_ids"]) + len(reply["ids"]), reply["finish_reason"]) == (701, "length")
    assert notes(process.stderr) == ["stopped: the model's context is full"]


def test_every_prompt_source_gives_the_same_ids(tmp_path):
    ids = list(TEXT.encode())
    (tmp_path / "prompt").write_bytes(TEXT.encode())
    assert prompt_of("--prompt", TEXT.encode()) == ids
    assert prompt_of("--prompt-file", tmp_path / "prompt") == ids
    assert prompt_of("--prompt-file", "-", input=TEXT.encode()) == ids
    assert prompt_of(input=TEXT.encode()) == ids
    assert prompt_of("--prompt-ids", ",".join(map(str, ids))) == ids
    assert prompt_of("--prompt-ids", json.dumps(ids)) == ids


@pytest.mark.parametrize("text", ["[a,b]", "-5", "--json", "--system=", '"quoted"', "<|open|>", " "])
def test_a_prompt_stays_text(text):
    assert prompt_of("--prompt", text) == list(text.encode())


def test_special_reads_spellings_as_tokens():
    assert prompt_of("--prompt", "a<|open|>", "--special") == [ord("a"), OPEN]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_saved_on_windows(encoding, tmp_path):
    saved = TEXT.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "prompt").write_bytes(saved)
    assert prompt_of("--prompt-file", tmp_path / "prompt") == prompt_of(input=saved) == list(TEXT.encode())


def test_mixed_line_ends_are_content():
    assert prompt_of(input=b"a\r\nb\n") == list(b"a\r\nb\n")


def test_model_root_defaults_in_order(tmp_path):
    def root(*arguments, **names):
        env = {name: str(tmp_path / value) for name, value in names.items()}
        return re.search(
            f"'{re.escape(str(tmp_path))}/(.*)' does not exist", refusal("run", *SHORT, *arguments, env=env)
        )[1]

    assert root("--model-root", tmp_path / "given", MILLRACE_ROOT="m") == "given"
    assert root(MILLRACE_ROOT="m", DELTAFIN_ROOT="d", XDG_DATA_HOME="x") == "m"
    assert root(DELTAFIN_ROOT="d", XDG_DATA_HOME="x") == "d"
    assert root(XDG_DATA_HOME="x", HOME="h") == "x/millrace"
    data = "Library/Application Support" if sys.platform == "darwin" else ".local/share"
    assert root(HOME="h") == f"h/{data}/millrace"
    process = millrace("run", *SHORT, "--json", env={"MILLRACE_ROOT": "", "DELTAFIN_ROOT": str(TINY)})
    assert json.loads(process.stdout)["ids"] == run_json(TINY, *SHORT)["ids"]


def test_model_files_with_a_byte_order_mark_and_crlf(model):
    for name in ["config.json", "generation_config.json", *TOKENIZER_FILES]:
        (model / name).write_bytes(b"\xef\xbb\xbf" + (model / name).read_bytes().replace(b"\n", b"\r\n"))
    assert run_json(model, *SHORT)["text"] == run_json(TINY, *SHORT)["text"]


def test_a_hub_cache_snapshot_of_links(model, tmp_path):
    snapshot = tmp_path / "snapshots" / "0123abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(sorted(model.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert run_json(snapshot, *SHORT)["text"] == run_json(TINY, *SHORT)["text"]
    assert "snapshots folder" in refusal("run", "--model-root", tmp_path, *SHORT)


def test_ids_need_no_tokenizer(model):
    for name in TOKENIZER_FILES:
        (model / name).unlink()
    options = ["--prompt-ids", "1,2,3", "--max-new", 3]
    reply = run_json(model, *options)
    assert reply["ids"] == run_json(TINY, *options)["ids"]
    assert reply["text"] == "".join(f"<|token_{token}|>" for token in reply["ids"])
    assert "tiktoken.model" in refusal("run", "--model-root", model, *SHORT)


def test_a_vocabulary_larger_than_the_tokenizer(tmp_path):
    model = scripted_model(tmp_path, [600, SEPARATOR, ord("a"), VOCAB, ord("b"), EOS], vocab=640)
    assert run_json(model, "--prompt-ids", 600)["text"] == "<|sep|>a<|token_512|>b"
    assert run_json(model, "--prompt", "hi", "--chat")["reasoning"] == "ab"


@pytest.mark.parametrize("effort", [None, "none", "low", "high", "max"])
def test_chat_options_give_the_prompt_of_the_same_request(effort, brief):
    options = ["--reasoning-effort", effort] if effort else []
    reply = run_json(brief, "--chat", "--system", "Be brief.", "--prompt", "<|open|>?", *options)
    messages = [("system", "Be brief."), ("user", "<|open|>?")]
    assert reply["prompt_ids"] == chat_ids(brief, messages, reasoning_effort=effort)
    assert (reply["reasoning"], reply["text"]) == (("", "ok") if effort == "none" else ("ok", ""))
    assert reply["finish_reason"] == "stop"


def test_an_empty_value_does_not_swallow_the_next_option():
    assert prompt_of("--chat", "--system=", "--prompt=hi") == chat_ids(TINY, [("system", ""), ("user", "hi")])


def test_reasoning_goes_to_standard_error(endless):
    process = millrace("run", "--model-root", endless, "--chat", "--prompt", "hi", "--max-new", 27)
    assert (notes(process.stderr), process.stdout.decode()) == (["é"], "éé\n")


def sampled(*options):
    return run_json(TINY, "--prompt", "hello", "--max-new", 12, *options)


def test_a_seed_fixes_the_sample():
    first, other = sampled("--temperature", 2), sampled("--temperature", 2)
    assert first["seed"] != other["seed"]
    assert first["ids"] != other["ids"]
    again = sampled("--temperature", 2, "--seed", first["seed"], "--threads", 1, "--pass-rows", 2)
    assert again["ids"] == first["ids"]


def test_a_draw_depends_only_on_the_seed_and_the_position():
    whole = sampled("--temperature", 2, "--seed", 7)
    head = json.dumps(whole["prompt_ids"] + whole["ids"][:5])
    assert (
        run_json(TINY, "--prompt-ids", head, "--max-new", 7, "--temperature", 2, "--seed", 7)["ids"] == whole["ids"][5:]
    )


@pytest.mark.parametrize(("option", "value"), [("--top-k", 3), ("--top-p", 0.05), ("--min-p", 0.7)])
def test_a_filter_keeps_samples_among_the_likeliest(option, value, tmp_path):
    ids = sampled("--temperature", 2, "--seed", 1, option, value, "--logits-out", tmp_path / "logits")["ids"]
    weights = np.exp(np.fromfile(tmp_path / "logits", "<f4").reshape(-1, VOCAB)[4:].astype(float) / 2)
    chosen = weights[np.arange(len(ids)), ids]
    likelier = weights > chosen[:, None]
    assert likelier.any()
    allowed = {
        "--top-k": likelier.sum(axis=1) < value,
        "--top-p": (weights * likelier).sum(axis=1) / weights.sum(axis=1) < value,
        "--min-p": chosen / weights.max(axis=1) >= value,
    }
    assert allowed[option].all()


def test_a_filter_without_a_temperature_is_greedy_and_says_so():
    process = millrace("run", "--model-root", TINY, *SHORT, "--json", "--top-p", 0.9)
    assert json.loads(process.stdout)["ids"] == run_json(TINY, *SHORT)["ids"]
    assert b"add --temperature" in process.stderr


def test_stats_and_the_layer_profile_go_to_standard_error():
    process = millrace("run", "--model-root", TINY, *SHORT, "--json", "--stats", "--layer-profile", "--threads", 3)
    assert len(json.loads(process.stdout)["ids"]) == 4
    lines = notes(process.stderr)
    heading, *rows, model, prompt, decode = (line for line in lines if not line.startswith("  "))
    assert heading.split() == ["phase", "layer", "kind", "attention_ms", "feed_forward_ms", "read_wait_ms"]
    assert [row.split()[:3] for row in rows] == [
        [phase, str(layer), "MLA" if layer in (3, 7, 8) else "KDA"]
        for phase in ("prompt", "decode")
        for layer in range(9)
    ]
    assert re.match("model: 9 layers on CPU .*3 threads", model)
    assert re.fullmatch(r"prompt: 5 tokens \(0 reused\) .* passes: 1", prompt)
    assert re.fullmatch("decode: 4 tokens .* passes: 3", decode)
    time, experts, read_ahead, drive = lines[-4:]
    assert re.fullmatch(r"  time: [\d.]+ s read wait, [\d.]+ s compute", time)
    assert re.fullmatch(r"  experts: [\d.]+ .B read, [\d.]+ .B a token; cache hit rate [\d.]+%", experts)
    assert re.fullmatch(r"  read-ahead: \d+ experts, precision [\d.]+%, .* read in vain", read_ahead)
    assert re.fullmatch(r"  drive 1 '.*': [\d.]+ GB/s .* share 100.0%, last in (\d+) of \1 layers", drive)


def test_text_streams_and_ctrl_c_stops_it(endless):
    with started("run", "--model-root", endless, "--chat", "--prompt", "hi", stdin=DEVNULL) as process:
        assert process.stdout.read(2).decode() == "é"
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, notes(stderr)[-1]) == (130, "interrupted")


def test_ctrl_c_keeps_the_json_and_whole_rows_of_logits(endless, tmp_path):
    os.mkfifo(tmp_path / "logits")
    options = ["--prompt", "a", "--max-new", 10**6, "--json", "--logits-out", tmp_path / "logits"]
    with (
        started("run", "--model-root", endless, *options, stdin=DEVNULL) as process,
        (tmp_path / "logits").open("rb") as pipe,
    ):
        logits = pipe.read(3 * VOCAB * 4)
        process.send_signal(signal.SIGINT)
        logits += pipe.read()
        reply = json.loads(process.communicate(timeout=PATIENCE_SECONDS)[0])
    assert (process.returncode, reply["finish_reason"]) == (130, "interrupted")
    assert len(logits) == len(reply["ids"]) * VOCAB * 4
