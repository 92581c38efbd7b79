"""Kimi K3.1 Pro, beside K3."""

import json

import numpy as np
import pytest
from harness import PRO, TINY, VOCAB, copy_model, expected, millrace, refusal
from installs import golden_logits, logits_of, make_drives, run_for_logits, serving, set_up
from servers import served

RELEASE = ("moonshotai/Kimi-K3.1-Pro", "80aff651e9b2d2f5b9f70f92a0a7a77054418e16")
DSPARK = ("Inferact/Kimi-K3.1-Pro-DSpark", "e4e6e6261e9f8b6d5f249f9627eb6b109d762d5f")
RATES = ["--drive-rates", 7, "--memory-rate", 90, "--arithmetic-rate", 1]


@pytest.fixture
def both():
    with serving(TINY) as hub:
        hub.add(RELEASE[0], PRO, RELEASE[1])
        yield hub


def test_a_packed_installation_gives_the_golden_logits(both, tmp_path):
    set_up(both, tmp_path, "--model", "k3.1-pro")
    logits, errors = run_for_logits(tmp_path, "--stats", ids=list(expected("k3.1", "ids")))
    assert abs(np.frombuffer(logits, "<f4").reshape(-1, VOCAB) - expected("k3.1", "logits")).max() < 1e-3
    assert "packed trunk" in errors and logits_of(tmp_path) == golden_logits("k3.1")
    millrace("doctor", "--model-root", tmp_path, "--deep")


def test_it_is_installed_beside_k3_on_the_same_drives_and_k3_stays_the_default(both, tmp_path):
    home = both.environment() | {"XDG_DATA_HOME": str(tmp_path)}
    drives = make_drives(tmp_path)
    millrace("setup", "--no-dspark", *drives, env=home)
    ready = millrace("setup", "--no-dspark", "--model", "K3.1-Pro", *drives, env=home).stdout.decode()
    assert "k3.1-pro" in ready.splitlines()[-1]
    for options, name in [([], "tiny"), (["--model", "k3"], "tiny"), (["--model", "k3.1-pro"], "k3.1")]:
        words = ["--prompt-ids", "5,6,7,8,9", "--max-new", 3, "--logits-out", tmp_path / "logits"]
        millrace("run", *options, *words, env=home)
        assert (tmp_path / "logits").read_bytes() == golden_logits(name)
        millrace("doctor", *options, env=home)


def test_a_folder_never_takes_the_other_model(both, tmp_path):
    set_up(both, tmp_path / "k3")
    assert "holds Kimi K3" in refusal("setup", "--model-root", tmp_path / "k3", "--model", "k3.1-pro", status=2)
    assert "k3.1-pro" in refusal("plan", "--model", "k4", status=2)
    assert b"not Kimi K3;" in set_up(both, tmp_path / "new", "--model", "k3", "--repo", RELEASE[0], status=1).stderr


def test_each_model_gets_its_own_drafter(both, tmp_path):
    (tmp_path / "drafter").mkdir()
    for name in ("config.json", "model-00001-of-000010.safetensors"):
        (tmp_path / "drafter" / name.replace("-00001-of-000010", "")).write_bytes((PRO / name).read_bytes())
    both.add(DSPARK[0], tmp_path / "drafter", DSPARK[1])
    root = copy_model(PRO, tmp_path / "root")
    millrace("setup-dspark", "--model-root", root, env=both.environment())
    assert json.loads((root / "k3-draft-dspark/millrace.origin").read_text())["commit"] == DSPARK[1]


def test_the_plan_counts_the_indexers_keys(tmp_path):
    def sequence_bytes(name, context):
        words = ["--json", "--memory", "400GB", "--draft", "off", "--context", context, *RATES]
        plan = millrace("plan", "--model", name, "--device", "cpu", *words, env={"XDG_DATA_HOME": str(tmp_path)})
        return json.loads(plan.stdout)["host"]["sequence_bytes"]

    for name, floats in [("k3", 576), ("k3.1-pro", 576 + 128)]:
        assert sequence_bytes(name, 256_000) - sequence_bytes(name, 128_000) == 128_000 * 24 * floats * 4


def test_synth_writes_it_and_the_server_names_it(tmp_path):
    millrace("synth", "--out", tmp_path, "--widths-from", PRO, "--layers", 4, "--experts", 4, "--vocab", VOCAB)
    with served(model=tmp_path) as server:
        assert [model["id"] for model in server.call("/v1/models")["data"]] == ["kimi-k3.1-pro"]
        assert server.chat("Hi", max_tokens=2)["usage"]["completion_tokens"] == 2
