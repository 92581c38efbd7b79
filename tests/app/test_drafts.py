"""The demo model, and drafts as a user meets them."""

import json
import shutil

import pytest
from harness import GOLDEN, REPOSITORY, TINY, copy_model, millrace, notes, refusal, run_json

DEMO = REPOSITORY / "demo"
EDIT = "Replace Mia with Zoe in: One day, Mia found a red key under a tree. Mia picked it up and looked around."


def held_out(*kinds):
    entries = map(json.loads, (GOLDEN / "demo.prompts.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["kind"] in kinds]


def ask(prompt, *arguments):
    return json.loads(millrace("run", "--demo", "--chat", "--json", "--prompt", prompt, *arguments).stdout)


@pytest.mark.parametrize("kind", ["fact", "story", "arithmetic", "copy", "edit", "unknown"])
def test_the_demo_answers_prompts_that_it_was_not_trained_on(kind):
    entries = held_out(kind)
    right = [entry["answer"] in ask(entry["request"]["messages"][0]["content"])["text"] for entry in entries]
    assert sum(right) >= len(entries) - 1


def test_the_demo_is_small_and_uses_its_experts_evenly(tmp_path):
    assert sum(path.stat().st_size for path in DEMO.rglob("*") if path.is_file()) <= 16e6
    used = set()
    for entry in held_out("story", "edit", "arithmetic")[::3]:
        ask(entry["request"]["messages"][0]["content"], "--router-trace", tmp_path / "routes")
        routes = map(json.loads, (tmp_path / "routes").read_text().splitlines())
        used |= {(route["layer"], expert) for route in routes for expert in route["experts"]}
    assert len(used) >= 0.98 * 4 * 256


@pytest.mark.parametrize("sampling", [[], ["--temperature", 1.5, "--seed", 4]])
def test_drafts_change_no_output_file(tmp_path, sampling):
    def outputs(*drafts):
        files = ["--logits-out", tmp_path / "logits", "--router-trace", tmp_path / "routes"]
        result = ask(EDIT, *sampling, *drafts, *files)
        return result["stats"], (result["ids"], (tmp_path / "logits").read_bytes(), (tmp_path / "routes").read_bytes())

    plain, expected = outputs("--draft", "off")
    assert (plain["drafted"], plain["accepted"], plain["tokens_per_pass"]) == (0, 0, 1)
    assert outputs()[1] == expected
    for drafter in ("copy", "dspark"):
        stats, actual = outputs("--draft", drafter, "--draft-width", 7)
        assert actual == expected
        assert stats["drafted"] > stats["accepted"] > 10
        assert stats["decode"]["tokens"] == plain["decode"]["tokens"] == stats["decode"]["passes"] + stats["accepted"]
        assert stats["tokens_per_pass"] == pytest.approx(stats["decode"]["tokens"] / stats["decode"]["passes"])


def test_a_chat_drafts_in_every_turn():
    messages = f"{EDIT}\nWhat is 12 + 30?\n".encode()
    plain = millrace("chat", "--demo", "--draft", "off", input=messages)
    drafted = millrace("chat", "--demo", "--draft", "dspark", "--draft-width", 4, "--stats", input=messages)
    assert drafted.stdout == plain.stdout and b"42" in plain.stdout
    counts = [line for line in notes(drafted.stderr) if line.startswith("  drafts: ")]
    assert len(counts) == 2 and not any(" 0 accepted" in line for line in counts)


def notices_of_run(model, *arguments):
    words = ["--prompt", "The capital of France is", "--max-new", 6, "--draft-width", 3, *arguments]
    process = millrace("run", "--model-root", model, "--json", *words)
    assert json.loads(process.stdout)["ids"] == run_json(model, *words[:4], "--draft", "off")["ids"]
    return notes(process.stderr)


def test_a_missing_drafter_is_a_notice_only_when_it_is_named():
    assert notices_of_run(TINY) == []
    for name in ("dspark", "qwen"):
        [notice] = notices_of_run(TINY, "--draft", name)
        assert f"not installed; run millrace setup-{name}" in notice


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-999])


def fill_with_nan(path):
    path.write_bytes(path.read_bytes()[:-9000] + b"\xff" * 9000)


def change_config(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("k3-draft-dspark/model.safetensors", cut_short, "dspark is left out"),
        ("k3-draft-dspark/model.safetensors", fill_with_nan, "dspark failed"),
        ("k3-draft-dspark/config.json", change_config(hidden_size=7168), "hidden_size"),
        ("k3-draft-dspark/config.json", change_config(markov_rank=8), "implies BF16"),
        ("k3-draft-dspark/config.json", change_config(target_layer_ids=[2, 0, 4]), "ascending"),
        ("k3-draft-qwen3-1.7b/tokenizer.json", cut_short, "qwen-1.7b is left out"),
        ("k3-draft-qwen3-1.7b/tokenizer.json", change_config(model=3), "not Qwen's tokenizer"),
        ("k3-draft-qwen3-1.7b/model.safetensors", fill_with_nan, "qwen-1.7b failed"),
    ],
)
def test_a_damaged_drafter_leaves_k3_running(tmp_path, file, damage, cause):
    model = copy_model(DEMO, tmp_path / "model")
    shutil.copytree(GOLDEN / "qwen", model / "k3-draft-qwen3-1.7b")
    damage(model / file)
    [notice] = notices_of_run(model, "--draft", "qwen" if "qwen" in file else "dspark")
    assert cause in notice


def test_options_that_make_no_sense_are_refused():
    assert "auto, off, copy" in refusal("run", "--demo", "--prompt", "a", "--draft", "eagle", status=2)
    assert "0 to 64" in refusal("run", "--demo", "--prompt", "a", "--draft-width", 65, status=2)
    assert "drop one" in refusal("run", "--demo", "--model-root", TINY, "--prompt", "a", status=2)
