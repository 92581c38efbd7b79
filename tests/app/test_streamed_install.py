"""Installations that fetch experts as they are routed."""

import json
import os
import re
import resource
import shutil
import time
from collections import Counter

import pytest
from harness import GOLDEN, PATIENCE_SECONDS, TINY, millrace, started
from installs import (
    OFFLINE,
    PROMPT,
    contents,
    flip_byte,
    folder_bytes,
    golden_logits,
    logits_of,
    run_for_logits,
    serving,
    set_up,
)
from loopback_hub import Faults


@pytest.fixture
def root(hub, tmp_path):
    set_up(hub, tmp_path / "root", "--stream")
    hub.requests.clear()
    return tmp_path / "root"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "routes.jsonl"
    millrace("run", "--model-root", TINY, *PROMPT, "--router-trace", path, env={"XDG_STATE_HOME": str(path.parent)})
    return path


def uses_in(trace):
    routes = map(json.loads, trace.read_text().splitlines())
    return Counter((route["layer"], expert) for route in routes for expert in route["experts"])


def kept(root):
    return {tuple(map(int, re.findall(r"\d+", path.name))): path for path in root.glob("millrace.experts/*.expert")}


def fetches(hub):
    return [request for request in hub.requests if request.origin == "cdn"]


@pytest.mark.parametrize("name", ["tiny", "odd"])
def test_no_byte_is_fetched_twice_on_the_way_to_a_full_installation(name, tmp_path):
    with serving(GOLDEN / name) as hub:
        set_up(hub, tmp_path, "--stream")
        trunk_bytes = hub.sent_bytes()
        logits, errors = run_for_logits(tmp_path, hub=hub)
        assert logits == golden_logits(name) and "unchecked" not in errors
        assert trunk_bytes < hub.sent_bytes() < folder_bytes(GOLDEN / name)
        set_up(hub, tmp_path, "--full")
        assert hub.sent_bytes() == folder_bytes(GOLDEN / name)
    assert contents(GOLDEN / name).items() <= contents(tmp_path).items()
    assert not (tmp_path / "millrace.experts").exists()
    assert run_for_logits(tmp_path) == (golden_logits(name), "")


def test_each_routed_expert_is_one_request_and_each_shard_one_url(hub, root, trace):
    logits_of(root, hub=hub)
    assert kept(root).keys() == uses_in(trace).keys()
    assert len(fetches(hub)) == len(uses_in(trace))
    assert len(hub.requests) - len(fetches(hub)) == len({layer for layer, _ in uses_in(trace)})


def test_experts_are_fetched_in_parallel(hub, root):
    waiting, most = set(), []

    def hold(request):
        if request.origin == "cdn" and max(most, default=0) < 4:
            waiting.add(request.client_port)
            deadline = time.monotonic() + 10
            while len(waiting) < 4 and time.monotonic() < deadline:
                time.sleep(0.01)
            most.append(len(waiting))

    hub.intercept = hold
    logits_of(root, hub=hub)
    assert most[0] >= 4


def test_offline_it_runs_on_what_it_has_and_names_what_it_lacks(hub, root):
    logits_of(root, hub=hub)
    assert logits_of(root) == golden_logits()
    (layer, expert), path = sorted(kept(root).items())[20]
    path.unlink()
    error = millrace("run", "--model-root", root, *PROMPT, env=OFFLINE, status=1).stderr.decode().splitlines()[-1]
    assert re.fullmatch(f"millrace: expert {expert} of layer {layer} is not on disk, and .+; .+", error)


def test_a_damaged_or_misnamed_expert_is_fetched_again(hub, root):
    logits_of(root, hub=hub)
    files = [path for _, path in sorted(kept(root).items())]
    flip_byte(files[0], -1)
    flip_byte(files[1], 8)
    os.truncate(files[2], 100)
    files[3].write_bytes(files[4].read_bytes())
    hub.requests.clear()
    assert logits_of(root, hub=hub) == golden_logits()
    assert len(fetches(hub)) == 4
    flip_byte(files[0], -1)
    set_up(hub, root, "--full")
    assert contents(TINY).items() <= contents(root).items()


def test_the_disk_cache_keeps_to_its_size(hub, root):
    assert logits_of(root, "--disk-cache", 0, hub=hub) == golden_logits()
    assert not kept(root)
    set_up(hub, root, "--stream", "--disk-cache", "100kB")
    assert logits_of(root, "--cache", 0, hub=hub) == golden_logits()
    assert 80_000 < folder_bytes(root / "millrace.experts") <= 100_000
    before = kept(root)
    logits_of(root, "--disk-cache", 0, hub=hub)
    assert kept(root) == before


def test_a_disk_that_takes_no_expert_does_not_stop_a_run(hub, root):
    limit = (2000, 2000)
    arguments = ["run", "--model-root", root, *PROMPT, "--json"]
    process = millrace(
        *arguments, env=hub.environment(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert process.stderr.count(b"used but not kept") == 1
    assert json.loads(process.stdout)["ids"] == json.loads(millrace(*arguments, env=hub.environment()).stdout)["ids"]


def test_runs_share_the_folder_under_faults(hub, root, tmp_path):
    hub.faults = Faults(rate_limit=0.05, drop=0.3, ignore_range=0.1, most_in_a_row=1)
    hub.after_bytes(100_000, hub.expire_urls)
    words = ["run", "--model-root", root, *PROMPT, "--cache", 0, "--disk-cache", "200kB", "--logits-out"]
    with (
        started(*words, tmp_path / "first", env=hub.environment()) as first,
        started(*words, tmp_path / "second", env=hub.environment()) as second,
    ):
        for process in (first, second):
            errors = process.communicate(timeout=PATIENCE_SECONDS)[1]
            assert process.returncode == 0, errors
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes() == golden_logits()


def test_warming_ranks_a_trace_and_fetches_the_top(hub, root, trace):
    ranked = sorted(uses_in(trace).items(), key=lambda item: (-item[1], item[0]))
    warm = ["warm-expert-cache", "--model-root", root, "--trace", trace]
    rows = millrace(*warm, "--show", 5, env=OFFLINE).stdout.splitlines()[1:]
    assert [list(map(int, row.split())) for row in rows] == [[*expert, uses] for expert, uses in ranked[:5]]
    millrace(*warm, "--fetch", 7, env=hub.environment())
    assert kept(root).keys() == {expert for expert, _ in ranked[:7]}
    size = folder_bytes(root / "millrace.experts")
    assert b"room for 7 more" in millrace(*warm, "--fetch", 99, "--disk-cache", 2 * size, env=hub.environment()).stderr
    millrace(*warm, "--fetch", 10_000, env=hub.environment())
    assert logits_of(root) == golden_logits()


def test_warming_goes_by_the_saved_usage_counts(hub, root):
    logits_of(root, "--disk-cache", 0, hub=hub)
    millrace("warm-expert-cache", "--model-root", root, "--fetch", 10_000, env=hub.environment())
    assert logits_of(root) == golden_logits()


@pytest.mark.parametrize("line", ["[]", '{"layer": 99, "experts": [1]}', '{"layer": 1, "experts": [-1]}', "{"])
def test_a_line_that_is_no_route_is_named(root, tmp_path, line):
    (tmp_path / "trace").write_text(f'{{"layer": 1, "experts": [1]}}\r\n\n{line}\n')
    process = millrace("warm-expert-cache", "--model-root", root, "--trace", tmp_path / "trace", status=1, env=OFFLINE)
    assert b"line 3 of" in process.stderr


def test_the_stored_sample_of_version_1_runs_offline(tmp_path):
    for folder in ("stream-1", "placement-1/indexed"):
        root = shutil.copytree(GOLDEN.parent / "formats" / folder, tmp_path / folder)
        arguments = ["--prompt-ids", "1,2,3", "--max-new", 1, "--logits-out", root / "logits"]
        assert b"unchecked" not in millrace("run", "--model-root", root, *arguments, env=OFFLINE).stderr
    assert (tmp_path / "stream-1/logits").read_bytes() == (tmp_path / "placement-1/indexed/logits").read_bytes()


def test_the_benchmark_needs_experts_on_disk(hub, tmp_path):
    set_up(hub, tmp_path, "--stream")
    process = millrace("benchmark", "--model-root", tmp_path, env=hub.environment(), status=1)
    assert b"run millrace setup --full" in process.stderr.splitlines()[-1]
