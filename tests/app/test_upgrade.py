"""The real program upgrades a stand-in project of one file, from its place in that project's build folder."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from harness import BINARY, PATIENCE_SECONDS, REPOSITORY, environment

PROJECT = """cmake_minimum_required(VERSION 3.22)
project(millrace LANGUAGES CXX)
include(program.cmake)
add_compile_definitions("FLAVOUR=\\"${FLAVOUR}\\"")
millrace_program(SOURCES main.cc)
"""
SETTINGS = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_{field}": "test@localhost" for role in ["AUTHOR", "COMMITTER"] for field in ["NAME", "EMAIL"]},
}


def run(*words, status=0, **changes):
    env = environment(**SETTINGS, **changes)
    process = subprocess.run(words, capture_output=True, text=True, env=env, timeout=PATIENCE_SECONDS)
    assert process.returncode == status, process.stderr
    return process


def git(folder, *arguments):
    return run("git", "-C", folder, *arguments).stdout.strip()


def commit(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    git(folder, "add", "--force", *files)
    git(folder, "commit", "--message", "Change")


def source(version, status=0):
    return f'extern "C" int puts(const char*); int main() {{ puts("millrace {version} " FLAVOUR); return {status}; }}'


class Project:
    def __init__(self, folder):
        self.upstream = folder / "upstream"
        self.checkout = folder / "it's a (clone) & é"
        self.build = self.checkout / "build"
        self.program = self.build / "millrace"
        run("git", "init", "--initial-branch", "main", self.upstream)
        shared = (REPOSITORY / "cmake" / "program.cmake").read_text()
        files = {"CMakeLists.txt": PROJECT, "program.cmake": shared, ".gitignore": "/build\n*.safetensors\n"}
        commit(self.upstream, files | {"main.cc": source(1)})
        run("git", "clone", self.upstream.as_uri(), self.checkout)
        commit(self.upstream, {"main.cc": source(2)})
        run("cmake", "-S", self.checkout, "-B", self.build, "-G", "Ninja", "-DFLAVOUR=plum")
        shutil.copy(BINARY, self.program)

    def head(self):
        return git(self.checkout, "rev-parse", "HEAD")

    def upgrade(self, program=None, **changes):
        process = run(program or self.program, "upgrade", **changes)
        assert not process.stdout
        return process.stderr.splitlines()[-1]

    def version(self):
        return run(self.program, "--version").stdout.strip()

    def has_old_program(self):
        return self.program.read_bytes() == BINARY.read_bytes()

    def failure(self):
        line = self.upgrade(status=1)
        assert line.startswith("millrace: ") and "; " in line
        assert self.has_old_program()
        return line

    def refusal(self):
        before = self.head(), git(self.checkout, "status", "--porcelain")
        line = self.failure()
        assert (self.head(), git(self.checkout, "status", "--porcelain")) == before
        return line


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@contextmanager
def upgrade_paused_at(project, marker):
    """An upgrade in a process group of its own, as in a terminal, once it has made `marker`."""
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = environment(**SETTINGS)
    with subprocess.Popen([project.program, "upgrade"], env=env, start_new_session=True, **streams) as process:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not marker.exists():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            yield process
        finally:
            marker.unlink(missing_ok=True)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def pausing_script(path, first="", then=""):
    """The first time that it runs, it makes the file returned, and waits until that is removed."""
    path.write_text(
        f'#!/bin/sh\nif [ ! -e "$0.ran" ]; then\n{first}\ntouch "$0.ran" "$0.paused"\n'
        f'while [ -e "$0.paused" ]; do sleep 0.05; done\n{then}\nfi\nexec "$@"\n'
    )
    path.chmod(0o755)
    return path.with_name(path.name + ".paused")


def test_moves_the_checkout_and_rebuilds_with_the_same_options(project):
    weights = [project.checkout / name for name in ["ignored.safetensors", "untracked.bin"]]
    for path in weights:
        path.write_text("weights")
    assert project.upgrade().startswith("upgraded ")
    assert project.version() == "millrace 2 plum"
    assert project.head() == git(project.upstream, "rev-parse", "HEAD")
    assert [path.read_text() for path in weights] == ["weights"] * 2


def test_follows_a_link_and_ignores_another_repository(project, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(project.program)
    project.upgrade(link, GIT_DIR=str(project.upstream / ".git"))
    assert link.is_symlink() and project.version() == "millrace 2 plum"


def test_leaves_a_program_that_is_up_to_date(project):
    upgrader = shutil.copy(BINARY, project.build / "upgrader")
    project.upgrade(upgrader)
    before = project.program.stat()
    assert project.upgrade(upgrader).endswith("is up to date")
    assert project.program.stat().st_ino == before.st_ino


def test_builds_local_commits_when_nothing_is_new(project):
    git(project.checkout, "pull")
    commit(project.checkout, {"main.cc": source("local")})
    project.upgrade()
    assert project.version() == "millrace local plum"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"main.cc": "not C++"}, "failed, and the old program is kept"),
        ({"main.cc": "int missing(); int main() { return missing(); }"}, "failed, and the old program is kept"),
        ({"main.cc": source(3, status=1)}, "does not start, and the old program is kept"),
    ],
)
def test_a_bad_commit_keeps_the_old_program(project, files, cause):
    commit(project.upstream, files)
    assert cause in project.failure()
    commit(project.upstream, {"main.cc": source(4)})
    project.upgrade()
    assert project.version() == "millrace 4 plum"


def test_builds_again_after_a_failure_with_no_new_commit(project):
    commit(project.upstream, {"CMakeLists.txt": PROJECT + "include(dependency.cmake)\n"})
    assert "old program is kept" in project.failure()
    (project.checkout / "dependency.cmake").touch()
    project.upgrade()
    assert project.version() == "millrace 2 plum"


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stop_during_the_link_keeps_the_old_program(project, tmp_path, stop, status):
    half_link = 'while [ "$1" != -o ]; do shift; done; rm -f "$2"; echo half >"$2"'
    paused = pausing_script(tmp_path / "linker", first=half_link, then="exit 1")
    run("cmake", project.build, f"-DCMAKE_CXX_LINKER_LAUNCHER={tmp_path / 'linker'}")
    with upgrade_paused_at(project, paused) as process:
        assert "another upgrade" in project.failure()
        os.killpg(process.pid, stop)
        assert process.wait(PATIENCE_SECONDS) == status
    assert project.has_old_program()
    project.upgrade()
    assert project.version() == "millrace 2 plum"


def test_ctrl_c_lets_the_fast_forward_finish(project, tmp_path):
    paused = pausing_script(tmp_path / "filter", first="trap '' INT")
    (project.checkout / ".git" / "info" / "attributes").write_text("main.cc filter=slow\n")
    git(project.checkout, "config", "filter.slow.smudge", f"'{tmp_path / 'filter'}' cat")
    with upgrade_paused_at(project, paused) as process:
        os.killpg(process.pid, signal.SIGINT)
        paused.unlink()
        assert process.wait(PATIENCE_SECONDS) == 130
    assert project.head() == git(project.upstream, "rev-parse", "HEAD")
    assert not git(project.checkout, "status", "--porcelain") and project.has_old_program()


def test_refuses_what_is_more_than_a_fast_forward(project):
    (project.checkout / ".gitignore").write_text("/build\n")
    assert "uncommitted changes; commit them or git stash" in project.refusal()
    git(project.checkout, "add", ".gitignore")
    assert "uncommitted changes" in project.refusal()
    git(project.checkout, "commit", "--message", "Local")
    assert "has diverged from 'origin/main'; run git pull --rebase" in project.refusal()
    git(project.checkout, "switch", "--detach")
    assert "on no branch; run git switch main" in project.refusal()
    git(project.checkout, "switch", "--create", "mine")
    assert "'mine'" in project.refusal() and "follows no other" in project.refusal()
    git(project.checkout, "switch", "main")
    shutil.rmtree(project.upstream)
    assert "cannot fetch" in project.refusal()


def test_never_overwrites_an_ignored_model(project):
    commit(project.upstream, {"model.safetensors": "theirs"})
    (project.checkout / "model.safetensors").write_text("mine")
    assert "cannot fast-forward" in project.refusal()
    assert (project.checkout / "model.safetensors").read_text() == "mine"


def test_names_what_is_missing(project, tmp_path):
    assert "cannot start 'git'" in project.upgrade(status=1, PATH=str(tmp_path))
    shutil.rmtree(project.checkout / ".git")
    run("git", "init", tmp_path)
    assert "is not a Git checkout" in project.failure()
    project.program = project.checkout.rename(tmp_path / "moved") / "build" / "millrace"
    assert "have moved since the build" in project.failure()


@pytest.mark.parametrize(("owner", "remedy"), [("millrace", "apt install ./millrace_"), ("other", "cmake --install")])
def test_an_installed_program_says_how_to_upgrade(tmp_path, owner, remedy):
    program = shutil.copy(BINARY, tmp_path / "millrace")
    (tmp_path / "dpkg-query").write_text(f'#!/bin/sh\necho "{owner}: $2"\n')
    (tmp_path / "dpkg-query").chmod(0o755)
    assert remedy in run(program, "upgrade", status=1, PATH=str(tmp_path)).stderr
