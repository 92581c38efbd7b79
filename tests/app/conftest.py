import signal

import pytest

pytest.register_assert_rewrite("harness", "servers")

from harness import CLOSE, END_OF_MESSAGE, SEPARATOR, TINY, copy_model, scripted_model  # noqa: E402
from installs import serving  # noqa: E402

# Under nohup the program would ignore the hang-ups that tests send. A handler, unlike SIG_IGN, is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def state_folder(tmp_path_factory, monkeypatch):
    """Keeps each test's usage counts from the user's, and from other tests."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


@pytest.fixture
def model(tmp_path):
    """A copy of the tiny golden checkpoint, to damage."""
    return copy_model(TINY, tmp_path / "model")


@pytest.fixture(scope="session")
def brief(tmp_path_factory):
    """Says "ok" in a chat, and ends its turn."""
    return scripted_model(tmp_path_factory.mktemp("brief"), [SEPARATOR, *b"ok", END_OF_MESSAGE])


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """Reasons "é" in a chat, then answers "ééé..." for ever: one for every nine tokens."""
    return scripted_model(tmp_path_factory.mktemp("endless"), [SEPARATOR, *"é".encode(), CLOSE, *b"think", SEPARATOR])


@pytest.fixture
def hub():
    """Serves the tiny golden checkpoint as the release."""
    with serving(TINY) as server:
        yield server
