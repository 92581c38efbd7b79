"""What `plan` tells somebody who has yet to download or to buy."""

import json
import re

import pytest
from harness import REPOSITORY, TINY, millrace, refusal


@pytest.fixture
def plan(tmp_path):
    return lambda *words: millrace("plan", *words, env={"MILLRACE_ROOT": str(tmp_path)}).stdout.decode()


def test_a_named_machine_takes_nothing_from_this_one(plan):
    mac = json.loads(plan("--machine", "M5 Max", "--line-rate", 1000, "--json"))
    assert mac["machine"] == "m5-max" and mac["shared_memory"] and mac["trunk"]["form"] == "packed"
    assert {rate["source"] for rate in mac["rates"].values()} == {"maker"}
    outlook = mac["outlook"]
    assert outlook["download_bytes"] == pytest.approx(1.568e12, 1e-3)
    assert outlook["disk_bytes"] - outlook["download_bytes"] == pytest.approx(83e9, 0.02)
    assert outlook["download_seconds"] == pytest.approx(outlook["download_bytes"] * 8 / 1e9)
    assert outlook["reply_seconds"] == pytest.approx(500 * mac["decode"]["seconds"])
    assert mac["trunk"]["bytes"] / 14.5e9 < outlook["load_seconds"] < outlook["first_token_seconds"]
    assert 0.6 * outlook["reply_seconds"] < outlook["agent_turn_seconds"] < outlook["agent_first_turn_seconds"]
    assert [purchase["kind"] for purchase in outlook["purchases"]] == ["drive"]


def test_a_purchase_gives_what_was_promised(plan):
    def outlook(*words):
        return json.loads(plan("--machine", "rtx-4090", "--json", *words))["outlook"]

    purchases = outlook()["purchases"]
    promised = {purchase["kind"]: purchase["reply_seconds"] for purchase in purchases}
    assert list(promised.values()) == sorted(promised.values())
    assert outlook("--drive-rates", "7,7")["reply_seconds"] == promised["drive"]
    assert outlook("--memory", 60 * 10**9 + 64 * 2**30)["reply_seconds"] == promised["memory"]
    assert json.loads(plan("--machine", "rtx-5090", "--json"))["outlook"]["reply_seconds"] == promised["gpu"]
    last_lines = plan("--machine", "rtx-4090").splitlines()[-4:]
    assert "the drives" in last_lines[0] and purchases[0]["title"] in last_lines[-1]


def test_the_longest_context_is_the_last_that_fits(plan, tmp_path):
    machine = ["--machine", "rtx-3060", "--gpu-memory", "5GB", "--draft", "off", "--json"]
    outlook = json.loads(plan(*machine, "--context", 1))["outlook"]
    assert outlook["agent_turn_seconds"] is None
    plan(*machine, "--context", outlook["longest_context"])
    longer = ["plan", *machine, "--context", outlook["longest_context"] + 1]
    assert "needs" in refusal(*longer, env={"MILLRACE_ROOT": str(tmp_path)})


def test_this_machines_rates_are_not_mixed_in_without_a_word(plan):
    assert plan("--model-root", TINY, "--context", 9).startswith("Machine: this one\n")
    assert (
        "measured is this machine's own"
        in plan("--model-root", TINY, "--context", 9, "--memory", "9000GB").splitlines()[0]
    )


def test_mistakes_are_named():
    assert "m4-max, " in refusal("plan", "--machine", "m9", status=2)
    assert "--device" in refusal("plan", "--machine", "m1-max", "--device", "cpu", status=2)
    assert "--memory" in refusal("plan", "--model-root", TINY, "--machine", "m1-max", "--gpu-memory", "8G")


@pytest.mark.parametrize(
    "row",
    re.findall(r"^\| `(--machine .*?)` \| (.*) \|$", (REPOSITORY / "README.md").read_text(), re.M),
    ids=lambda row: row[0],
)
def test_the_readme_has_what_plan_predicts(plan, row):
    outlook = json.loads(plan(*row[0].split(), "--json"))["outlook"]
    minutes = [f"{round(outlook[name] / 60)} min" for name in ["reply_seconds", "agent_turn_seconds"]]
    assert row[1].split(" | ")[-3:] == [f"{round(outlook['first_token_seconds'])} s", *minutes]
