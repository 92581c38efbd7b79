"""The cache, read-ahead and the instruments of `run`, and `benchmark`."""

import json
import re
from itertools import pairwise

import pytest
from harness import PATIENCE_SECONDS, TINY, copy_model, millrace, notes, refusal, run_json, started

PROMPT = ["--prompt", "hello there", "--max-new", 12]
EXPERTS_PER_TOKEN = 8 * 4


def test_logits_are_identical_across_caches_and_read_ahead(tmp_path):
    outputs = set()
    for cache, depth in [("0", "off"), ("0", "auto"), ("60kB", "2"), ("0.5MiB", "99"), ("1g", "auto")]:
        run_json(TINY, *PROMPT, "--cache", cache, "--read-ahead", depth, "--logits-out", tmp_path / "logits")
        outputs.add((tmp_path / "logits").read_bytes())
    assert len(outputs) == 1


def test_a_cache_smaller_than_one_token_still_hits():
    uncached = run_json(TINY, *PROMPT, "--cache", "0")["stats"]["decode"]
    assert (uncached["cache_hits"], uncached["experts_needed"]) == (0, 11 * EXPERTS_PER_TOKEN)
    cached = run_json(TINY, *PROMPT, "--cache", uncached["bytes_per_token"] // 2)["stats"]["decode"]
    assert cached["hit_rate"] > 0
    assert cached["expert_bytes_read"] == pytest.approx(uncached["expert_bytes_read"] * (1 - cached["hit_rate"]))


def test_bad_cache_sizes_and_depths_are_named():
    assert "--cache" in refusal("run", "--model-root", TINY, "--cache", "lots", status=2)
    assert "--read-ahead" in refusal("run", "--model-root", TINY, "--read-ahead", "deep", status=2)
    assert "holds no expert" in notes(millrace("run", "--model-root", TINY, *PROMPT, "--cache", "8B").stderr)[0]


def test_usage_counts_persist_outside_the_model_folder(model, state_folder):
    before = sorted(model.iterdir())
    sizes = []
    for _ in range(2):
        run_json(model, *PROMPT)
        [counts] = state_folder.rglob("*.counts")
        words = memoryview(counts.read_bytes()).cast("Q")
        sizes.append(sum(words[4:-1]))
    assert sizes == [22 * EXPERTS_PER_TOKEN, 44 * EXPERTS_PER_TOKEN]
    assert sorted(model.iterdir()) == before


def test_usage_counts_that_cannot_be_saved_are_only_a_notice(tmp_path):
    (tmp_path / "file").touch()
    process = millrace("run", "--model-root", TINY, *PROMPT, env={"XDG_STATE_HOME": str(tmp_path / "file")})
    assert any("usage counts are not saved" in line for line in notes(process.stderr))


def test_events_stream_the_counters_of_the_json(tmp_path):
    reply = run_json(TINY, *PROMPT, "--cache", "100kB", "--events-jsonl", tmp_path / "events")
    *events, end = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert end == {"event": "end", "finish_reason": "length", "stats": reply["stats"]}
    assert [event["id"] for event in events if event["event"] == "token"] == reply["ids"]
    decode = [event for event in events if event.get("phase") == "decode"]
    for counter in ["passes", "expert_bytes_read", "cache_hits", "experts_read_ahead", "layers_read"]:
        assert sum(event[counter] for event in decode) == reply["stats"]["decode"][counter] > 0
    [drive] = reply["stats"]["decode"]["drives"]
    assert (drive["share"], drive["layers_finished_last"]) == (1, reply["stats"]["decode"]["layers_read"])


def test_the_trace_has_a_track_for_passes_layers_and_each_drive(tmp_path):
    mirror = copy_model(TINY, tmp_path / "mirror")
    run_json(TINY, *PROMPT, "--cache", "0", "--mirror", mirror, "--trace", tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = {name: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for tid, name in names.items()}
    assert set(tracks) >= {"passes", "layers", "drive 1", "drive 2"}
    assert (len(tracks["passes"]), len(tracks["layers"])) == (12, 12 * 9 * 2)
    for spans in tracks.values():
        assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in pairwise(spans))


def benchmark(model, *arguments):
    sizes = ["--prompt-tokens", 6, "--max-new", 4, "--reps", 2]
    return millrace("benchmark", "--model-root", model, *sizes, *arguments).stdout.decode()


def test_the_benchmark_compares_arms_on_emulated_drives():
    arms = ["default", "drives=2,read-ahead=off", "copies=2,slow=1", "cache=1MB"]
    emulation = ["--emulate-drives", "13.6,7.1,7.1,5.7", "--emulate-scale", "0.05", "--generated-routes"]
    report = json.loads(benchmark(TINY, "--json", *emulation, *(word for arm in arms for word in ["--arm", arm])))
    assert report["emulated_drives"] == [13.6e9, 7.1e9, 7.1e9, 5.7e9]
    assert report["injected_routes"] and report["reads_checked"]
    assert [arm["name"] for arm in report["arms"]] == arms
    plain, two, slowed, cached = (arm["decode"] for arm in report["arms"])
    sums = [arm["drive_bytes_per_second"] for arm in (plain, two, slowed)]
    assert sums == pytest.approx([rate * 5e7 for rate in (33.5, 20.7, 23.3)])
    assert (len(plain["drives"]), len(two["drives"]), plain["tokens"], slowed["tokens"]) == (4, 2, 4, 2)
    assert (two["experts_read_ahead"], plain["cache_hits"]) == (0, 0) and cached["cache_hits"] > 0
    # However slow the machine, no run can beat its drives.
    assert all(0 < arm["share_of_drives"] <= 1 and len(arm["repetition_seconds"]) == 2 for arm in (plain, two))


def test_the_benchmark_says_what_is_real_and_what_is_not(tmp_path):
    millrace("synth", "--out", tmp_path, "--widths-from", TINY, "--layers", 3, "--experts", 8)
    text = benchmark(tmp_path, "--emulate-drives", "2,1", "--emulate-scale", "auto", "--generated-routes")
    assert all(word in text for word in ["SYNTHETIC", "EMULATED at 2.00 GB/s, 1.00 GB/s", "INJECTED"])
    text = benchmark(tmp_path)
    assert "drives: real; reads checked" in text and "routes: the model's own" in text
    assert len(re.findall(r"[\d.]+% of the floor", text)) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["--emulate-drives", "7,0"],
        ["--emulate-scale", "auto"],
        ["--arm", "drives=2"],
        ["--arm", "speed=9"],
        ["--emulate-drives", "7,7", "--arm", "drives=1,copies=2"],
        ["--emulate-drives", "7,7", "--arm", "slow=3"],
    ],
)
def test_the_benchmark_refuses_what_makes_no_sense(arguments):
    assert arguments[-2] in refusal("benchmark", "--model-root", TINY, *arguments, status=2)


def test_usage_counts_are_saved_again_after_a_failure(brief, state_folder):
    (state_folder / "millrace").touch()
    with started("chat", "--model-root", brief, "--reasoning-effort", "none") as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        assert any(b"usage counts are not saved" in line for line in process.stderr)
        (state_folder / "millrace").unlink()
        process.communicate(b"two\n", PATIENCE_SECONDS)
    assert len(list(state_folder.rglob("*.counts"))) == 1
