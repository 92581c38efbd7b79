"""What is stored is private, bounded and deleted for good, and the disk's faults cost only durability."""

import os
import re
import resource
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from harness import REPOSITORY, TINY, millrace, refusal
from servers import (
    ANSWER,
    CHAT,
    COMPLETIONS,
    DEMO,
    LETTERS,
    MESSAGES,
    QUESTION,
    RESPONSES,
    events_of,
    served,
    stored_bytes,
    stored_rows,
    until,
    user,
)

SECRET = "Tell me a story about Zanzibar"
ENDLESS = LETTERS | {"input": "a", "max_output_tokens": 8000}


def leftovers(state_folder):
    return [*stored_rows(state_folder, "items"), *stored_rows(state_folder, "parts"), *prefixes(state_folder)]


def prefixes(state_folder):
    return set(state_folder.rglob("*.state"))


def is_stored(server, name):
    with server.open(f"{RESPONSES}/{name}") as response:
        return response.status == 200


def converse(server, text):
    name = server.call("/conversations", {"messages": [user(text)], "reply": True})["id"]
    until(lambda: not server.call(f"/conversations/{name}")["pending"])
    return name


def test_only_the_owner_can_read_it(state_folder):
    with served(umask=0) as server:
        server.call(RESPONSES, {"input": SECRET})
        files = list((state_folder / "millrace").glob("work.*"))
        assert len(files) == 4
        assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


@pytest.mark.parametrize("kind", ["response", "conversation", "file"])
def test_deletion_leaves_no_text_and_no_saved_prefix(state_folder, kind):
    with served() as server:
        kept = server.call(RESPONSES, {"input": QUESTION, "instructions": "Be brief."})["id"]
        earlier_prefixes = prefixes(state_folder)
        if kind == "response":
            path = f"{RESPONSES}/{server.call(RESPONSES, {'input': SECRET})['id']}"
        elif kind == "conversation":
            path = f"/conversations/{converse(server, SECRET)}"
        else:
            path = f"/v1/files/{server.client().files.create(file=SECRET.encode() * 9000, purpose='batch').id}"
        assert b"Zanzibar" in stored_bytes(state_folder)
        assert kind == "file" or prefixes(state_folder) > earlier_prefixes
        server.call(path, method="DELETE")
        assert b"Zanzibar" not in stored_bytes(state_folder)
        assert prefixes(state_folder) == earlier_prefixes and is_stored(server, kept)


def test_deleting_a_running_response_leaves_nothing(state_folder):
    with served("--draft", "off", model=TINY) as server:
        name = server.call(RESPONSES, ENDLESS | {"background": True})["id"]
        server.wait_for_tokens(20)
        server.call(f"{RESPONSES}/{name}", method="DELETE")
        server.wait_until_idle()
    assert leftovers(state_folder) == []


def test_the_command_lists_and_deletes(state_folder):
    with served() as server:
        server.chat(QUESTION)
        response = server.call(RESPONSES, {"input": SECRET})["id"]
        conversation = converse(server, "Hello\x1b[2J\nthere")
    listed = millrace("stored").stdout.decode()
    assert re.fullmatch(rf"{conversation} .* ago  Hello \[2J there\n{response} .* ago  completed\n", listed)
    assert "nothing is stored as" in refusal("stored", "--delete", response, "--delete", "resp_0")
    millrace("stored", "--delete", response)
    assert b"Zanzibar" not in stored_bytes(state_folder) and prefixes(state_folder)
    millrace("stored", "--delete", "all")
    assert leftovers(state_folder) == []


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_store_false_leaves_nothing_once_it_is_delivered(state_folder, path):
    with served() as server:
        server.stream(path, {"messages": [user(SECRET)], "input": SECRET, "store": False})
        assert (state_folder / "millrace" / "work.sqlite-wal").stat().st_size == 0
        assert leftovers(state_folder) == []
        assert b"seed" not in stored_bytes(state_folder)


def test_one_option_writes_nothing_and_all_still_works(state_folder, tmp_path):
    nothing = ["--state-limit", 0]
    millrace("run", "--model-root", DEMO, "--prompt", "a", *nothing)
    about_the_model = set(state_folder.rglob("*"))
    assert {path.name for path in state_folder.glob("millrace/*")} <= {"checksums", "gpus"}
    millrace("chat", "--model-root", DEMO, *nothing, input=b"Hi\n")
    (tmp_path / "in").write_text(QUESTION)
    millrace("batch", tmp_path / "in", "--out", tmp_path / "out", "--model-root", DEMO, *nothing)
    with served(*nothing) as server:
        assert server.call(f"/conversations/{converse(server, QUESTION)}")["messages"][1]["content"] == ANSWER
        assert is_stored(server, server.call(RESPONSES, {"input": SECRET})["id"])
    assert set(state_folder.rglob("*")) == about_the_model


def leave_unfinished_work(server):
    """A paused reply, and a background response."""
    with server.open(COMPLETIONS, LETTERS | {"prompt": "a", "max_tokens": 8000, "stream": True}) as response:
        next(events_of(response))
    return server.call(RESPONSES, ENDLESS | {"background": True})["id"]


def overfill(server):
    """The names of responses that pass 1 MB together."""
    body = {"input": QUESTION, "max_output_tokens": 1, "metadata": {"a": "b" * 50_000}}
    return [server.call(RESPONSES, body)["id"] for _ in range(30)]


def test_the_size_limit_evicts_the_least_used_and_nothing_unfinished(state_folder):
    with served("--draft", "off", "--store-limit", "1MB", model=TINY) as server:
        unfinished = leave_unfinished_work(server)
    with served() as server:
        uncollected = server.call(RESPONSES, {"input": QUESTION, "background": True})["id"]
        names = overfill(server)
        assert [is_stored(server, name) for name in (unfinished, uncollected, names[0], names[-1])] == [1, 1, 0, 1]
        with pytest.raises(Exception, match="raise --store-limit"):
            server.client().files.create(file=b"a" * 1_100_000, purpose="batch")
    assert (state_folder / "millrace" / "work.sqlite").stat().st_size < 1_200_000
    assert b"paused" in millrace("stored").stdout


def test_the_size_limit_holds_in_memory_too():
    with served("--state-limit", 0, "--store-limit", "1MB") as server:
        names = overfill(server)
        assert [is_stored(server, name) for name in (names[0], names[-1])] == [0, 1]


def test_a_waiting_request_that_is_refused_after_a_restart_fails_and_is_erased(state_folder):
    with served("--draft", "off", model=TINY) as server:
        name = server.call(RESPONSES, ENDLESS | {"background": True})["id"]
    with closing(sqlite3.connect(state_folder / "millrace" / "work.sqlite")) as database, database:
        database.execute("UPDATE parts SET bytes = ? WHERE track = 2", [b'{"input": "Zanzibar", "top_p": 7}'])
    with served("--draft", "off", model=TINY) as server:
        assert "top_p" in until(lambda: server.call(f"{RESPONSES}/{name}")["error"])["message"]
        assert server.call(f"{RESPONSES}/{name}")["status"] == "failed"
    assert b"Zanzibar" not in stored_bytes(state_folder)


def test_the_age_limit_evicts_all_but_unfinished_work(state_folder):
    with served("--draft", "off", model=TINY) as server:
        server.call(RESPONSES, {"input": SECRET, "max_output_tokens": 1})
        its_prefixes = prefixes(state_folder)
        server.call("/conversations", {"messages": [user(SECRET)]})
        unfinished = leave_unfinished_work(server)
    with closing(sqlite3.connect(state_folder / "millrace" / "work.sqlite")) as database, database:
        database.execute("UPDATE items SET used_microseconds = ?", [int((time.time() - 31 * 86400) * 1e6)])
    for file in its_prefixes:
        os.utime(file, (0, 0))
    assert len(millrace("stored", "--store-days", 32).stdout.splitlines()) == 4
    assert len(millrace("stored").stdout.splitlines()) == 4
    listed = millrace("stored", "--store-days", 30).stdout.decode().splitlines()
    assert len(listed) == 2 and listed[0].startswith(unfinished) and listed[1].endswith("paused")
    assert its_prefixes and not its_prefixes & prefixes(state_folder)
    assert b"Zanzibar" not in stored_bytes(state_folder)


def test_a_full_disk_costs_durability_until_there_is_room_again():
    def limit_files(size_bytes):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))

    with served() as server:
        before, doomed = (server.call(RESPONSES, {"input": QUESTION})["id"] for _ in range(2))
        limit_files(4000)
        during = server.client().responses.create(model="k3", input=QUESTION, previous_response_id=before)
        conversation = converse(server, QUESTION)
        assert during.status == "completed" and server.client().responses.retrieve(during.id) == during
        assert server.log().count("would not survive a restart") == 1
        assert (
            "not deleted it yet"
            in server.call(f"{RESPONSES}/{doomed}", method="DELETE", status=507)["error"]["message"]
        )
        limit_files(resource.RLIM_INFINITY)
        until(lambda: "stored on disk again" in server.log())
        server.kill()
    with served() as server:
        assert [is_stored(server, name) for name in (before, doomed, during.id)] == [True, False, True]
        assert server.call(f"/conversations/{conversation}")["messages"][1]["content"] == ANSWER


@pytest.mark.parametrize("fault", ["version 2", "not a database"])
def test_a_file_that_it_cannot_use_is_named_and_left_alone(state_folder, fault):
    millrace("stored")
    path = state_folder / "millrace" / "work.sqlite"
    if fault == "version 2":
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 2")
    else:
        path.write_bytes(b"something else" * 500)
    content = path.read_bytes()
    process = millrace("chat", "--model-root", DEMO, input=f"{QUESTION}\n".encode())
    assert process.stdout.decode().strip() == ANSWER
    assert re.search(f"work.sqlite.*{fault}", process.stderr.decode()) and fault in refusal("stored")
    assert path.read_bytes() == content


def test_a_deleted_folder_is_made_again(state_folder):
    with served() as server:
        server.call(RESPONSES, {"input": QUESTION})
        (state_folder / "millrace").rename(state_folder / "gone")
        name = server.call(RESPONSES, {"input": QUESTION})["id"]
    with served() as server:
        assert is_stored(server, name)


def test_version_1_opens_whole(state_folder):
    (state_folder / "millrace").mkdir()
    shutil.copy(REPOSITORY / "tests" / "data" / "formats" / "work-1.sqlite", state_folder / "millrace" / "work.sqlite")
    with served() as server:
        client = server.client()
        [summary] = server.call("/conversations")["data"]
        question, reply = server.call(f"/conversations/{summary['id']}")["messages"]
        assert (question["attachments"], reply["content"][:3]) == ([{"name": "a.txt", "text": "Hi"}], "The")
        finished, background = sorted(
            re.findall(r"^resp_\w+", millrace("stored").stdout.decode(), re.M),
            key=lambda name: client.responses.retrieve(name).background,
        )
        assert client.responses.retrieve(finished).output_text == ANSWER
        assert client.responses.create(model="k3", input="Hi", previous_response_id=finished).usage.input_tokens > 30
        assert len(list(client.responses.retrieve(background, stream=True))[-1].response.output_text) == 300
        [batch] = client.batches.list()
        until(lambda: client.batches.retrieve(batch.id).status == "completed")
        assert len(client.files.content(client.batches.retrieve(batch.id).output_file_id).text.splitlines()) == 2
        assert client.files.content(batch.input_file_id).text.count("custom_id") == 2
        assert server.metric("generated_tokens_total") < 300 + 2 * 200 - 100


def test_conversations_refuse_what_would_lose_a_turn():
    with served("--draft", "off") as server:
        name = converse(server, QUESTION)
        path = f"/conversations/{name}"
        stored = server.call(path)
        assert (stored["title"], stored["messages"][1]["content"]) == (QUESTION, ANSWER)
        assert (
            "nothing to reply to" in server.call(path, stored | {"reply": True}, 400, method="PUT")["error"]["message"]
        )
        too_long = {"messages": [user("q7 " * 9000)], "reply": True}
        assert server.call(path, stored | too_long, 400, method="PUT")["error"]["code"] == "context_length_exceeded"
        millrace("chat", "--model-root", DEMO, "--resume", name, input=b"What is 2 + 2?\n")
        assert "changed elsewhere" in server.call(path, stored, 409, method="PUT")["error"]["message"]
        assert len(server.call(path)["messages"]) == 4
