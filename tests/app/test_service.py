"""A server that is left running: its log, its signals, its memory and its faults."""

import configparser
import json
import os
import plistlib
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import (
    BINARY,
    IS_SANITIZED,
    PATIENCE_SECONDS,
    REPOSITORY,
    TINY,
    copy_model,
    environment,
    least_memory,
    millrace,
    started,
)
from installs import make_drives
from remedies import fine_tune, place, unmount
from servers import (
    ANSWER,
    COMPLETIONS,
    DEMO,
    LETTERS,
    QUESTION,
    RESPONSES,
    Server,
    cached,
    events_of,
    message_of,
    served,
    until,
)

PACKAGING = REPOSITORY / "packaging"
REPLY = LETTERS | {"prompt": "a", "max_tokens": 120, "seed": 1}
PROMPT = [97 + (at * at) % 26 for at in range(3000)]
UNCACHED = ["--cache", 0, "--draft", "off"]


def health(server, **headers):
    with server.open("/health", **headers) as response:
        return response.status, json.load(response)


def text_of(events):
    return "".join(event["choices"][0]["text"] for event in events)


def test_the_log_has_times_and_the_cause_of_each_refusal():
    with served("--api-key", "sesame") as server:
        server.call("/v1/models?key=private", status=401)
        server.call(COMPLETIONS, {"prompt": "a", "n": 0}, status=400, X_Api_Key="sesame")
        server.stop()
        lines = server.log().partition("Ctrl-C stops\n")[2].splitlines()
    for line in lines:
        assert (
            abs(datetime.strptime(line.split()[0], "%Y-%m-%dT%H:%M:%S%z").timestamp() - datetime.now().timestamp())
            < 3000
        )
    first, second = (line for line in lines if " refused " in line)
    assert "'GET /v1/models' from 127.0.0.1 with 401: the API key is missing" in first
    assert "'POST /v1/completions' from 127.0.0.1 with 400: n " in second


def test_a_log_that_nobody_reads_stops_nothing():
    with started("serve", "--demo", "--port", 0) as process:
        port = next(found[1] for line in process.stderr if (found := re.search(rb"listening on \S+:(\d+)", line)))
        server = Server.__new__(Server)
        server.port = int(port)

        def flood():
            with server.connect() as connection:
                for _ in range(2000):
                    connection.request("GET", "/" + "x" * 100)
                    connection.getresponse().read()

        flood()
        assert message_of(server.chat(QUESTION))["content"] == ANSWER
        with ThreadPoolExecutor() as pool:
            told = pool.submit(lambda: next(line for line in process.stderr if b"were dropped" in line))
            until(lambda: server.call("/absent", status=404) and told.done())
        flood()
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cuts_off_a_pass_that_would_take_hours(ending):
    with served("--emulate-drives", 0.000001, *UNCACHED, model=TINY) as server:
        with server.open(COMPLETIONS, {"prompt": PROMPT, "stream": True}) as response:
            until(lambda: server.metric("running_sequences") == 1 or "prompt" in server.log())
            server.process.send_signal(ending)
            assert "shutting down" in list(events_of(response))[-1]["error"]["message"]
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert server.log().endswith(" stopped\n")


def test_a_server_under_nohup_outlives_its_terminal():
    with served(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as server:
        server.process.send_signal(signal.SIGHUP)
        assert message_of(server.chat(QUESTION))["content"] == ANSWER
        assert "stopping" not in server.log()


def test_each_slow_pass_of_a_prompt_is_saved_and_the_time_left_is_the_whole_prompts():
    body = {"prompt": PROMPT, "max_tokens": 1}
    with served("--emulate-drives", 0.0001, "--pass-rows", 100, *UNCACHED, model=TINY) as server:
        with server.open(COMPLETIONS, body | {"stream": True}):
            until(lambda: server.metric("passes_total") >= 2)
            pass_seconds = server.metric("pass_seconds_total") / 2
            server.kill()
        status = re.search(r"layer \d+ of \d+, (?:(\d+) min )?([\d.]+) s and (\d+) further", server.log())
        *left, later = status.groups("0")
    assert pass_seconds > 2
    assert int(later) >= 2800 and 60 * int(left[0]) + float(left[1]) > 5 * pass_seconds
    with served(model=TINY) as server:
        assert cached(server.call(COMPLETIONS, body)) >= 200


def memory_bytes(server, name="VmRSS"):
    return 1024 * int(re.search(name + r":\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux" or IS_SANITIZED, reason="it reads the memory from /proc")
def test_an_idle_server_gives_its_memory_back(tmp_path):
    millrace(
        "synth",
        "--out",
        tmp_path / "m",
        "--widths-from",
        TINY,
        "--layers",
        2,
        "--experts",
        4,
        "--vocab",
        1_000_000,
        "--sparse",
    )
    with served("--unload-seconds", 0, model=tmp_path / "m") as server:
        loaded_bytes = memory_bytes(server)
    with served("--unload-seconds", 0.2, model=tmp_path / "m") as server:
        for _ in range(2):
            until(lambda: server.metric("model_loaded") == 0)
            assert memory_bytes(server) < loaded_bytes - 100e6
            server.call(COMPLETIONS, {"prompt": [1], "max_tokens": 1})


@pytest.mark.skipif(sys.platform != "linux" or IS_SANITIZED, reason="it limits the address space")
def test_a_load_without_room_for_its_threads_is_a_fault_that_passes(expected_reply):
    stack_bytes = 2**30
    with served(
        *["--unload-seconds", 0.1, "--hold-seconds", 0, "--device", "cpu"],
        model=TINY,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_STACK, (stack_bytes, stack_bytes)),
    ) as server:
        until(lambda: "given back" in server.log())
        # Room for the connection's thread and for one more.
        most_bytes = memory_bytes(server, "VmSize") + 5 * stack_bytes // 2
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (most_bytes, resource.RLIM_INFINITY))
        assert "cannot start a thread" in server.call(COMPLETIONS, REPLY, status=503)["error"]["message"]
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        until(lambda: health(server)[0] == 200)
        assert server.call(COMPLETIONS, REPLY)["choices"][0]["text"] == expected_reply


@pytest.mark.parametrize(("options", "fields"), [([], {}), ([], {"store": False}), (["--state-limit", 0], {})])
def test_a_request_loads_the_model_again_and_finds_its_prefix(options, fields):
    with served("--unload-seconds", 0.2, *options) as server:
        first = server.chat(QUESTION, **fields)
        until(lambda: "given back" in server.log() and server.metric("model_loaded") == 0)
        assert server.call("/health") == {"status": "ok", "running": 0, "waiting": 0, "loaded": False}
        assert server.call("/api/ps") == {"models": []}
        read_bytes = server.metric("expert_bytes_read_total")
        second = server.chat(QUESTION, **fields)
        assert message_of(second) == message_of(first) and cached(second) > 10
        assert server.metric("expert_bytes_read_total") > read_bytes


def cut_short(paths):
    whole = {path: path.read_bytes() for path in paths}
    for path, data in whole.items():
        os.truncate(path, len(data) // 10)
    return lambda: [path.write_bytes(data) for path, data in whole.items()]


def blank(paths):
    whole = {path: path.read_bytes() for path in paths}
    for path, data in whole.items():
        path.write_bytes(bytes(len(data)))
    return lambda: [path.write_bytes(data) for path, data in whole.items()]


def unplug(paths):
    """The files that were open stay broken, and those that come back are others."""
    [drive] = {path.parents[1] for path in paths}
    copy = shutil.copytree(drive, drive.with_name("copy"))
    cut_short(paths)
    shutil.rmtree(drive)
    copy.rename(drive)
    return unmount(drive)


@pytest.fixture(scope="module")
def expected_reply():
    with served("--state-limit", 0, model=TINY) as server:
        return server.call(COMPLETIONS, REPLY)["choices"][0]["text"]


@pytest.fixture
def placed(model, tmp_path):
    place(model, *make_drives(tmp_path, (1, 1)), "--move")
    return SimpleNamespace(root=model, files=list(tmp_path.glob("drive1/*/extents")))


@pytest.mark.parametrize("damage", [cut_short, blank, unplug, None])
def test_a_drives_fault_is_reported_and_holds_a_reply_until_it_is_over(damage, placed, tmp_path, expected_reply):
    root = placed.root if damage else copy_model(TINY, tmp_path / "plain")
    files = placed.files if damage else list(root.glob("*.safetensors"))
    with (
        served("--emulate-drives", 0.004, "--hold-seconds", 0, *UNCACHED, model=root) as server,
        server.open(COMPLETIONS, REPLY | {"stream": True}) as response,
    ):
        events = events_of(response)
        begun = until(lambda: text_of([next(events)]))
        mend = (damage or cut_short)(files)
        status, report = until(lambda: (found := health(server))[0] != 200 and found)
        assert (status, report["status"]) == (503, "fault") and "; " in report["fault"]
        assert "; " in server.call(COMPLETIONS, {"prompt": "b"}, status=503)["error"]["message"]
        until(lambda: health(server)[1]["waiting"] == 1 and server.metric("model_loaded") == 0)
        mend()
        assert begun + text_of(events) == expected_reply
        server.wait_until_idle()
        assert "all work is held" in server.log() and "the fault is over" in server.log()


def test_a_fault_holds_new_and_stored_work_and_its_cause_needs_the_key(placed, expected_reply):
    key = {"X_Api_Key": "sesame"}
    with (
        served("--api-key", "sesame", "--hold-seconds", 1000, *UNCACHED, model=placed.root) as server,
        ThreadPoolExecutor() as pool,
    ):
        mend = cut_short(placed.files)
        stored = server.call(RESPONSES, {"input": "a", "background": True, "max_output_tokens": 5}, **key)
        until(lambda: health(server)[0] == 503)
        answer = pool.submit(server.call, COMPLETIONS, REPLY, **key)
        until(lambda: health(server)[1]["waiting"] == 2)
        assert "fault" not in health(server)[1] and "drive1" in health(server, **key)[1]["fault"]
        mend()
        assert answer.result()["choices"][0]["text"] == expected_reply
        until(lambda: server.call(f"{RESPONSES}/{stored['id']}", **key)["status"] in ["incomplete", "completed"])


@pytest.mark.parametrize(
    ("install", "words"), [(partial(copy_model, DEMO), "another model"), (fine_tune, "other weights")]
)
def test_another_model_in_the_folder_is_a_fault(model, tmp_path, install, words):
    with served("--unload-seconds", 0.1, "--hold-seconds", 0, model=model) as server:
        until(lambda: server.metric("model_loaded") == 0)
        model.rename(tmp_path / "away")
        install(model)
        assert words in server.call(COMPLETIONS, REPLY, status=503)["error"]["message"]
        shutil.rmtree(model)
        (tmp_path / "away").rename(model)
        until(lambda: health(server)[0] == 200)
        server.call(COMPLETIONS, REPLY)


def test_the_advertised_context_is_what_fits(model):
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2**20
    (model / "config.json").write_text(json.dumps(config))
    with served("--memory", least_memory(model) + 20_000_000, "--draft", "off", model=model) as server:
        [entry] = server.call("/v1/models")["data"]
        fits = entry["max_model_len"]
        assert 0 < fits < 2**20 and entry["max_input_tokens"] == entry["context_length"] == fits
        refused = server.call(COMPLETIONS, {"prompt": "a" * (fits + 1)}, status=400)
        assert refused["error"]["code"] == "context_length_exceeded"
        with server.open(COMPLETIONS, {"prompt": "a" * fits, "stream": True}) as response:
            assert response.status == 200
            server.kill()


def service_commands(home):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(PACKAGING / "millrace.service")
    path = unit["Service"]["Environment"].replace("%h", str(home))
    yield ["env", path, *shlex.split(unit["Service"]["ExecStart"])]
    yield plistlib.loads((PACKAGING / "millrace.plist").read_bytes())["ProgramArguments"]


def test_the_service_files_start_a_server_with_the_users_options(tmp_path):
    for folder in [".local/bin", ".config/millrace", "Library/Logs"]:
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / ".local/bin/millrace").symlink_to(BINARY)
    (tmp_path / ".config/millrace/config.toml").write_text(f'model-root = "{DEMO}"\n[serve]\nport = 0\n')
    variables = environment(HOME=str(tmp_path), MILLRACE_CONFIG="", XDG_CONFIG_HOME="")
    for words in service_commands(tmp_path):
        with (
            (tmp_path / "Library/Logs/millrace.log").open("w") as log,
            subprocess.Popen(words, stderr=log, env=variables) as process,
        ):
            server = Server(process, log)
            assert message_of(server.chat(QUESTION))["content"] == ANSWER
            server.stop()
