import hashlib
import json
import re
import resource
import shutil
import subprocess

import numpy as np
import pytest
from harness import (
    REPOSITORY,
    TINY,
    command,
    copy_model,
    edit_config,
    environment,
    millrace,
    notes,
    refusal,
    run_json,
    writable_tensor,
)

COMMAND = "convert-experts-scale4"


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Has experts that are wide enough for packing to save pages, and some scales far from the others."""
    folder = tmp_path_factory.mktemp("wide")
    widths = copy_model(TINY, folder / "widths")
    edit_config(widths, routed_expert_hidden_size=1024, moe_intermediate_size=1024)
    millrace("synth", "--out", folder / "model", "--widths-from", widths, "--layers", 2, "--experts", 4)
    for expert in range(4):
        name = f"model.layers.1.block_sparse_moe.experts.{expert}.w2.weight_scale"
        scales = writable_tensor(folder / "model", name).reshape(-1)
        scales[::301] = np.arange(len(scales[::301]))
    return folder / "model"


@pytest.fixture
def placed(wide, tmp_path):
    model = copy_model(wide, tmp_path / "model")
    for name in "ab":
        (tmp_path / name).mkdir()
    millrace("place", "--model-root", model, "--drive", f"{tmp_path}/a=3", "--drive", f"{tmp_path}/b=1", "--move")
    return model


def convert(model, *options):
    return notes(millrace(COMMAND, "--model-root", model, *options).stderr)[-1]


def logits_and_bytes_read(model, scratch, *options):
    result = run_json(model, "--prompt-ids", "5,99,300,7", "--max-new", 3, "--logits-out", scratch / "logits", *options)
    return (scratch / "logits").read_bytes(), result["stats"]["expert_bytes_read"]


def digests_of_shards(model):
    return [hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in sorted(model.glob("*.safetensors"))]


def test_packed_scales_give_the_same_logits_from_fewer_bytes(wide, placed, tmp_path):
    right, plain_bytes = logits_and_bytes_read(wide, tmp_path, "--cache", 0)
    assert re.search(r"are packed; .* [34]\.\d\d% less", convert(placed))
    logits, packed_bytes = logits_and_bytes_read(placed, tmp_path, "--cache", 0)
    assert logits == right
    assert packed_bytes < 0.97 * plain_bytes
    for options in [[], ["--read-ahead", 4], ["--mirror", wide]]:
        assert logits_and_bytes_read(placed, tmp_path, *options)[0] == right

    assert "as released" in convert(placed, "--undo")
    assert logits_and_bytes_read(placed, tmp_path, "--cache", 0) == (right, plain_bytes)
    experts = json.loads(millrace(COMMAND, "--model-root", placed, "--json").stdout)["experts"]
    assert experts["stored_bytes"] / experts["shipped_bytes"] == pytest.approx(packed_bytes / plain_bytes, abs=0.005)
    millrace("place", "--model-root", placed, "--restore")
    assert digests_of_shards(placed) == digests_of_shards(wide)


def test_pack_includes_the_scales_and_undoes_them(wide, placed, tmp_path):
    right, plain_bytes = logits_and_bytes_read(wide, tmp_path)
    millrace("pack", "--model-root", placed)
    logits, packed_bytes = logits_and_bytes_read(placed, tmp_path)
    assert logits == right
    assert packed_bytes < 0.97 * plain_bytes
    millrace("pack", "--model-root", placed, "--undo")
    assert logits_and_bytes_read(placed, tmp_path) == (right, plain_bytes)


def test_a_failed_write_loses_nothing_and_resumes(wide, placed, tmp_path):
    right, _ = logits_and_bytes_read(wide, tmp_path)
    limit = max(path.stat().st_size for path in tmp_path.glob("*/millrace-*/extents"))
    failed = subprocess.run(
        command(COMMAND, "--model-root", placed),
        capture_output=True,
        env=environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert failed.returncode == 1
    assert "extents" in notes(failed.stderr)[-1]
    assert logits_and_bytes_read(placed, tmp_path)[0] == right
    assert "are packed" in convert(placed)
    assert logits_and_bytes_read(placed, tmp_path)[0] == right


def test_a_model_that_is_not_placed_or_does_not_shrink(model, tmp_path):
    assert "run millrace place first" in refusal(COMMAND, "--model-root", model)
    assert "as released" in convert(model, "--undo")
    millrace("place", "--model-root", model, "--drive", f"{tmp_path}=1")
    assert "would save nothing" in convert(model)


def test_the_stored_sample_gives_back_its_shards(tmp_path):
    """It was written once, and must open in every later release."""
    sample = shutil.copytree(REPOSITORY / "tests/data/formats/scales-1", tmp_path / "sample")
    model = sample / "model"
    logits, packed_bytes = logits_and_bytes_read(model, tmp_path)
    # Moving a packed extent packs it again, which must give the recorded size.
    (tmp_path / "other").mkdir()
    millrace("place", "--model-root", model, "--drive", f"{tmp_path}/other=1")
    millrace("place", "--model-root", model, "--restore")
    assert digests_of_shards(model) == ["5c9a90b03b81e012", "b6bae02674c730a5"]
    plain_logits, plain_bytes = logits_and_bytes_read(model, tmp_path)
    assert plain_logits == logits
    assert plain_bytes > packed_bytes
