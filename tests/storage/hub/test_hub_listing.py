import hashlib
import json
import subprocess
import sys

import loopback_hub
import pytest
from hub_harness import NAME, SHARD, TOKEN, resolves
from loopback_hub import Reply

ENTRY = {"type": "file", "path": "extra", "size": 1, "oid": "a" * 40}


def test_lists_the_files_of_every_page_with_their_digests(hub, connect, shard):
    hub.page_entries = 2
    commit, *lines, outcome = connect(hub).step("list")
    assert (commit, outcome) == (hub.commit, "done")
    assert [line.split("\t")[0] for line in lines] == ["a/b/c.txt", "a/é #1?%41+.md", "config.json", "empty", SHARD]
    assert lines[3] == "empty\t0\te69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
    assert lines[4] == f"{SHARD}\t{len(shard)}\t{hashlib.sha256(shard).hexdigest()}"


@pytest.mark.parametrize(("prefix", "ending"), [("", ""), ("", "/"), ("/mirror/hf", ""), ("/mirror/hf", "/")])
def test_every_file_matches_its_digest_at_any_endpoint(serve, connect, prefix, ending):
    hub = serve(prefix=prefix)
    *lines, outcome = connect(hub, HF_ENDPOINT=hub.endpoint + ending).step("verify")
    assert outcome == "done"
    assert [line.split("\t")[1] for line in lines] == ["true"] * 5
    assert {request.headers["Accept-Encoding"] for request in hub.requests} == {"identity"}


def test_a_wrong_byte_fails_the_digest(hub, connect):
    hub.corrupt(SHARD, 12345)
    hub.corrupt("config.json", 0)
    client = connect(hub)
    assert [line for line in client.step("verify") if "false" in line] == ["config.json\tfalse", f"{SHARD}\tfalse"]
    assert not [line for line in client.step("verify") if "false" in line]


def test_reads_keep_to_the_commit_when_the_branch_moves(hub, connect, folder, tmp_path, shard):
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer" / SHARD).write_bytes(shard[::-1])
    hub.add(NAME, folder, branch="refs/pr/1")
    client = connect(hub, revision="refs/pr/1")
    listing = client.step("list")
    hub.add(NAME, tmp_path / "newer", branch="refs/pr/1")
    assert client.read(0, 100) == shard[:100]
    assert client.step("list") == listing


def test_a_commit_id_needs_nothing_but_the_tree(hub, connect):
    hub.intercept = lambda request: Reply(200) if request.method == "HEAD" else None
    assert connect(hub, revision=hub.commit).step("list")[0] == hub.commit
    assert not resolves(hub)
    assert "give the revision as a commit id" in connect(hub).step("list")[-1]


def test_a_mirrors_link_to_another_origin_is_followed_on_the_mirror(hub, connect):
    link = f'<{hub.cdn}/first>; rel="prev", <{hub.cdn}/tree?recursive=true&cursor=4>; rel="next"'
    first_page = Reply(200, {"Link": link}, json.dumps([ENTRY]).encode())
    hub.intercept = lambda request: None if "cursor" in request.path else first_page
    lines = connect(hub, revision=hub.commit).step("list")
    assert [line.split("\t")[0] for line in lines[1:]] == ["config.json", "empty", "extra", SHARD, "done"]
    assert {request.origin for request in hub.requests} == {"hub"}


@pytest.mark.parametrize(
    "path",
    ["/abs", "..", "../up", "a/../../up", ".", "./a", "", "a//b", "a/", "a\\b", "a\0b", "a\nb", "\x1b[2J", "a\x9b", 7]
    + [pytest.param(path, id="long") for path in ("x" * 225, "x/" * 512 + "x")],
)
def test_refuses_a_path_that_could_leave_a_folder(hub, connect, path):
    hub.extra_entries = [ENTRY | {"path": path}]
    [line] = connect(hub).step("list")
    assert "lists the unsafe path" in line
    assert line.isprintable()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"oid": "a" * 39}, "no valid digest"),
        ({"oid": "g" * 40}, "no valid digest"),
        ({"oid": None}, "no valid digest"),
        ({"lfs": {"oid": "a" * 40}}, "no valid digest"),
        ({"lfs": {"oid": "*" * 64}}, "if the repository is gated"),
        ({"lfs": 1}, "no valid digest"),
        ({"size": -1}, "no size"),
        ({"size": "1"}, "no size"),
        ({"size": 2**63}, "no size"),
        ({"path": "config.json"}, "twice"),
    ],
)
def test_refuses_a_malformed_entry(hub, connect, change, complaint):
    hub.extra_entries = [ENTRY | change]
    [line] = connect(hub).step("list")
    assert complaint in line


def many_files(request):
    start = int(request.path.partition("from=")[2] or 0)
    entries = [ENTRY | {"path": str(number)} for number in range(start, start + 50_001)]
    return Reply(200, {"Link": "<?from=50001>; rel=next"}, json.dumps(entries).encode())


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda _: Reply(200, body=b"<html>Sign in to this network</html>"), "no JSON array"),
        (lambda _: Reply(200, body=b"[]"), "has no files"),
        (lambda _: Reply(200, body=b"[" * 200_000 + b"]" * 200_000), "unsafe path"),
        (lambda _: Reply(200, body=b" " * 16_000_001), "is over 16.0 MB"),
        (lambda _: Reply(200, {"Link": '<?again>; rel="next"'}, b"[]"), "over 1000 pages"),
        (many_files, "over 100000 files"),
    ],
)
def test_a_listing_has_limits(hub, connect, answer, complaint):
    hub.intercept = answer
    [line] = connect(hub).step("list")
    assert complaint in line


def test_a_page_that_breaks_off_is_fetched_again(hub, connect):
    replies = [Reply(200, {"Content-Length": 99}, b'[{"type"')]
    hub.intercept = lambda _: replies.pop() if replies else None
    assert len(connect(hub).step("list")) == 7


def test_refusals_name_a_remedy(hub, connect):
    assert "check the name, or set HF_TOKEN" in connect(hub, name="owner/other").step("list")[-1]
    assert "that the token in HF_TOKEN may" in connect(hub, name="owner/other", HF_TOKEN=TOKEN).step("list")[-1]
    assert "'Invalid rev id'); check the revision" in connect(hub, revision="v2").step("list")[-1]
    assert "there is no file 'other'" in connect(hub).try_read(path="other")
    hub.intercept = lambda _: Reply(403, {"X-Error-Code": "GatedRepo"})
    assert "accept its terms" in connect(hub).try_read()
    hub.intercept = lambda _: Reply(403)
    assert "is denied" in connect(hub).try_read()


def test_the_loopback_hub_runs_as_a_script(hub, connect, folder):
    with subprocess.Popen([sys.executable, loopback_hub.__file__, NAME, folder], stdout=subprocess.PIPE) as script:
        try:
            endpoint = script.stdout.readline().decode().strip().removeprefix("HF_ENDPOINT=")
            assert endpoint.startswith("http://127.0.0.1:")
            assert connect(hub, HF_ENDPOINT=endpoint).step("list")[0] == hub.commit
        finally:
            script.kill()
