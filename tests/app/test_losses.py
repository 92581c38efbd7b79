"""Whatever is lost costs only itself, and each remedy works as it is written."""

import os
import shutil

import pytest
from harness import BINARY, TINY, copy_model, millrace
from installs import OFFLINE, folder_bytes, golden_logits, logits_of, make_drives, set_up, snapshot
from remedies import follow, in_shell, last_error, place, run_error, unmount

MODEL_BYTES = folder_bytes(TINY, "*.safetensors")


@pytest.fixture(params=["setup", "place"])
def root(request, hub, tmp_path):
    """On three drives of one rate, in a folder whose name needs quoting."""
    folder = tmp_path / "it's my model"
    if request.param == "setup":
        set_up(hub, folder, "--no-pack", *make_drives(tmp_path, (1, 1, 1)))
    else:
        place(copy_model(TINY, folder), "--move", *make_drives(tmp_path, (1, 1, 1)))
    hub.requests.clear()
    return folder


def test_a_dead_drive_costs_its_third(hub, root, tmp_path):
    shutil.rmtree(tmp_path / "drive1")
    follow(run_error(root) + " --no-dspark", hub)
    assert 0 < hub.sent_bytes() < MODEL_BYTES / 2 and logits_of(root) == golden_logits()
    millrace("doctor", "--deep", "--model-root", root)


def test_a_new_drive_takes_a_dead_ones_place(hub, root, tmp_path):
    shutil.rmtree(tmp_path / "drive1")
    drives = make_drives(tmp_path, (1, 1, 1))
    set_up(hub, root, *drives, "--replace-drive", tmp_path / "drive1")
    assert 0 < hub.sent_bytes() < MODEL_BYTES / 2 and logits_of(root) == golden_logits()
    assert next(tmp_path.glob("drive1/*/extents")).stat().st_size > MODEL_BYTES / 4


@pytest.mark.parametrize("command", [["setup", "--no-dspark"], ["doctor", "--repair"]])
@pytest.mark.parametrize("kept_share", [None, 0.5])
def test_a_drives_file_costs_what_it_lost(hub, root, tmp_path, command, kept_share):
    [data] = tmp_path.glob("drive1/*/extents")
    os.truncate(data, int(data.stat().st_size * kept_share)) if kept_share else data.unlink()
    millrace(*command, "--model-root", root, env=hub.environment())
    assert 0 < hub.sent_bytes() < MODEL_BYTES * (0.5 - (kept_share or 0) / 3) and logits_of(root) == golden_logits()


def test_a_drives_file_comes_back_from_second_homes(root, tmp_path):
    place(root, *make_drives(tmp_path, (1, 1, 1)), "--copies", 2)
    next(tmp_path.glob("drive1/*/extents")).unlink()
    millrace("doctor", "--repair", "--model-root", root, env=OFFLINE)
    shutil.rmtree(tmp_path / "drive0")
    assert logits_of(root) == golden_logits()


def test_damage_that_set_up_meets_on_its_way_is_fetched_too(hub, root, tmp_path):
    next(tmp_path.glob("drive1/*/extents")).unlink()
    with next(tmp_path.glob("drive0/*/extents")).open("r+b") as file:
        file.write(bytes(16384))
    set_up(hub, root)
    millrace("doctor", "--deep", "--model-root", root)


@pytest.mark.parametrize("name", ["config.json", "millrace.placement", "."])
@pytest.mark.parametrize("mishap", ["deleted", "cut short"])
def test_the_folders_own_files_come_back_from_the_drives(hub, root, name, mishap):
    for path in root.iterdir() if name == "." else [root / name]:
        if path.is_file():
            path.unlink() if mishap == "deleted" else os.truncate(
                path, min(path.stat().st_size, 0 if name == "." else 99)
            )
    if name == "." and mishap == "deleted":
        shutil.rmtree(root)
    follow(run_error(root), hub)
    assert hub.sent_bytes() < MODEL_BYTES / 10 and logits_of(root) == golden_logits()
    millrace("tokenize", "--model-root", root, input=b"text")


@pytest.mark.parametrize("new_name", [None, "elsewhere"])
def test_set_up_finds_the_drives_of_a_lost_folder_on_a_new_system(hub, root, tmp_path, state_folder, new_name):
    shutil.rmtree(root)
    shutil.rmtree(state_folder)
    if new_name:
        root = tmp_path / new_name
        in_shell(last_error("setup", "--model-root", root, *make_drives(tmp_path), hub=hub).split("first run ")[1])
    set_up(hub, root, *make_drives(tmp_path, (1, 1, 1)))
    assert hub.sent_bytes() < MODEL_BYTES / 10 and logits_of(root) == golden_logits()
    assert len(list(tmp_path.glob("drive0/*"))) == 1


def test_the_manuals_copy_of_a_drives_folder_stands_in(root, tmp_path):
    shutil.rmtree(root)
    [folder] = tmp_path.glob("drive0/*")
    assert logits_of(folder) == golden_logits()
    new = shutil.copytree(folder, tmp_path / "new", ignore=shutil.ignore_patterns("extents", "label"))
    place(new, *make_drives(tmp_path, (1, 2)))
    assert logits_of(new) == golden_logits()


def test_a_streamed_placement_drops_the_experts_of_a_dead_drive(hub, tmp_path):
    root = tmp_path / "root"
    drives = make_drives(tmp_path)
    set_up(hub, root, *drives)
    shutil.rmtree(tmp_path / "drive2")
    set_up(hub, root, "--stream", *drives[:4])
    assert logits_of(root, hub=hub) == golden_logits()


@pytest.mark.parametrize("mishap", ["deleted", "cut short"])
def test_a_plain_folders_config_is_fetched_alone(hub, model, mishap):
    (model / "config.json").unlink() if mishap == "deleted" else os.truncate(model / "config.json", 99)
    set_up(hub, model)
    assert hub.sent_bytes() < MODEL_BYTES / 10 and logits_of(model) == golden_logits()


def without_privileges():
    """Words before a command that hold root, too, to a folder's permissions."""
    return "setpriv --bounding-set=-dac_override --inh-caps=-dac_override " if os.geteuid() == 0 else ""


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_advice_for_a_read_only_folder_works_as_typed(tmp_path, is_packed):
    model = copy_model(TINY, tmp_path / "read only")
    if is_packed:
        millrace("pack", "--model-root", model)
    for path in [model, *model.rglob("*")]:
        path.chmod(0o555)
    before = snapshot(model)
    program = f"{without_privileges()}'{BINARY}'"
    in_shell(f"! {program} index --model-root 'read only' 2>error", cwd=tmp_path)
    in_shell((tmp_path / "error").read_text().split("--model-root: ")[1], cwd=tmp_path)
    for command in ("index", "pack --undo", "pack"):
        in_shell(f"{program} {command} --model-root NEW", cwd=tmp_path)
    assert logits_of(tmp_path / "NEW") == golden_logits() and snapshot(model) == before


def test_a_lost_manifest_waits_for_its_drives_unless_the_user_gives_them_up(hub, root, tmp_path):
    (root / "millrace.placement").unlink()
    for number in range(3):
        unmount(tmp_path / f"drive{number}")
    assert "connect" in last_error("setup", "--model-root", root, hub=hub) and not hub.requests
    for name in ("millrace.owner", "millrace.origin"):
        (root / name).unlink(missing_ok=True)
    set_up(hub, root)
    assert logits_of(root) == golden_logits()


def test_a_dry_run_puts_nothing_back(root, tmp_path):
    (root / "millrace.placement").unlink()
    before = snapshot(tmp_path)
    assert "has a spare" in last_error("place", "--model-root", root, "--dry-run", *make_drives(tmp_path))
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("lost", ["manifest", "folder"])
def test_an_earlier_releases_drives_are_not_fetched_again(hub, root, tmp_path, state_folder, lost):
    for path in [*tmp_path.rglob("millrace.owner"), *state_folder.rglob("*.owner")]:
        path.unlink()
    drives = make_drives(tmp_path, (1, 1, 1))
    if lost == "manifest":
        (root / "millrace.placement").unlink()
        millrace("doctor", "--repair", "--model-root", root, env=hub.environment(), status=1)
    else:
        shutil.rmtree(root)
        in_shell(last_error("setup", "--model-root", root, *drives, hub=hub).split("first run ")[1])
    set_up(hub, root, *drives)
    assert hub.sent_bytes() < MODEL_BYTES / 10 and logits_of(root) == golden_logits()
