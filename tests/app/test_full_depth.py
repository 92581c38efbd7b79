"""`benchmark --full-depth` and the tool that judges it, at the tiny checkpoint's sizes."""

import json
import subprocess
import sys

import pytest
from harness import BINARY, PATIENCE_SECONDS, REPOSITORY, TINY, millrace, refusal

from gpu_targets import TARGETS, verdict_of

pytestmark = pytest.mark.slow

SMALL = ["--config-from", TINY, "--device", "cpu", "--memory", "1GB", "--pool", "100kB", "--prompt-tokens", 6]
SHORT = [*SMALL, "--max-new", 3, "--warm-up", 2]


def gpu_targets(*arguments, program=BINARY):
    words = [sys.executable, "-I", "-S", REPOSITORY / "tools" / "gpu_targets.py", "--millrace", program, *arguments]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def results():
    lines = millrace("benchmark", "--full-depth", "--json", *SHORT).stdout.splitlines()
    return {result["case"]: result for result in map(json.loads, lines)}


def test_every_case_gives_a_labelled_line(results):
    assert list(results) == list(TARGETS)
    for case, result in results.items():
        assert "SYNTHETIC STAND-IN" in result["label"] and result["logits_agree"]
        assert not result["standard"] and not result["stand_in"]["full_size"]
        phase = result["prompt" if "prompt" in case else "decode"]
        assert phase["tokens"] == (6 if "prompt" in case else 3)
        assert phase["drive_bytes_per_second"] == pytest.approx(36e9 if case == "argodrive" else 33.5e9)
    assert results["resident"]["set_up"]["load_seconds"] > 0
    assert results["prompt"]["set_up"]["load_seconds"] == 0


def test_clients_share_each_pass():
    result = json.loads(millrace("benchmark", "--full-depth", "--json", "--case", "clients-8", *SHORT).stdout)
    assert result["settings"]["clients"] == 8 and result["logits_agree"]
    assert (result["decode"]["passes"], result["decode"]["tokens"]) == (3, 24)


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


def test_a_verdict_needs_the_full_size_and_every_part_of_the_target(results):
    assert verdict_of(results["argodrive"]) == "not the target's settings"

    def verdict(case, logits_agree=True, host_is_limit=False, **figures):
        result = results[case] | {
            "standard": True,
            "stand_in": {"full_size": True, "spine": "packed"},
            "logits_agree": logits_agree,
        }
        phase = "prompt" if "prompt" in case else "decode"
        return verdict_of(result | {phase: result[phase] | figures, "host": {"is_limit": host_is_limit}})

    assert verdict("argodrive", tokens_per_second=2.1, share_of_floor=0.88) == "met"
    assert verdict("argodrive", tokens_per_second=2.09, share_of_floor=0.99) == "MISSED"
    assert verdict("argodrive", tokens_per_second=3, share_of_floor=0.87) == "MISSED"
    assert verdict("long-prompt", seconds=55) == "met"
    assert verdict("long-prompt", seconds=56, host_is_limit=True) == "MISSED; the host is a limit"
    assert verdict("small-gpu") == "measured"
    assert verdict("resident", tokens_per_second=30) == "met"
    assert verdict("resident", tokens_per_second=30, floor_uploaded_bytes=1).startswith("INVALID")
    assert verdict("uncached", tokens_per_second=2, cache_hits=1).startswith("INVALID")
    assert verdict("prompt", logits_agree=False).startswith("INVALID")


def test_the_tool_prints_a_table_and_keeps_the_lines(tmp_path):
    process = gpu_targets("--case", "resident,prompt", "--limit", PATIENCE_SECONDS, "--out", tmp_path / "lines", *SHORT)
    assert process.returncode == 0, process.stderr
    assert "SYNTHETIC STAND-IN" in process.stdout and process.stdout.count("| not the target's settings |") == 2
    assert [json.loads(line)["case"] for line in (tmp_path / "lines").read_text().splitlines()] == [
        "resident",
        "prompt",
    ]


def test_the_tool_goes_on_after_a_case_that_hangs_or_fails(results, tmp_path):
    (tmp_path / "line").write_text(json.dumps(results["prompt"]) + "\n")
    program = tmp_path / "millrace"
    program.write_text(
        f'#!/bin/sh\ncase "$5" in resident*) exec sleep 1000;; uncached*) exit 3;; *) cat "{tmp_path}/line";; esac\n'
    )
    program.chmod(0o755)
    process = gpu_targets("--case", "resident,uncached,prompt", "--limit", 5, program=program)
    verdicts = [line.split(" | ")[-1] for line in process.stdout.splitlines()[-3:]]
    assert verdicts == ["stopped after 5 s |", "failed with status 3 |", "not the target's settings |"]
    assert process.returncode == 1
