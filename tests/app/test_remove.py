"""`storage` and `remove`."""

import json
import os
import shutil

import pytest
from harness import TINY, copy_model, millrace, notes, refusal, started
from installs import as_deltafin, contents, golden_logits, logits_of, make_drives, set_up, snapshot
from remedies import last_error, named_path, place, unmount
from servers import DEMO, served, until


@pytest.fixture(autouse=True)
def no_usual_model(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))


def listed(home, *options):
    """Those of this test, by their folders' names."""
    found = json.loads(millrace("storage", "--json", *options).stdout)["installations"]
    return {os.path.basename(entry["root"]): entry for entry in found if entry["root"].startswith(str(home))}


def remove(root, *options, **keywords):
    return millrace("remove", "--model-root", root, "--yes", *options, **keywords)


def taken_bytes(files):
    return sum(path.stat().st_blocks * 512 for path in files)


def installed(hub, tmp_path, name="model"):
    set_up(hub, tmp_path / name, *make_drives(tmp_path))
    return tmp_path / name


@pytest.mark.parametrize("kind", ["full", "stream", "placed"])
def test_all_that_setup_made_is_listed_and_then_goes(hub, tmp_path, kind):
    root = tmp_path / "model"
    hub.add("Inferact/Kimi-K3-DSpark", DEMO / "k3-draft-dspark", "cf6b8244620e7ea4b0651d214f28e89eac75bed6")
    options = make_drives(tmp_path) if kind == "placed" else [f"--{kind}"]
    millrace("setup", "--model-root", root, *options, env=hub.environment())
    logits_of(root, hub=hub)
    before = snapshot(tmp_path)
    assert listed(tmp_path)["model"]["bytes"] == taken_bytes(before)
    assert f"{root}/k3-draft-dspark: a drafter" in millrace("storage").stdout.decode()

    shown = millrace("remove", "--model-root", root, "--dry-run").stdout
    unasked = millrace("remove", "--model-root", root, input=b"yes\n", status=1)
    assert "--yes" in notes(unasked.stderr)[-1] and snapshot(tmp_path) == before
    assert remove(f"{root}/").stdout == shown == unasked.stdout
    assert [path for path in tmp_path.rglob("*") if not path.name.startswith("drive")] == []
    assert listed(tmp_path) == {} and "millrace storage" in refusal("remove", "--model-root", root)


def test_the_users_files_and_another_models_stay(hub, tmp_path):
    other = installed(hub, tmp_path, "other")
    kept = snapshot(tmp_path)
    root = installed(hub, tmp_path)
    folder = next(path.parent for path in tmp_path.glob("drive0/*/extents") if path not in kept)
    for path in [root / "notes.txt", root / "config.json.replaced", folder / "mine", tmp_path / "drive1" / "photo"]:
        kept[path] = b"mine"
        path.write_bytes(b"mine")
    assert b"'notes.txt'" in remove(root).stdout
    assert snapshot(tmp_path) == kept and logits_of(other) == golden_logits()


@pytest.mark.parametrize("layout", [copy_model, as_deltafin])
def test_a_download_by_another_tool_stays(tmp_path, layout):
    root = layout(TINY, tmp_path / "model")
    before = snapshot(tmp_path)
    assert "has no file that Millrace has stored" in refusal("remove", "--model-root", root, "--yes")
    place(root, *make_drives(tmp_path))
    millrace("pack", "--model-root", root)
    remove(root)
    assert snapshot(tmp_path) == before


def test_links_go_and_never_what_they_lead_to(hub, tmp_path):
    root = installed(hub, tmp_path)
    before = snapshot(tmp_path)
    (tmp_path / "links").mkdir()
    for path in root.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    shown = remove(tmp_path / "links").stdout
    assert b"belongs to" in shown and b"What its links lead to" in shown
    assert snapshot(tmp_path) == before


def test_a_copy_of_the_folder_leaves_the_originals_drives(hub, tmp_path):
    root = installed(hub, tmp_path)
    before = snapshot(tmp_path)
    for has_manifest in [True, False]:
        copy = shutil.copytree(root, tmp_path / "copy")
        logits_of(copy)
        assert b"is a copy that reads these drives" in millrace("remove", "--model-root", root, "--dry-run").stdout
        if not has_manifest:
            (copy / "millrace.placement").unlink()
        assert f"belongs to {root}" in remove(copy, "--drive", tmp_path / "drive0").stdout.decode()
        assert snapshot(tmp_path) == before
    assert "still there" in refusal("remove", "--model-root", next(tmp_path.glob("drive0/*")), "--yes")


@pytest.mark.parametrize("has_state", [True, False])
def test_the_drives_of_a_deleted_folder_are_found(hub, tmp_path, state_folder, has_state):
    root = installed(hub, tmp_path)
    shutil.rmtree(root)
    if not has_state:
        shutil.rmtree(state_folder / "millrace")
    [entry] = listed(tmp_path, *[] if has_state else ["--drive", tmp_path / "drive1"]).values()
    assert entry["has_lost_its_folder"] and entry["bytes"] == taken_bytes(snapshot(tmp_path))
    assert b"only moved or unplugged" in remove(entry["root"]).stdout
    assert snapshot(tmp_path) == {} == listed(tmp_path)


@pytest.mark.parametrize("new_place", ["renamed", "elsewhere/model"])
def test_a_folder_that_was_moved_keeps_its_drives(hub, tmp_path, new_place):
    root = installed(hub, tmp_path)
    (tmp_path / "elsewhere").mkdir()
    moved = root.rename(tmp_path / new_place)
    logits_of(moved)
    before = snapshot(tmp_path)
    assert "has no file" in refusal("remove", "--model-root", root, "--yes")
    assert snapshot(tmp_path) == before
    remove(moved, *(word for drive in tmp_path.glob("drive*") for word in ["--drive", drive]))
    assert snapshot(tmp_path) == {} == listed(tmp_path)


def test_a_bare_mount_point_is_no_deleted_folder(hub, tmp_path):
    (tmp_path / "mount").mkdir()
    root = installed(hub, tmp_path, "mount/model")
    unmount(tmp_path / "mount")
    before = snapshot(tmp_path)
    assert "bare mount point" in refusal("remove", "--model-root", root, "--yes")
    assert "bare mount point" in refusal("remove", "--model-root", next(tmp_path.glob("drive0/*")), "--yes")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_drive_that_is_unplugged_is_remembered(hub, tmp_path, comes_back):
    root = installed(hub, tmp_path)
    mount = unmount(tmp_path / "drive1")
    line = last_error("remove", "--model-root", root, "--yes")
    assert "is not connected" in line and not root.exists()
    assert listed(tmp_path)["model"]["missing_drives"] == [str(tmp_path / "drive1")]
    if comes_back:
        mount()
        remove(root)
        assert snapshot(tmp_path) == {}
    else:
        os.unlink(named_path(line, "delete"))
    assert listed(tmp_path) == {}


def test_a_model_that_is_in_use_stays(hub, tmp_path):
    root = installed(hub, tmp_path)
    with served("--unload-seconds", 0.1, model=root) as server:
        until(lambda: server.metric("model_loaded") == 0)
        assert server.url in last_error("remove", "--model-root", root, "--yes")
    with served("--unload-seconds", 0.1, "--state-limit", 0, model=root) as server:
        until(lambda: server.metric("model_loaded") == 0)
        assert "is using the model" in last_error("remove", "--model-root", root, "--yes")
    with started("chat", "--model-root", root, "--max-new", 1, "--stats") as chat:
        chat.stdin.write(b"a\n")
        chat.stdin.flush()
        next(line for line in chat.stderr if b"reused" in line)
        assert "is using the model" in last_error("remove", "--model-root", root, "--yes")
    assert logits_of(root) == golden_logits()


def test_work_is_listed_and_outlives_a_model_in_the_same_folder(hub, state_folder):
    """As on macOS."""
    root = state_folder / "millrace"
    set_up(hub, root)
    millrace("chat", "--model-root", root, "--max-new", 1, "--state-dir", root / "prefixes", input=b"a\n")
    parts = {
        part["content"].split(",")[0]: part["bytes"]
        for part in json.loads(millrace("storage", "--json").stdout)["state"]
    }
    assert parts["saved prefixes"] == taken_bytes((root / "prefixes").iterdir()) > 0 < parts["stored work"]
    remove(root)
    assert set(contents(root)) <= {"work.sqlite", "work.lock"} and b"conv_" in millrace("stored").stdout


@pytest.mark.parametrize("is_placed", [False, True])
def test_a_new_model_in_an_old_ones_folder_does_not_inherit_its_drives(hub, tmp_path, is_placed):
    shutil.rmtree(installed(hub, tmp_path))
    earlier = snapshot(tmp_path)
    (tmp_path / "new").mkdir()
    if is_placed:
        set_up(hub, tmp_path / "model", "--drive", f"{tmp_path}/new=1")
    else:
        millrace("index", "--model-root", copy_model(TINY, tmp_path / "model"))
    [lost] = [entry for entry in listed(tmp_path).values() if entry["has_lost_its_folder"]]
    assert lost["bytes"] == taken_bytes(earlier)
    remove(tmp_path / "model")
    shutil.rmtree(tmp_path / "model", ignore_errors=True)
    assert snapshot(tmp_path) == earlier
    remove(next(iter(listed(tmp_path).values()))["root"])
    assert snapshot(tmp_path) == {} == listed(tmp_path)


@pytest.mark.parametrize("name", ["model", "backup"])
def test_a_copy_cannot_claim_the_drives_of_an_original_that_has_moved(hub, tmp_path, name):
    root = installed(hub, tmp_path)
    (tmp_path / "elsewhere").mkdir()
    moved = root.rename(tmp_path / "elsewhere" / "model")
    logits_of(moved)
    before = snapshot(tmp_path)
    copy = shutil.copytree(moved, tmp_path / name)
    assert f"belongs to {moved}" in remove(copy, "--drive", tmp_path / "drive0").stdout.decode()
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("gone", ["drive0/*/extents", "drive*/*/extents", "model/millrace.placement", "model/*"])
def test_a_removal_that_was_cut_off_goes_on(hub, tmp_path, gone):
    root = installed(hub, tmp_path)
    for path in tmp_path.glob(gone):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    remove(root)
    assert snapshot(tmp_path) == {} == listed(tmp_path)


def test_damaged_records_are_named(hub, tmp_path, state_folder):
    root = installed(hub, tmp_path)
    shutil.rmtree(state_folder / "millrace")
    origin = (root / "millrace.origin").read_bytes()
    for name in ["placement", "owner", "origin"]:
        (root / f"millrace.{name}").write_bytes(b"junk")
    drives = [word for drive in tmp_path.glob("drive*") for word in ["--drive", drive]]
    assert "--drive" in refusal("remove", "--model-root", root, "--yes")
    assert "millrace.origin" in refusal("remove", "--model-root", root, "--yes", *drives)
    (root / "millrace.origin").write_bytes(origin)
    remove(root, *drives)
    assert snapshot(tmp_path) == {}
