"""Each mistake or fault gives one line that names it, a non-zero exit, and no damage."""

import os
import resource
import sys
from pathlib import Path

import pytest
from harness import (
    IS_SANITIZED,
    PATIENCE_SECONDS,
    TINY,
    VOCAB,
    edit_config,
    millrace,
    notes,
    refusal,
    started,
    writable_tensor,
)

SHARD = "model-00003-of-000010.safetensors"
SHORT = ["--prompt", "hello", "--max-new", 2]
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def refused_run(model, *arguments, **options):
    return refusal("run", "--model-root", model, *(arguments or SHORT), **options)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: data[:-1], id="short"),
        pytest.param(lambda data: data[:100], id="cut in the header"),
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data + b"\0", id="long"),
        pytest.param(lambda data: b"\xff" * 8 + data[8:], id="huge header"),
        pytest.param(lambda data: data[:8] + b"?" + data[9:], id="not JSON"),
        pytest.param(lambda data: data.replace(b'"BF16"', b'"F16" ', 1), id="wrong type"),
        pytest.param(lambda data: data.replace(b"[96,128]", b"[128,96]", 1), id="wrong shape"),
        pytest.param(lambda data: b"version https://git-lfs.github.com/spec/v1\n", id="LFS pointer"),
    ],
)
def test_a_broken_shard_is_named(damage, model):
    (model / SHARD).write_bytes(damage((model / SHARD).read_bytes()))
    assert SHARD in refused_run(model)


def test_a_missing_shard_and_a_link_to_nowhere(model):
    (model / SHARD).unlink()
    assert SHARD in refused_run(model)
    assert SHARD in refusal("chat", "--model-root", model)
    (model / SHARD).symlink_to("gone")
    assert "link to 'gone'" in refused_run(model)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_size": 256}, "shape"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"index_topk": 2048}, "index_topk"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"max_position_embeddings": 4}, "5 tokens do not fit the model's context of 4"),
    ],
)
def test_a_config_that_does_not_fit(changes, named, model):
    edit_config(model, **changes)
    assert named in refused_run(model)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "tiktoken.model"])
def test_a_malformed_text_file_is_named(name, model):
    (model / name).write_text("<html>")
    assert name in refused_run(model)


@pytest.mark.parametrize(
    ("tensor", "named"),
    [("lm_head.weight", "logit at position 4"), ("model.layers.2.self_attn.o_proj.weight", "layer 2")],
)
def test_a_nan_weight(tensor, named, model):
    writable_tensor(model, tensor)[0, 0] = 0x7FC0
    line = refused_run(model)
    assert "NaN" in line
    assert named in line


def test_a_shard_that_is_cut_while_the_model_runs(model):
    options = ["--max-new", 1, "--reasoning-effort", "none", "--cache", 0, "--temperature", 0]
    with started("chat", "--model-root", model, *options) as process:
        process.stdin.write(b"first\n")
        process.stdin.flush()
        assert any(b"cut short" in line for line in process.stderr)
        os.truncate(model / SHARD, 4096)
        _, stderr = process.communicate(b"second\n", PATIENCE_SECONDS)
    [line] = notes(stderr)
    assert process.returncode == 1
    assert f"{SHARD}': the file ends early" in line


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--prompt-ids", "1,512"], "token id 512 is out of range"),
        (["--prompt-ids", ""], "empty"),
        (["--prompt", ""], "empty"),
        (["--chat"], "empty"),
        (["--prompt", b"caf\xe9"], "--prompt is not valid UTF-8 at byte 3"),
        (["--prompt-file", "absent\nfile"], r"'absent\x0afile'"),
        (["--prompt-file", TINY], "Is a directory"),
        (["--prompt-file", "/dev/zero"], "larger than the limit"),
        (["--prompt-file", TINY / SHARD], f"{SHARD}' is not valid UTF-8"),
        ([*SHORT, "--device", "abacus"], "'abacus'"),
        ([*SHORT, "--logits-out", "absent/logits"], "cannot create 'absent/logits'"),
    ],
)
def test_a_bad_prompt_or_path(arguments, named):
    assert named in refused_run(TINY, *arguments)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("walk", "walk"),
        ("run --fast", "--fast"),
        ("run --prompt", "--prompt"),
        ("run --prompt a --prompt b", "--prompt"),
        ("run --prompt a --prompt-ids 1", "more than one prompt"),
        ("run --prompt-ids 1,-2", "'-2'"),
        ("run --prompt-ids 1,,2", "''"),
        ("run --prompt-ids 4294967296", "'4294967296' is out of range"),
        ("run --max-new -1", "--max-new"),
        ("run --max-new 1e3", "--max-new"),
        ("run --threads 1025", "--threads"),
        ("run --seed 18446744073709551616", "--seed"),
        ("run --temperature nan", "--temperature"),
        ("run --temperature 0,7", "--temperature"),
        ("run --top-p 1.5", "--top-p"),
        ("run --system s", "add --chat"),
        ("run --chat --prompt-ids 1", "--prompt-ids"),
        ("run --chat --special", "--special"),
        ("chat --reasoning-effort medium", "'medium'"),
        ("tokenize --chat --special", "--special"),
        ("synth --layers 1 --experts 16", "--out"),
    ],
)
def test_a_mistake_in_the_arguments(words, named):
    assert named in refusal(*words.split(), status=2)


def test_help_and_version():
    assert millrace("--version").stdout.startswith(b"millrace ")
    overview = millrace("--help").stdout
    assert millrace(status=2).stderr == overview
    for name in ["run", "chat", "tokenize", "synth"]:
        assert name.encode() in overview
        assert f"millrace {name}".encode() in millrace(name, "--help").stdout


writers = pytest.mark.parametrize(
    "words", ["run --max-new 4", "run --max-new 4 --json", "chat --reasoning-effort none", "tokenize", "run --help"]
)


@needs_full_device
@writers
def test_a_full_standard_output(words, brief):
    with open("/dev/full", "wb") as full:
        line = refusal(*words.split(), "--model-root", brief, input=b"hi", stdout=full)
    assert "standard output: No space left" in line


@writers
def test_a_closed_pipe(words, brief):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert "standard output: Broken pipe" in refusal(
            *words.split(), "--model-root", brief, input=b"hi", stdout=pipe
        )


def test_text_for_a_closed_standard_output_does_not_land_in_a_file(tmp_path):
    line = refused_run(TINY, *SHORT, "--logits-out", tmp_path / "logits", preexec_fn=lambda: os.close(1))
    assert "standard output" in line
    assert (tmp_path / "logits").stat().st_size % (VOCAB * 4) == 0


@pytest.mark.parametrize("name", ["run", "chat", "tokenize"])
def test_a_closed_standard_input(name):
    assert "standard input" in refusal(name, "--model-root", TINY, preexec_fn=lambda: os.close(0))


@needs_full_device
@pytest.mark.parametrize("option", ["--logits-out", "--router-trace"])
def test_a_full_disk_under_an_output_file(option):
    assert "No space left" in refused_run(TINY, *SHORT, option, "/dev/full")


def test_a_file_size_limit(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert "File too large" in refused_run(TINY, *SHORT, "--logits-out", tmp_path / "logits", preexec_fn=limit)


@pytest.mark.skipif(sys.platform != "linux" or IS_SANITIZED, reason="it limits the address space")
def test_a_thread_that_the_system_refuses():
    def limit():
        resource.setrlimit(resource.RLIMIT_STACK, (2**32, 2**32))
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))

    assert "cannot start a thread" in refused_run(TINY, *SHORT, "--threads", 1, preexec_fn=limit)


def test_shards_that_open_one_by_one_but_not_all_at_once():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (12, 12))

    line = refused_run(TINY, *SHORT, "--device", "cpu", preexec_fn=limit)
    assert line.startswith("millrace: cannot open ") and "safetensors': Too many open files; raise" in line


@pytest.mark.parametrize("option", ["--logits-out", "--router-trace"])
def test_output_never_replaces_a_file_of_the_model(option, model, tmp_path):
    (tmp_path / "soft").symlink_to(model / SHARD)
    os.link(model / SHARD, tmp_path / "hard")
    for path in [*model.iterdir(), tmp_path / "soft", tmp_path / "hard"]:
        before = path.read_bytes()
        assert "would overwrite the model's" in refused_run(model, *SHORT, option, path)
        assert path.read_bytes() == before


def test_output_never_replaces_the_prompt_or_other_output(tmp_path):
    prompt, both = tmp_path / "prompt", tmp_path / "both"
    prompt.write_text("hello")
    assert "the prompt file" in refused_run(TINY, "--prompt-file", prompt, "--logits-out", prompt)
    with prompt.open() as redirected:
        assert "standard input" in refused_run(TINY, "--router-trace", prompt, stdin=redirected)
    assert prompt.read_text() == "hello"
    assert "file of --logits-out" in refused_run(TINY, *SHORT, "--logits-out", both, "--router-trace", both)


def test_a_run_that_cannot_start_leaves_no_empty_file(tmp_path):
    assert "'abacus'" in refused_run(TINY, *SHORT, "--logits-out", tmp_path / "logits", "--device", "abacus")
    assert not (tmp_path / "logits").exists()


def test_earlier_output_survives_a_run_that_cannot_start(model, tmp_path):
    files = {option: tmp_path / option for option in ["--logits-out", "--router-trace", "--events-jsonl", "--trace"]}
    for path in files.values():
        path.write_text("earlier")
    options = [word for pair in files.items() for word in pair]
    assert "'abacus'" in refused_run(model, *SHORT, *options, "--device", "abacus")
    assert "cannot create" in refused_run(model, *SHORT, *options[:-1], tmp_path / "absent" / "trace")
    (model / SHARD).unlink()
    assert SHARD in refused_run(model, *SHORT, *options)
    assert {path.read_text() for path in files.values()} == {"earlier"}


def test_earlier_output_is_replaced_even_in_the_model_folder(model):
    (model / "logits").write_bytes(bytes(100_000))
    millrace("run", "--model-root", model, *SHORT, "--logits-out", model / "logits")
    assert (model / "logits").stat().st_size == 6 * VOCAB * 4
