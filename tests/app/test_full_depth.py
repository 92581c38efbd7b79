"""`benchmark --full-depth` and its driver in bench/, at the tiny checkpoint's sizes."""

import json
import shutil
import subprocess
import sys

import pytest
from harness import BINARY, PATIENCE_SECONDS, REPOSITORY, TINY, environment, millrace, refusal

pytestmark = pytest.mark.slow

SMALL = ["--config-from", TINY, "--device", "cpu", "--memory", "1GB", "--pool", "100kB", "--prompt-tokens", 6]
SHORT = [*SMALL, "--max-new", 3, "--warm-up", 2]


def driver(*arguments, program=BINARY, repository=REPOSITORY):
    """With the standard library alone, as on a GPU machine that has nothing installed."""
    words = list(map(str, [sys.executable, "-E", "-S", repository / "bench" / "main.py", *arguments]))
    variables = environment(MILLRACE_BINARY=str(program))
    return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


def saved(path, *results):
    path.write_text("".join(json.dumps(result) + "\n" for result in results))
    return path


@pytest.fixture(scope="module")
def results():
    lines = millrace("benchmark", "--full-depth", "--json", *SHORT).stdout.splitlines()
    return {result["case"]: result for result in map(json.loads, lines)}


def test_every_case_gives_a_labelled_line(results):
    assert list(results) == ["resident", "uncached", "prompt", "long-prompt", "argodrive", "small-gpu", "gaming-pc"]
    for case, result in results.items():
        assert "SYNTHETIC STAND-IN" in result["label"] and result["logits_agree"]
        assert not result["standard"] and not result["stand_in"]["full_size"]
        phase = result["prompt" if "prompt" in case else "decode"]
        assert phase["tokens"] == (6 if "prompt" in case else 3)
        assert phase["drive_bytes_per_second"] == pytest.approx(
            {"argodrive": 36e9, "gaming-pc": 14e9}.get(case, 33.5e9)
        )
    assert results["resident"]["set_up"]["load_seconds"] > 0
    assert results["prompt"]["set_up"]["load_seconds"] == 0


def test_clients_share_each_pass():
    result = json.loads(millrace("benchmark", "--full-depth", "--json", "--case", "clients-8", *SHORT).stdout)
    assert result["settings"]["clients"] == 8 and result["logits_agree"]
    assert (result["decode"]["passes"], result["decode"]["tokens"]) == (3, 24)


def test_a_batch_fills_the_budget_and_keeps_to_it(tmp_path):
    config = json.loads((TINY / "config.json").read_text())
    config.get("text_config", config)["linear_attn_config"] |= {"num_heads": 16, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = ["benchmark", "--full-depth", "--case", "batch", "--config-from", tmp_path, "--device", "cpu"]
    words += ["--memory", "1.5GB", "--pool", "100kB", "--max-new", 1]
    result = json.loads(millrace(*words, "--json").stdout)
    settings, decode = result["settings"], result["decode"]
    assert 16 < settings["clients"] < 256 and result["logits_agree"]
    assert (decode["passes"], decode["tokens"]) == (1, settings["clients"])
    assert 1e9 < settings["sequence_bytes"] < result["host"]["peak_resident_bytes"] < 1.5e9


def test_the_text_of_a_batch_has_its_sequences():
    assert b"batch: 256 sequences" in millrace("benchmark", "--full-depth", "--case", "batch", *SHORT).stdout


def test_a_synthetic_context_is_attended_to_and_labelled():
    words = ["benchmark", "--full-depth", "--case", "uncached,context-1k", *SHORT]
    short, long = map(json.loads, millrace(*words, "--json").stdout.splitlines())
    assert long["settings"]["synthetic_context_positions"] == 1000
    assert long["logits_checksum"] != short["logits_checksum"] and long["logits_agree"]
    assert long["decode"]["floor_arithmetic_seconds"] > short["decode"]["floor_arithmetic_seconds"]
    assert b"1000 positions of SYNTHETIC state" in millrace(*words).stdout


def test_drafts_are_timed_at_every_width_and_labelled():
    words = ["benchmark", "--full-depth", "--case", "drafts", "--config-from", REPOSITORY / "demo", "--device", "cpu"]
    trial = json.loads(millrace(*words, "--json").stdout)["drafts"]
    assert trial["injected_acceptance"] and trial["block_rows"] == 64
    coding = trial["texts"]["coding"]
    assert len(coding["auto_widths"]) == 4
    assert coding["fixed_tokens_per_second"][7] * trial["width_seconds"][7] == pytest.approx(4.73)
    assert b"acceptance: INJECTED" in millrace(*words).stdout


def test_the_text_says_what_is_not_real():
    text = millrace("benchmark", "--full-depth", "--case", "uncached", "--case", "prompt", *SHORT).stdout.decode()
    assert text.count("SYNTHETIC STAND-IN") == 3 and text.count("% of the floor") == 2
    assert all(word in text for word in ["NOT at full size", "EMULATED", "INJECTED", "changed by options"])


@pytest.mark.parametrize(
    "arguments",
    [
        ["--case", "prompt"],
        ["--pool", "1GB"],
        ["--full-depth", "--case", "prompt,fastest"],
        ["--full-depth", "--spine", "int8"],
        ["--full-depth", "--reps", "2"],
        ["--full-depth", "--arm", "default"],
        ["--full-depth", "--model-root", "somewhere"],
    ],
)
def test_options_that_do_not_go_together_are_refused(arguments):
    assert arguments[-2] in refusal("benchmark", *arguments, status=2)


def test_what_does_not_fit_is_refused_at_once():
    assert "--memory" in refusal("benchmark", "--full-depth", "--memory", "900000GB")
    assert "context" in refusal(
        "benchmark", "--full-depth", "--config-from", TINY, "--prompt-tokens", 1_000_000, "--max-new", 1_000_000
    )


def test_a_result_that_does_not_show_its_case_is_marked(results, tmp_path):
    def outcome(case, changes=None, **figures):
        result = results[case] | {"standard": True, "stand_in": {"full_size": True, "spine": "packed"}}
        result |= {"host": result["host"] | {"is_limit": False}} | (changes or {})
        if figures:
            result["decode"] = result["decode"] | figures
        process = driver("full-depth", "--case", case, "--results", saved(tmp_path / "lines", result))
        return process.returncode, process.stdout.partition(f"- `{case}`: ")[2].strip()

    assert outcome("resident") == (0, "")
    assert outcome("prompt", {"host": {"is_limit": True}}) == (0, "the host is a limit")
    for stand_in in [{"full_size": False, "spine": "packed"}, {"full_size": True, "spine": "bf16"}]:
        assert outcome("prompt", {"stand_in": stand_in}) == (0, "not the standard size or settings")
    assert outcome("prompt", {"standard": False}) == (0, "not the standard size or settings")
    assert outcome("resident", floor_uploaded_bytes=1) == (1, "INVALID: weights were moved")
    assert outcome("uncached", cache_hits=1) == (1, "INVALID: a cache had hits")
    assert outcome("prompt", {"logits_agree": False}) == (1, "INVALID: the logits differ")


def test_the_driver_prints_a_table_and_keeps_the_lines(tmp_path):
    lines = tmp_path / "lines"
    process = driver("full-depth", "--case", "resident,prompt", "--limit", PATIENCE_SECONDS, "--out", lines, *SHORT)
    assert process.returncode == 0, process.stderr
    assert "SYNTHETIC STAND-IN" in process.stdout and process.stdout.count("% of the floor |") == 2
    assert process.stdout.count("not the standard size or settings") == 2
    assert [json.loads(line)["case"] for line in lines.read_text().splitlines()] == ["resident", "prompt"]


def test_the_driver_goes_on_after_a_case_that_hangs_or_fails(results, tmp_path):
    line = saved(tmp_path / "line", results["prompt"])
    program = tmp_path / "millrace"
    program.write_text(
        f'#!/bin/sh\ncase "$5" in resident*) exec sleep 1000;; uncached*) exit 3;; *) cat "{line}";; esac\n'
    )
    program.chmod(0o755)
    process = driver("full-depth", "--case", "resident,uncached,prompt", "--limit", 5, program=program)
    assert process.stderr.splitlines()[:2] == ["resident: stopped at its time limit", "uncached: failed with status 3"]
    assert "| prompt |" in process.stdout
    assert process.returncode == 1 and "no valid result for resident, uncached" in process.stderr


def test_recording_replaces_one_block_and_only_with_valid_results(results, tmp_path):
    for folder in ["bench", "docs/reference"]:
        shutil.copytree(REPOSITORY / folder, tmp_path / folder)
    page = tmp_path / "docs" / "reference" / "performance.md"
    old = page.read_text()

    def record(*lines):
        return driver("record", "full-depth", "--results", saved(tmp_path / "lines", *lines), repository=tmp_path)

    assert record(*results.values(), results["prompt"] | {"logits_agree": False}).returncode == 1
    assert page.read_text() == old

    assert record(*results.values()).returncode == 0
    before, marker, rest = old.partition("<!-- full-depth -->\n")
    after = rest[rest.index("<!-- end -->") :]
    new = page.read_text()
    assert new.startswith(f"{before}{marker}On CPU") and new.endswith(after)
    assert "| Case | Work | Measured |" in new and new.count("not the standard size or settings") == len(results)
