import fcntl
import os
import resource
import shutil
import subprocess

import pytest
from harness import GOLDEN, TINY, command, copy_model, environment, millrace, notes, refusal


@pytest.fixture
def drives(tmp_path):
    folders = [tmp_path / name for name in ["a", "b", "c=1", "d"]]
    for folder in folders:
        folder.mkdir()
    return folders


def drive_options(drives, rates=(13.6, "7100MB/s", "6.6 GiB/s", "5.7G")):
    return [word for drive, rate in zip(drives, rates, strict=False) for word in ["--drive", f"{drive}={rate}"]]


def place(model, drives, *options):
    return millrace("place", "--model-root", model, *drive_options(drives), *options).stdout.decode()


def run_arguments(model):
    return ["run", "--model-root", model, "--prompt-ids", "5,99,300,7,8,41", "--max-new", 3]


def logits(model, scratch, *options):
    millrace(*run_arguments(model), "--logits-out", scratch / "logits", *options)
    return (scratch / "logits").read_bytes()


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shards_of(model):
    return {path.name: path.read_bytes() for path in model.glob("*.safetensors")}


@pytest.mark.parametrize("name", ["tiny", "odd"])
def test_logits_are_the_same_bytes_in_every_layout(name, drives, tmp_path):
    model = copy_model(GOLDEN / name, tmp_path / "model")
    right = logits(model, tmp_path)
    assert logits(model, tmp_path, "--mirror", GOLDEN / name) == right
    millrace("index", "--model-root", model)
    assert logits(model, tmp_path) == right
    for used, options in [
        (drives[:1], []),
        (drives, []),
        (drives[1:], ["--copies", 1.3, "--move"]),
        (drives[:2], ["--copies", "max"]),
        (drives, ["--copies", 2]),
    ]:
        place(model, used, *options)
        assert logits(model, tmp_path) == right
    assert len(shards_of(model)) == 0
    assert logits(model, tmp_path, "--mirror", GOLDEN / name) == right

    shutil.rmtree(drives[0])
    assert logits(model, tmp_path) == right
    millrace("place", "--model-root", model, "--restore")
    assert shards_of(model) == shards_of(GOLDEN / name)
    assert logits(model, tmp_path) == right


def test_index_has_nothing_to_do_a_second_time(model):
    assert "from now on" in notes(millrace("index", "--model-root", model).stderr)[-1]
    assert "already" in notes(millrace("index", "--model-root", model).stderr)[-1]


def test_a_drive_of_zeros_gives_the_right_logits_or_an_error(model, drives, tmp_path):
    right = logits(model, tmp_path)
    place(model, drives[:3], "--copies", 2, "--move")
    for drive in drives[:2]:
        assert logits(model, tmp_path) == right
        [data] = drive.glob("millrace-*/extents")
        data.write_bytes(bytes(data.stat().st_size))
    failed = millrace(*run_arguments(model), status=1)
    assert not failed.stdout
    assert any(str(drive) in notes(failed.stderr)[-1] for drive in drives[:2])


def test_a_dry_run_prints_the_plan_and_changes_nothing(model, drives, tmp_path):
    before = files_under(tmp_path)
    lines = place(model, drives, "--move", "--dry-run").splitlines()
    assert files_under(tmp_path) == before
    assert [line.split()[0] for line in lines[1:5]] == ["13.6", "7.10", "7.09", "5.70"]
    assert [float(line.split()[-2][:-1]) for line in lines[1:5]] == pytest.approx([40.6, 21.2, 21.2, 17.0], abs=0.2)
    assert lines[5].endswith("shards to remove: 10")


def test_a_drive_without_a_rate_is_measured_once(model, drives):
    arguments = ["place", "--model-root", model, "--drive", drives[2]]
    assert b"measuring" in millrace(*arguments).stderr
    assert len(list(drives[2].iterdir())) == 1
    again = millrace(*arguments)
    assert b"measuring" not in again.stderr
    assert b"nothing to write" in again.stdout


def test_a_failed_write_loses_nothing_and_resumes(model, drives, tmp_path):
    right = logits(model, tmp_path)
    failed = subprocess.run(
        command("place", "--model-root", model, *drive_options(drives[:2]), "--move"),
        capture_output=True,
        env=environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)),
    )
    assert failed.returncode == 1
    assert "extents" in notes(failed.stderr)[-1]
    assert shards_of(model) == shards_of(TINY)
    assert logits(model, tmp_path) == right
    place(model, drives[:2], "--move")
    assert logits(model, tmp_path) == right


def test_a_folder_of_links_can_be_indexed_and_placed(drives, tmp_path):
    source, links = copy_model(TINY, tmp_path / "source"), tmp_path / "links"
    links.mkdir()
    for path in source.iterdir():
        (links / path.name).symlink_to(path)
    before = files_under(source)
    millrace("index", "--model-root", links)
    place(links, drives, "--move")
    assert files_under(source) == before
    assert logits(links, tmp_path) == logits(source, tmp_path)


def test_a_read_only_folder_is_explained(model, drives):
    model.chmod(0o555)
    if os.access(model, os.W_OK):
        pytest.skip("this user may write anywhere")
    assert "ln -s" in refusal("index", "--model-root", model)
    assert "ln -s" in refusal("place", "--model-root", model, *drive_options(drives))
    model.chmod(0o755)


def test_output_never_overwrites_a_placement(model, drives):
    place(model, drives[:1], "--move")
    for path in [model / "millrace.placement", *drives[0].glob("millrace-*/extents")]:
        assert "would overwrite" in refusal(*run_arguments(model), "--logits-out", path)


def test_a_second_place_is_refused(model, drives):
    with (model / "millrace.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another millrace place" in refusal("place", "--model-root", model, *drive_options(drives))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--drive is required"),
        (["--drive", "a=fast"], "not a rate"),
        (["--drive", "a=0"], "not a rate"),
        (["--drive", "a=7100"], "not a rate"),
        (["--drive", "a=10Gb/s"], "not a rate"),
        (["--drive", "a=1", "--copies", "0.5"], "neither max nor"),
        (["--restore", "--move"], "--restore goes with"),
    ],
)
def test_mistakes_in_the_options(options, cause):
    assert cause in refusal("place", "--model-root", TINY, *options, status=2)
