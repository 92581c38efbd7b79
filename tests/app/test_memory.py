"""--memory, and the plan command."""

import json
import math
import re
import shutil

import pytest
from harness import GOLDEN, TINY, copy_model, millrace, notes, refusal, run_json

PROMPT = ["--prompt-ids", "5,6,7,8,9", "--max-new", 4, "--device", "cpu"]
# With every rate given, nothing is measured.
MACHINE = ["--device", "cpu", "--drive-rates", "13.6,7.1,7.1,5.7", "--memory-rate", 1000, "--arithmetic-rate", 50]
EXPERT_BYTES_A_TOKEN = 92 * 16 * 17_547_264


def plan_of(model, *arguments):
    return json.loads(millrace("plan", "--model-root", model, "--json", *MACHINE, *arguments).stdout)


def released_plan(tmp_path, *arguments):
    return json.loads(millrace("plan", "--json", *MACHINE, *arguments, env={"MILLRACE_ROOT": str(tmp_path)}).stdout)


def logits_of(model, tmp_path, *arguments):
    reply = run_json(model, *PROMPT, "--logits-out", tmp_path / "logits", *arguments)
    return (tmp_path / "logits").read_bytes(), reply["stats"]["decode"]


@pytest.mark.parametrize("name", ["tiny", "odd"])
@pytest.mark.parametrize("command", [None, "pack", "convert-spine-int8"])
def test_budgets_change_no_bit_and_stream_what_was_planned(tmp_path, name, command):
    model = copy_model(GOLDEN / name, tmp_path / "model")
    if command:
        millrace(command, "--model-root", model)
    spine = ["--spine", "int8" if command == "convert-spine-int8" else "auto"]
    expected, decode = logits_of(model, tmp_path, *spine)
    assert decode["trunk_bytes_read"] == 0
    roomy = plan_of(model, "--context", 1, *spine)
    for spare_bytes in [0, roomy["trunk"]["bytes"] // 4]:
        budget = ["--memory", roomy["host"]["minimum_bytes"] + spare_bytes, *spine]
        logits, decode = logits_of(model, tmp_path, *budget)
        assert logits == expected
        assert decode["trunk_bytes_read"] == 3 * plan_of(model, "--context", 9, *budget)["trunk"]["disk_bytes"] > 0


def test_the_trunk_streams_from_every_placed_drive(tmp_path):
    model = copy_model(TINY, tmp_path / "model")
    expected, _ = logits_of(model, tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
    millrace("place", "--model-root", model, "--drive", f"{tmp_path / 'a'}=1", "--drive", f"{tmp_path / 'b'}=1")
    logits, decode = logits_of(model, tmp_path, "--memory", plan_of(model, "--context", 1)["host"]["minimum_bytes"])
    assert logits == expected
    assert len(decode["drives"]) == 2
    assert min(drive["bytes_read"] for drive in decode["drives"]) > decode["trunk_bytes_read"] / 4 > 0


@pytest.mark.parametrize("command", [["run", *PROMPT], ["plan", "--context", 9, *MACHINE]])
def test_too_small_a_budget_is_refused_with_one_that_works(command):
    line = refusal(*command, "--model-root", TINY, "--memory", "1M")
    minimum = re.search(r"at least (\S+ \S+) of memory and the budget is 1.00 MB; raise --memory", line)
    millrace(*command, "--model-root", TINY, "--memory", minimum[1])


def test_a_context_beyond_the_budget_is_refused():
    least = plan_of(TINY, "--context", 1)["host"]["minimum_bytes"]
    arguments = ["--model-root", TINY, "--device", "cpu", "--memory", least]
    assert "a context of 200 tokens needs" in refusal("run", *arguments, "--prompt-ids", ",".join(["1"] * 200))
    assert "a context of 200 tokens needs" in refusal("plan", *arguments, "--context", 200)


def test_run_lowers_a_budget_that_the_machine_lacks():
    lines = notes(millrace("run", "--model-root", TINY, *PROMPT, "--memory", "900T", "--gpu-memory", "8G").stderr)
    assert "--memory 900 TB is more than" in lines[0]
    assert "--gpu-memory has no effect" in lines[1]


@pytest.mark.parametrize(("size", "size_bytes"), [("8G", 8e9), ("8GB", 8e9), ("8GiB", 2**33), ("7.5g", 7.5e9)])
def test_the_released_model_is_planned_with_nothing_downloaded(tmp_path, size, size_bytes):
    plan = released_plan(tmp_path, "--memory", size)
    parts = {key: value for key, value in plan["host"].items() if key not in ["budget_bytes", "minimum_bytes"]}
    assert sum(parts.values()) == plan["host"]["budget_bytes"] == size_bytes
    assert parts["unused_bytes"] < 2e8
    assert plan["gpu"] is None
    assert plan["decode"]["bytes_read"] == EXPERT_BYTES_A_TOKEN + plan["trunk"]["disk_bytes"] > 100e9
    assert plan["trunk"]["form"] == "packed"
    assert plan["decode"]["floor_seconds"] == pytest.approx(plan["decode"]["bytes_read"] / 33.5e9)
    assert plan["decode"]["limit"] == "drives"
    assert plan["decode"]["seconds"] > plan["decode"]["floor_seconds"]


def test_a_gpu_that_is_not_there_is_planned_with_its_link(tmp_path):
    rates = ["--link-rate", 12, "--cpu-memory-rate", 8, "--cpu-arithmetic-rate", 1]
    small = released_plan(tmp_path, "--packed", "--memory", "192G", "--gpu-memory", "24G", *rates)
    assert small["trunk"]["form"] == "packed"
    assert small["trunk"]["disk_bytes"] == 0
    assert small["decode"]["bytes_uploaded"] == EXPERT_BYTES_A_TOKEN + small["trunk"]["host_bytes"]
    assert small["decode"]["floor_seconds"] == pytest.approx(small["decode"]["bytes_uploaded"] / (12e9 + 8e9))
    assert small["drafted_decode"]["tokens_per_second"] > 1.2 * small["decode"]["tokens_per_second"]
    assert small["decode"]["limit"] == "link"

    large = released_plan(tmp_path, "--packed", "--memory", "70GiB", "--gpu-memory", "96G", "--draft", "off")
    assert large["rates"]["link"] == {"per_second": 25e9, "source": "assumed"}
    assert 0.05 < large["gpu_hit_rate"] < 0.2 < 0.48 < large["hit_rate"] < 0.55
    assert large["decode"]["bytes_read"] == pytest.approx(EXPERT_BYTES_A_TOKEN * (1 - large["hit_rate"]))
    assert large["prompt"]["passes"] == 1


def test_a_batch_is_predicted_in_waves_that_fill_both_memories(tmp_path):
    machine = ["--packed", "--memory", "70GiB", "--gpu-memory", "24G", "--draft", "off", "--link-rate", 50]
    machine += ["--cpu-memory-rate", 100, "--cpu-arithmetic-rate", 2, "--context", 100]
    plan = released_plan(tmp_path, *machine, "--batch-requests", 1000, "--reply-tokens", 200)
    batch, replies = plan["batch"], plan["batch"]["replies"]
    assert (batch["requests"], batch["prompt_tokens"], batch["reply_tokens"]) == (1000, 100_000, 200)
    assert 24e9 / 0.46e9 < batch["host_states"] < batch["sequences"] < (24e9 + 70 * 2**30) / 0.46e9
    assert batch["trunk_disk_bytes"] > 70e9 and plan["trunk"]["disk_bytes"] == 0
    assert replies["passes"] == 199 * math.ceil(1000 / batch["sequences"]) and replies["limit"] == "drives"
    assert replies["seconds"] > replies["floor_seconds"] == pytest.approx(replies["bytes_read"] / 33.5e9)
    assert batch["seconds"] == pytest.approx(batch["prompts"]["seconds"] + replies["seconds"])
    assert batch["tokens_per_second"] == pytest.approx(200_000 / batch["seconds"])
    assert batch["tokens_per_second"] > 3 * plan["decode"]["tokens_per_second"]

    alone = released_plan(tmp_path, *machine, "--batch-requests", 1, "--reply-tokens", 2)["batch"]
    assert alone["prompts"]["seconds"] == pytest.approx(plan["prompt"]["seconds"])
    assert alone["replies"]["seconds"] == pytest.approx(plan["decode"]["seconds"], 1e-3)


def test_a_batch_is_predicted_only_when_it_is_described():
    assert plan_of(TINY, "--context", 9)["batch"] is None
    text = millrace("plan", "--model-root", TINY, *MACHINE, "--context", 9, "--batch-requests", 3).stdout.decode()
    assert re.search(
        r"Predicted batch of 3 requests, with 27 prompt tokens.*\n.*in all, with 3 sequences at once", text
    )
    assert "--batch-requests" in refusal("plan", "--reply-tokens", 5, status=2)
    assert "--batch-requests" in refusal("plan", "--batch-requests", 0, status=2)


def test_plan_measures_what_it_is_not_told():
    text = millrace("plan", "--model-root", TINY, "--device", "cpu", "--context", 64).stdout.decode()
    assert text.count("(measured)") == 3
    assert re.search(r"Predicted decode: \S+ tokens/s.*generated routes", text)


def test_a_folder_with_only_a_config_is_planned_from_that(tmp_path):
    shutil.copyfile(TINY / "config.json", tmp_path / "config.json")
    assert plan_of(tmp_path, "--memory", "1G")["host"] == pytest.approx(
        plan_of(TINY, "--packed", "--memory", "1G")["host"], 1e-3
    )
    assert not plan_of(tmp_path, "--spine", "int8")["exact"]


def test_mistakes_in_a_plan_are_named(tmp_path):
    for option, value in [("--memory", "lots"), ("--drive-rates", "7,0"), ("--context", 0), ("--link-rate", -1)]:
        assert option in refusal("plan", option, value, status=2)
    assert "lower --context" in refusal("plan", "--model-root", TINY, "--context", 2**30)
    assert "--gpu-memory" in refusal("plan", "--model-root", TINY, *MACHINE, "--link-rate", 12)
    assert "absent" in refusal("plan", "--model-root", tmp_path / "absent")


@pytest.mark.parametrize(
    "words",
    [
        "setup --stream --disk-cache",
        "warm-expert-cache --disk-cache",
        "run --disk-cache",
        "run --memory",
        "plan --gpu-memory",
        "chat --cache",
        "serve --state-limit",
        "benchmark --full-depth --pool",
    ],
)
def test_a_size_without_its_unit_is_refused(words, hub, tmp_path):
    line = refusal(*words.split(), 300, status=2, env={"MILLRACE_ROOT": str(tmp_path / "model")} | hub.environment())
    assert f"{words.split()[-1]}: '300' has no unit; write 300GB" in line
    assert not (tmp_path / "model").exists()


def test_the_unit_that_a_refusal_offers_works(tmp_path):
    offered = re.search(r"write (\S+) or", refusal("plan", "--memory", 64, status=2))[1]
    assert released_plan(tmp_path, "--memory", offered)["host"]["budget_bytes"] == 64e9


def test_json_has_the_models_path_as_it_is(tmp_path):
    folder = tmp_path / ("it's\t" + "é" * 100) / ("x" * 250)
    folder.mkdir(parents=True)
    shutil.copyfile(TINY / "config.json", folder / "config.json")
    assert plan_of(folder)["model"] == str(folder)


def test_a_shared_memory_is_one_budget_that_a_gpu_works_in(tmp_path):
    machine = ["plan", "--json", "--packed", "--memory", "107GiB", "--drive-rates", 33.5]
    plan = json.loads(millrace(*machine, "--shared-memory", env={"MILLRACE_ROOT": str(tmp_path)}).stdout)
    parts = {key: value for key, value in plan["host"].items() if key not in ["budget_bytes", "minimum_bytes"]}
    assert plan["shared_memory"] and plan["gpu"] is None and sum(parts.values()) == 107 * 2**30
    assert plan["trunk"]["disk_bytes"] == plan["decode"]["bytes_uploaded"] == 0 < plan["hit_rate"]
    assert plan["rates"]["memory"]["source"] == "assumed" and "link" not in plan["rates"]
    assert "--gpu-memory" in refusal(*machine, "--shared-memory", "--gpu-memory", "8G", status=2)
