import json
import resource
import signal

import numpy as np
import pytest
from harness import GOLDEN, TINY, VOCAB, copy_model, millrace, notes, refusal, run_json, started
from test_place import files_under, logits, run_arguments

PROMPT = ["--prompt-ids", "5,99,300", "--max-new", 1]


def pack(model, *options, name="pack"):
    return json.loads(millrace(name, "--model-root", model, "--json", *options).stdout)


def place_on_two_drives(model):
    drives = [model.parent / name for name in "ab"]
    for drive in drives:
        drive.mkdir()
    millrace("place", "--model-root", model, "--drive", f"{drives[0]}=2", "--drive", f"{drives[1]}=1", "--move")


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["tiny", "odd"])
def test_logits_are_the_same_bytes_packed_and_placed(name, tmp_path):
    model = copy_model(GOLDEN / name, tmp_path / "model")
    right = logits(model, tmp_path)
    trunk = pack(model)["trunk"]
    assert trunk["exact"] and trunk["stored_bytes"] < trunk["shipped_bytes"]
    assert logits(model, tmp_path) == right
    assert logits(model, tmp_path, "--spine", "bf16") == right
    place_on_two_drives(model)
    assert logits(model, tmp_path) == right
    assert pack(model)["trunk"] == trunk
    assert logits(model, tmp_path) == right
    assert run_json(model, *PROMPT)["spine"] == "packed"
    assert "spine" not in run_json(model, *PROMPT, "--spine", "bf16")


def test_undo_leaves_the_original_files(model):
    before = files_under(model)
    pack(model, name="pack-spine")
    assert pack(model)["trunk"]["packs_written"] == 0
    assert pack(model, "--undo")["trunk"]["freed_bytes"] > 2e6
    assert files_under(model) == before | {model / "millrace.lock": b""}
    assert not (model / "millrace.packs").exists()
    assert pack(model, "--undo")["trunk"]["freed_bytes"] == 0


def test_pack_does_both_halves_of_a_placed_model_and_pack_spine_one(model):
    assert pack(model)["experts"] is None
    place_on_two_drives(model)
    assert list(pack(model, name="pack-spine")) == ["trunk"]
    assert set(pack(model)["experts"]) == {"shipped_bytes", "stored_bytes"}
    pack(model, "--undo")
    millrace("place", "--model-root", model, "--restore")
    for shard in TINY.glob("*.safetensors"):
        assert (model / shard.name).read_bytes() == shard.read_bytes()


@pytest.mark.parametrize("offset", [20, 50_000])
def test_a_damaged_pack_is_named_and_the_output_stays_right(offset, model, tmp_path):
    right = logits(model, tmp_path)
    pack(model)
    flip_bit(model / "millrace.packs" / "bf16-layer-003.pack", offset)
    [line] = notes(millrace(*run_arguments(model), "--logits-out", tmp_path / "damaged").stderr)
    assert "bf16-layer-003.pack" in line and "damaged" in line and "run millrace pack" in line
    assert (tmp_path / "damaged").read_bytes() == right
    assert pack(model)["trunk"]["packs_written"] == 1
    assert notes(millrace(*run_arguments(model)).stderr) == []


def test_a_kill_loses_no_finished_pack(tmp_path):
    model = tmp_path / "model"
    millrace("synth", "--out", model, "--widths-from", TINY, "--layers", 120, "--experts", 4)
    right = logits(model, tmp_path)
    with started("pack", "--model-root", model) as process:
        while not (model / "millrace.packs" / "bf16-layer-002.pack").exists():
            assert process.poll() in (None, 0)
        process.send_signal(signal.SIGKILL)
    made = len(list(model.glob("millrace.packs/*.pack")))
    assert logits(model, tmp_path) == right
    assert pack(model)["trunk"]["packs_written"] == 121 - made
    assert not list(model.rglob("*.partial"))
    assert logits(model, tmp_path) == right


def test_a_failed_write_names_the_file_and_leaves_nothing(model):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "bf16-layer-000.pack" in refusal("pack", "--model-root", model, preexec_fn=limit_files)
    assert not list(model.glob("millrace.packs/*"))


def test_output_never_overwrites_a_pack(model):
    pack(model)
    path = model / "millrace.packs" / "bf16-head.pack"
    assert "would overwrite a pack" in refusal(*run_arguments(model), "--logits-out", path)


def test_int8_is_only_on_request_and_labelled_inexact(model, tmp_path):
    right = logits(model, tmp_path)
    assert "run millrace convert-spine-int8" in refusal(*run_arguments(model), "--spine", "int8")
    assert "auto, bf16 or int8" in refusal(*run_arguments(model), "--spine", "int4", status=2)
    assert pack(model, name="convert-spine-int8")["trunk"]["exact"] is False
    assert logits(model, tmp_path) == right

    rounded = logits(model, tmp_path, "--spine", "int8")
    exact_row, rounded_row = (np.frombuffer(data, "<f4", VOCAB) for data in [right, rounded])
    assert 0 < np.linalg.norm(rounded_row - exact_row) < 0.2 * np.linalg.norm(exact_row)
    for arguments in [run_arguments(model), ["benchmark", "--model-root", model, "--prompt-tokens", 4, "--reps", 1]]:
        process = millrace(*arguments, "--spine", "int8", "--json")
        assert json.loads(process.stdout).items() >= {("spine", "int8"), ("exact", False)}
        assert b"inexact" in process.stderr

    flip_bit(model / "millrace.packs" / "int8-head.pack", 5000)
    assert "int8-head.pack" in refusal(*run_arguments(model), "--spine", "int8")
