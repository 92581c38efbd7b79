"""The whole program, with the macOS code over the fake of tests/base/macos."""

import shutil
from collections.abc import Callable
from pathlib import Path

import harness
import pytest
from harness import TINY, millrace, started
from installs import golden_logits, logits_of, set_up
from loopback_hub import LoopbackHub
from servers import COMPLETIONS, QUESTION, served, until

ON_FAKE_MACOS = harness.BINARY.parent / "tests" / "base" / "macos" / "millrace-on-fake-macos"
Assertions = Callable[[], list[str]]

pytestmark = pytest.mark.skipif(not ON_FAKE_MACOS.exists(), reason="the fake of macOS is built only on Linux")


@pytest.fixture(autouse=True)
def assertions(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Assertions:
    """What has become of the power assertion so far."""
    log = tmp_path / "assertions"
    log.touch()
    monkeypatch.setattr(harness, "BINARY", ON_FAKE_MACOS)
    monkeypatch.setenv("FAKE_MACOS_ASSERTIONS", str(log))
    return lambda: log.read_text().split()


def test_restore_keeps_the_only_good_copy_when_the_drive_garbles_a_shard(model: Path, tmp_path: Path) -> None:
    (tmp_path / "drive").mkdir()
    millrace("place", "--model-root", model, "--drive", f"{tmp_path / 'drive'}=1", "--move")
    restore = ["place", "--model-root", model, "--restore"]
    assert b"reads back wrong" in millrace(*restore, env={"FAKE_MACOS_GARBLED": ".safetensors"}, status=1).stderr
    assert logits_of(model) == golden_logits()
    millrace(*restore)
    shutil.rmtree(tmp_path / "drive")
    assert logits_of(model) == golden_logits()


def test_a_pack_that_the_drive_garbles_is_not_kept(model: Path) -> None:
    process = millrace("pack", "--model-root", model, env={"FAKE_MACOS_GARBLED": ".pack"}, status=1)
    assert b"reads back wrong" in process.stderr
    assert not list(model.rglob("*.pack"))


@pytest.mark.parametrize("words", ["index", "pack", "doctor --deep", "place --drive .=1", "run --prompt a --max-new 2"])
def test_long_work_holds_off_sleep(words: str, model: Path, tmp_path: Path, assertions: Assertions) -> None:
    millrace(*words.split(), "--model-root", model, cwd=tmp_path)
    assert assertions() == ["held", "released"]


def test_a_download_holds_off_sleep(hub: LoopbackHub, tmp_path: Path, assertions: Assertions) -> None:
    seen = set()
    hub.intercept = lambda _: seen.add(tuple(assertions()))
    set_up(hub, tmp_path / "model", "--full")
    assert seen == {("held",)}


def test_a_chat_lets_the_machine_sleep_between_replies(assertions: Assertions) -> None:
    with started("chat", "--model-root", TINY, "--max-new", 2) as process:
        until(lambda: assertions() == ["held", "released"])
        process.communicate(b"hi\n")
    assert assertions() == ["held", "released"] * 2


def test_a_server_holds_off_sleep_only_while_it_answers(assertions: Assertions) -> None:
    with served() as server:
        assert assertions() == ["held", "released"]
        server.chat(QUESTION)
        until(lambda: assertions() == ["held", "released"] * 2)
        with server.open(COMPLETIONS, {"prompt": "a", "max_tokens": 2, "n": 3}) as response:
            assert response.status == 200
        until(lambda: assertions() == ["held", "released"] * 3)
