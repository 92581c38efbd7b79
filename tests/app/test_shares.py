"""Each host stores only its share of the experts."""

import json
import shutil

import pytest
from groups import group_refusal, mpirun, needs_mpi, on_folders
from harness import GOLDEN, TINY, copy_model, writable_tensor
from installs import OFFLINE, PROMPT, RELEASE, RELEASE_COMMIT, flip_byte, folder_bytes, golden_logits, snapshot
from remedies import fine_tune

pytestmark = needs_mpi
CONFIG = json.loads((TINY / "config.json").read_text())["text_config"]
EXPERTS = CONFIG["num_experts"] * (CONFIG["num_hidden_layers"] - CONFIG["first_k_dense_replace"])


@pytest.fixture
def roots(tmp_path):
    return [tmp_path / name for name in ("a", "b", "c")]


def set_up(roots, *options, env=OFFLINE, **keywords):
    return mpirun(on_folders(roots, "setup", "--no-dspark", *options), env=env, **keywords)


def experts_in(root):
    return {path.name for path in root.rglob("*.expert")}


def logits_on(roots):
    ranks = on_folders(roots, "run", *PROMPT)
    process = mpirun([[*ranks[0], "--logits-out", roots[0].with_name("logits")], *ranks[1:]], env=OFFLINE)
    assert b"fetched" not in process.stderr
    return roots[0].with_name("logits").read_bytes()


def test_setup_downloads_the_model_once_and_each_host_keeps_a_share(hub, roots):
    assert b"under mpirun" in set_up(roots, env=hub.environment()).stdout
    assert hub.sent_bytes() == folder_bytes(TINY)
    shares = list(map(experts_in, roots))
    assert len(set.union(*shares)) == EXPERTS < sum(map(len, shares)) <= 1.75 * EXPERTS
    assert all(shares) and [path.name for path in roots[1].iterdir()] == ["millrace.share"]
    assert logits_on(roots) == golden_logits()
    assert b"every expert has a home" in mpirun(on_folders(roots, "doctor", "--deep")).stdout


def test_a_whole_copy_hands_shares_over_without_a_network_and_stays_whole(roots):
    copy_model(TINY, roots[0])
    before = snapshot(roots[0])
    assert b"(rank 2)" in set_up(roots, "--dry-run").stdout and not roots[1].exists()
    set_up(roots, "--copies", 1.2)
    assert 0 < len(experts_in(roots[1])) + len(experts_in(roots[2])) < 1.2 * EXPERTS and snapshot(roots[0]) == before
    assert logits_on(roots) == golden_logits()

    shutil.rmtree(roots[0])
    fine_tune(roots[0])
    for words in (["run", *PROMPT], ["setup"]):
        assert "(rank 1) has another checkpoint" in group_refusal(on_folders(roots, *words), env=OFFLINE)


def test_a_damaged_expert_is_never_used_and_doctor_and_setup_mend_it(hub, roots):
    roots = roots[:2]
    set_up(roots, "--copies", 1, env=hub.environment())
    flip_byte(next(roots[1].rglob("*.expert")), -1)
    line = group_refusal(on_folders(roots, "run", *PROMPT), env=OFFLINE)
    assert "(rank 1)" in line and "doctor --repair" in line
    assert b"run millrace setup under mpirun" in mpirun(on_folders(roots, "doctor", "--repair")).stdout
    hub.requests.clear()
    set_up(roots, "--copies", 1, env=hub.environment())
    assert hub.sent_bytes() > 0 and logits_on(roots) == golden_logits()


def test_a_share_of_version_one_opens(roots):
    copy_model(TINY, roots[0])
    shutil.copytree(GOLDEN.parent / "formats/share-1", roots[1])
    assert logits_on(roots[:2]) == golden_logits()
    assert b"share of host" in mpirun(on_folders(roots[:2], "doctor", "--deep")).stdout


def test_a_layer_that_fails_its_digest_is_kept_by_nobody(hub, roots, model):
    hub.add(RELEASE, model, RELEASE_COMMIT)
    tensor = writable_tensor(model, "model.layers.2.block_sparse_moe.experts.0.w1.weight_packed")
    tensor[0, 0] ^= 1
    ranks = on_folders(roots[:2], "setup", "--no-dspark")
    assert "layer 2 failed the Hub's checksum" in group_refusal(ranks, env=hub.environment())
    assert {name.partition("-")[0] for root in roots[:2] for name in experts_in(root)} == {"L1"}
    tensor[0, 0] ^= 1
    mpirun(ranks, env=hub.environment())
    assert logits_on(roots[:2]) == golden_logits()
