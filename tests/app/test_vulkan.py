"""The commands on the Vulkan GPU that scripts/test-vulkan names, which is a software one."""

import json
import os

import pytest
from harness import TINY, millrace, refusal

GPU = os.environ.get("MILLRACE_TEST_VULKAN_GPU")
NO_CUDA = {"CUDA_VISIBLE_DEVICES": ""}

pytestmark = pytest.mark.skipif(not GPU, reason="scripts/test-vulkan runs these")


def run(tmp_path, device, *arguments):
    """Its notices and statistics, and its logits."""
    logits = tmp_path / "logits.f32"
    process = millrace("run", "--device", device, "--stats", "--logits-out", logits, *arguments, env=NO_CUDA)
    return process.stderr.decode(), logits.read_bytes()


def on_tiny(tmp_path, device, *arguments):
    return run(tmp_path, device, "--model-root", TINY, "--prompt-ids", "5,6,7", "--max-new", 3, *arguments)


@pytest.mark.parametrize("device", ["vulkan", f"vulkan:{GPU}", "cpu,vulkan", "vulkan,vulkan"])
def test_every_list_gives_the_cpus_logits(device, tmp_path):
    report, logits = on_tiny(tmp_path, device, "--memory", "2G")
    assert logits == on_tiny(tmp_path, "cpu")[1]
    assert "layers on Vulkan GPU" in report
    assert ("helped by" in report) == ("," in device)
    assert ("sharing the host's memory" in report) == ("," not in device)


def test_the_demo_with_its_drafters_gives_the_cpus_logits(tmp_path):
    demo = ["--demo", "--chat", "--prompt", "What is 347 + 285?"]
    assert run(tmp_path, "vulkan", *demo)[1] == run(tmp_path, "cpu", *demo)[1]


def test_the_self_test_runs_once_and_doctor_shows_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert "testing Vulkan GPU" in on_tiny(tmp_path, "vulkan")[0]
    assert "testing" not in on_tiny(tmp_path, "vulkan")[0]
    findings = json.loads(millrace("doctor", "--runtime-only", "--json").stdout)["findings"]
    [vulkan] = [finding for finding in findings if finding["subject"] == "vulkan"]
    assert vulkan["status"] == "ok" and "gives the CPU's bits" in vulkan["detail"]


def test_auto_passes_over_software_without_testing_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    report, _ = on_tiny(tmp_path, "auto")
    assert "layers on CPU" in report and "only a software driver" in report and "testing" not in report


def test_a_number_beyond_the_gpus_is_refused():
    assert "choose from 0 to" in refusal("run", "--model-root", TINY, "--prompt-ids", "5", "--device", "vulkan:9")


def test_plan_and_the_stand_in_know_that_memory_is_shared():
    plan = json.loads(millrace("plan", "--model-root", TINY, "--device", "vulkan", "--drive-rates", 7, "--json").stdout)
    assert plan["shared_memory"] and plan["gpu"] is None and plan["rates"]["memory"]["source"] == "measured"
    short = ["--config-from", TINY, "--prompt-tokens", 6, "--max-new", 2, "--warm-up", 1]
    lines = millrace("benchmark", "--full-depth", "--json", "--device", "vulkan", *short).stdout.splitlines()
    results = [json.loads(line) for line in lines]
    assert [result["case"] for result in results] == ["resident", "uncached", "prompt", "long-prompt"]
    assert all(result["logits_agree"] and result["link_bytes_per_second"] == 0 for result in results)
