import random
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("hub_harness")

from hub_harness import NAME, SHARD, SHARD_BYTES, connected  # noqa: E402
from loopback_hub import LoopbackHub  # noqa: E402


@pytest.fixture(scope="session")
def shard():
    return random.Random(0).randbytes(SHARD_BYTES)


@pytest.fixture
def folder(tmp_path, shard):
    files = {
        SHARD: shard,
        "config.json": b'{"a": 1}',
        "empty": b"",
        "a/b/c.txt": shard[:70_000],
        "a/é #1?%41+.md": b"x",
    }
    for name, content in files.items():
        path = tmp_path / "repository" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "repository"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack, folder):
    def serve(**options):
        hub = stack.enter_context(LoopbackHub(**options))
        hub.commit = hub.add(NAME, folder)
        return hub

    return serve


@pytest.fixture
def hub(serve):
    return serve()


@pytest.fixture
def connect(stack, tmp_path):
    return lambda hub, **options: stack.enter_context(connected(hub, tmp_path, **options))
