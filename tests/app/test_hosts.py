"""Several hosts as one, as ranks on loopback."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from groups import group_refusal, mpirun, needs_mpi, on_folders, processes_of, started_group
from harness import (
    BINARY,
    GOLDEN,
    PATIENCE_SECONDS,
    TINY,
    copy_model,
    least_memory,
    millrace,
    refusal,
    writable_tensor,
)
from installs import PROMPT, golden_logits
from remedies import fine_tune
from servers import ANSWER, COMPLETIONS, DEMO, LETTERS, QUESTION, Server, events_of, message_of, served, until

pytestmark = needs_mpi
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks in /proc")


def run_on(tmp_path, ranks):
    """The one result, and the logits."""
    ranks[0] += ["--logits-out", tmp_path / "logits"]
    return json.loads(mpirun(ranks).stdout), (tmp_path / "logits").read_bytes()


@pytest.mark.parametrize(("name", "count"), [("tiny", 1), ("tiny", 3), ("odd", 2), ("k3.1", 4)])
def test_any_number_of_hosts_gives_one_machines_bytes_and_all_of_them_read(tmp_path, name, count):
    result, logits = run_on(tmp_path, on_folders([GOLDEN / name] * count, "run", *PROMPT, "--json", "--cache", 0))
    assert logits == golden_logits(name)
    hosts = result["hosts"]
    assert [host["rank"] for host in hosts] == list(range(count)) and all(host["bytes_read"] > 0 for host in hosts)
    alone = json.loads(millrace("run", "--model-root", GOLDEN / name, *PROMPT, "--json", "--cache", 0).stdout)
    assert "hosts" not in alone
    assert sum(host["bytes_read"] for host in hosts) == alone["stats"]["expert_bytes_read"]


def test_hosts_may_differ_in_drives_packing_threads_and_caches(tmp_path):
    placed = copy_model(TINY, tmp_path / "placed")
    (tmp_path / "drive").mkdir()
    millrace("place", "--model-root", placed, "--move", "--drive", f"{tmp_path / 'drive'}=1")
    millrace("pack", "--model-root", placed)
    ranks = on_folders([TINY, placed, TINY], "run", *PROMPT, "--json")
    ranks[1] += ["--threads", 3, "--read-ahead", "off"]
    ranks[2] += ["--threads", 1, "--cache", "200kB"]
    result, logits = run_on(tmp_path, ranks)
    assert logits == golden_logits() and result["hosts"][1]["cache_hits"] > 0


@pytest.mark.parametrize("is_packed", [False, True])
def test_other_hosts_hold_the_trunk_that_the_first_would_stream(tmp_path, model, is_packed):
    if is_packed:
        millrace("pack", "--model-root", model)
    ranks = on_folders([model, TINY, TINY], "run", *PROMPT, "--json")
    ranks[0] += ["--memory", least_memory(model, "--hosts", 3)]
    result, logits = run_on(tmp_path, ranks)
    assert logits == golden_logits() and result["stats"]["decode"]["trunk_bytes_read"] == 0
    assert all(host["trunk_bytes_multiplied"] > 0 for host in result["hosts"][1:])


def test_a_batch_and_a_benchmark_print_one_result(tmp_path):
    (tmp_path / "in.txt").write_text(f"{QUESTION}\nWhat is 20 + 22?\n")
    mpirun([["batch", "--demo", tmp_path / "in.txt", "--out", tmp_path / "out"]] * 3)
    answers = [json.loads(line)["response"]["body"] for line in (tmp_path / "out").read_text().splitlines()]
    assert [message_of(answer)["content"] for answer in answers] == [ANSWER, "The answer is 42."]

    ranks = on_folders([TINY] * 2, "benchmark", "--json", "--reps", 1, "--max-new", 8, "--emulate-network", 2.5)
    ranks[0] += ["--emulate-drives", 0.006]
    ranks[1] += ["--emulate-drives", 0.002]
    result = json.loads(mpirun(ranks).stdout)
    assert result["arms"][0]["decode"]["drive_bytes_per_second"] == pytest.approx(8e6)
    assert result["hosts"][0]["bytes_read"] > result["hosts"][1]["bytes_read"] > 0


def test_another_checkpoint_is_refused_by_its_hosts_name(tmp_path, model):
    writable_tensor(model, "model.layers.2.block_sparse_moe.experts.3.w2.weight_packed")[0, 0] ^= 1
    for other, cause in [
        (GOLDEN / "odd", "its config or its trunk"),
        (fine_tune(tmp_path / "tuned"), "its config or its trunk"),
        (model, "expert 3 of layer 2"),
        (tmp_path / "empty", "has no model"),
    ]:
        line = group_refusal(on_folders([TINY, TINY, other], "run", *PROMPT))
        assert f"host '{os.uname().nodename}' (rank 2)" in line and cause in line


def test_another_release_is_refused_and_the_program_starts_without_its_plugin(tmp_path):
    version = millrace("--version").stdout.split()[-1]
    other = tmp_path / "millrace"
    other.write_bytes(BINARY.read_bytes().replace(version + b"\0", b"9" + version[1:] + b"\0"))
    other.chmod(0o755)
    words = ["run", "--model-root", TINY, *PROMPT]
    assert "built without MPI" in group_refusal([(other, words)])
    assert b"libmpi" not in other.read_bytes()
    shutil.copy(BINARY.with_name("millrace-mpi.so"), tmp_path)
    assert "(rank 1) runs Millrace '9" in group_refusal([words, (other, words)])


@on_linux
@pytest.mark.skipif(os.cpu_count() < 2, reason="there is only one core")
def test_a_rank_that_is_bound_to_one_core_says_so():
    ranks = on_folders([TINY], "run", *PROMPT)
    assert b"(rank 0) is bound to one core" in mpirun(ranks, binding="core").stderr


@contextmanager
def served_by_group(model, *options):
    ranks = on_folders([model] * 3, "serve", "--port", 0, "--threads", 1, *options)
    with tempfile.NamedTemporaryFile() as log, started_group(ranks, log) as job:
        yield Server(job, log)


def processor_seconds(process):
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@on_linux
def test_a_server_answers_and_its_idle_ranks_do_not_spin():
    with served_by_group(DEMO) as server:
        assert message_of(server.chat(QUESTION))["content"] == ANSWER
        time.sleep(0.5)
        ranks = processes_of(server.process).values()
        before = [processor_seconds(rank) for rank in ranks]
        time.sleep(2)
        assert all(processor_seconds(rank) - earlier < 0.4 for rank, earlier in zip(ranks, before, strict=True))
        os.kill(processes_of(server.process)[0], signal.SIGTERM)
        assert server.process.wait(PATIENCE_SECONDS) == 0, server.log()


@on_linux
@pytest.mark.parametrize(
    ("rank", "mishap", "words"),
    [
        (2, signal.SIGKILL, "rank 2"),
        (2, signal.SIGSTOP, "(rank 2) has been silent"),
        (0, signal.SIGSTOP, "(rank 0) has"),
    ],
)
def test_a_lost_host_ends_the_job_by_name_and_the_reply_resumes(rank, mishap, words):
    body = LETTERS | {"prompt": "a", "max_tokens": 300}
    with served_by_group(TINY, "--host-seconds", 5, "--emulate-drives", 0.005, "--cache", 0) as server:
        with server.open(COMPLETIONS, body | {"stream": True}) as response:
            events = events_of(response)
            begun = "".join(next(events)["choices"][0]["text"] for _ in range(20))
            os.kill(processes_of(server.process)[rank], mishap)
            assert server.process.wait(PATIENCE_SECONDS) != 0
        assert words in server.log() and os.uname().nodename.split(".")[0] in server.log()
    with served(model=TINY) as server:
        assert "".join(event["choices"][0]["text"] for event in server.stream(COMPLETIONS, body)).startswith(begun)


def test_plan_predicts_a_group_and_what_another_host_would_add():
    machine = ["plan", "--json", "--device", "cpu", "--memory", "8GB", "--cache", 0, "--draft", "off", "--context", 64]
    machine += ["--model-root", TINY, "--drive-rates", 0.001, "--memory-rate", 90, "--arithmetic-rate", 1]
    alone = json.loads(millrace(*machine).stdout)
    described = json.loads(millrace(*machine, "--hosts", 2).stdout)
    found = json.loads(mpirun([machine] * 2).stdout)
    speed = alone["decode"]["tokens_per_second"]
    assert alone["with_another_host"]["decode"] == described["group"]["decode"] and "group" not in alone
    assert (
        1.4 * speed < described["group"]["decode"]["tokens_per_second"] <= found["group"]["decode"]["tokens_per_second"]
    )
    assert found["group"]["decode"]["tokens_per_second"] < 2 * speed
    assert [host["drive_bytes_per_second"] for host in found["hosts"]] == [1e6, 1e6]
    slow = json.loads(millrace(*machine, "--hosts", 8, "--network-rate", 0.0001).stdout)
    assert (described["group"]["decode"]["limit"], slow["group"]["decode"]["limit"]) == ("drives", "network")


def test_options_of_a_group_are_refused_without_one(tmp_path):
    assert "mpirun" in refusal("benchmark", "--model-root", TINY, "--emulate-network", 1)
    assert "mpirun" in refusal("setup", "--model-root", tmp_path, "--copies", 2)


def test_a_group_rests_and_holds_its_work_while_a_helpers_drive_is_at_fault(model):
    body = LETTERS | {"prompt": "a", "max_tokens": 20, "seed": 1}
    words = ["serve", "--port", 0, "--threads", 1, "--cache", 0, "--hold-seconds", 0]
    with tempfile.NamedTemporaryFile() as log, started_group(on_folders([TINY, model], *words), log) as job:
        server = Server(job, log)
        expected = server.call(COMPLETIONS, body)["choices"]
        for shard in model.glob("*.safetensors"):
            os.truncate(shard, 1000)
        assert "(rank 1)" in server.call(COMPLETIONS, body | {"prompt": "b"}, status=503)["error"]["message"]
        shutil.copytree(TINY, model, dirs_exist_ok=True, copy_function=shutil.copyfile)
        until(lambda: server.metric("fault") == 0)
        assert server.call(COMPLETIONS, body)["choices"] == expected
