"""Saved prefixes: nothing is computed twice, and nothing is misread."""

import json
import shutil
import stat
from collections import Counter

import pytest
from harness import (
    TINY,
    chat_ids,
    copy_model,
    id_list,
    millrace,
    notes,
    prompt_counts,
    refusal,
    run_json,
    writable_tensor,
)
from servers import CHAT, COMPLETIONS, DEMO, QUESTION, RESPONSES, STORY, cached, message_of, served, user

SYSTEM = {"role": "system", "content": "You are a friendly assistant. Keep your answers short."}
SCORED = {"logprobs": True, "top_logprobs": 2}


def cold(*messages, **fields):
    with served("--state-limit", 0, "--draft", "off") as server:
        answer = server.chat(*messages, **SCORED, **fields)
    assert cached(answer) == 0
    return answer["choices"]


def length_of(*messages):
    return len(chat_ids(DEMO, [(each["role"], each["content"]) for each in messages], add_generation_prompt=False))


@pytest.mark.parametrize("restarts", [False, True])
def test_only_new_tokens_are_computed(tmp_path, restarts):
    options = ["--state-dir", tmp_path / "states", "--draft-width", 3] if restarts else ["--state-limit", 0]

    def check(server, reused_tokens, *messages, **fields):
        rows = server.metric("pass_rows_total") - server.metric("drafted_tokens_total")
        rows += server.metric("accepted_tokens_total")
        answer = server.chat(*messages, **SCORED, **fields)
        assert cached(answer) == reused_tokens
        assert answer["choices"] == cold(*messages, **fields)
        rows -= server.metric("pass_rows_total") - server.metric("drafted_tokens_total")
        rows -= server.metric("accepted_tokens_total")
        assert -rows == answer["usage"]["total_tokens"] - 1 - reused_tokens

    def check_all(server, first):
        reply, usage = message_of(first), first["usage"]
        check(server, usage["prompt_tokens"], SYSTEM, STORY)
        check(server, usage["total_tokens"] - 1, SYSTEM, STORY, reply, QUESTION)
        check(server, length_of(SYSTEM), SYSTEM, QUESTION)
        # That state is kept in memory only.
        before_note = length_of(SYSTEM) if restarts else length_of(SYSTEM, user(STORY))
        check(server, before_note, SYSTEM, STORY, tool_choice="none", max_tokens=5)
        # Without its reasoning, the reply differs right after the prompt.
        check(server, usage["prompt_tokens"], SYSTEM, STORY, {"role": "assistant", "content": reply["content"]}, "Hi")

    with served(*options) as server:
        first = server.chat(SYSTEM, STORY)
        if not restarts:
            return check_all(server, first)
    with served(*options) as server:
        check_all(server, first)


def test_an_edit_of_the_last_message_keeps_the_history_before_it():
    history = ["Hi", {"role": "assistant", "content": "Hello! How can I help you?"}]
    with served() as server:
        server.chat(*history, QUESTION)
        assert cached(server.chat(*history, STORY, max_tokens=1)) == length_of(user("Hi"), history[1])


@pytest.mark.parametrize(("path", "field"), [(CHAT, "messages"), (RESPONSES, "input")])
def test_a_request_that_is_not_to_be_stored_stays_off_the_disk(tmp_path, path, field):
    body = {field: [SYSTEM, user(STORY * 9)], "store": False}
    with served("--state-dir", tmp_path) as server:
        server.call(path, body)
        server.call(path, body | {field: [user(QUESTION)]})
        before = server.metric("cached_tokens_total")
        server.call(path, body)
        assert server.metric("cached_tokens_total") - before > length_of(*body[field])
    assert not list(tmp_path.iterdir())
    with served("--state-dir", tmp_path) as server:
        server.call(path, body | {"store": True})
    assert list(tmp_path.iterdir())


@pytest.mark.parametrize("sends_reasoning", [True, False])
def test_a_turn_writes_two_states_and_outdated_ones_go_first(tmp_path, sends_reasoning):
    def converse(server, messages, turns):
        for turn in range(turns):
            messages.append(user(f"What is {turn} + 3?"))
            reply = message_of(answer := server.chat(*messages))
            messages.append(reply if sends_reasoning else {"role": "assistant", "content": reply["content"]})
            yield answer["usage"]

    def sizes():
        return [file.stat().st_size for file in (tmp_path / "all").iterdir()]

    with served("--state-dir", tmp_path / "all") as server:
        written = [sizes() for _ in converse(server, [SYSTEM], 8)]
    # The two commonest sizes are those of a page and of the logits.
    others = [size for size, _ in Counter(written[-1]).most_common(2)]
    counts = [sum(size not in others for size in each) for each in written]
    assert counts == list(range(3, 19, 2))

    paused = [user(STORY)]
    with served("--state-dir", tmp_path / "few", "--state-limit", sum(written[-1])) as server:
        paused.append(message_of(first := server.chat(*paused)))
        list(converse(server, [SYSTEM], 14))
    with served("--state-dir", tmp_path / "few") as server:
        assert cached(server.chat(*paused, "Hi", max_tokens=0)) == first["usage"]["total_tokens"] - 1
        assert cached(server.chat(SYSTEM, "Hi", max_tokens=0)) == length_of(SYSTEM)


def story(folder, *arguments, model=DEMO):
    words = ["--model-root", model, "--state-dir", folder, "--chat", "--prompt", STORY * 9, "--max-new", 40, "--stats"]
    return millrace("run", *words, *arguments)


def drafts_line(process):
    return [line for line in notes(process.stderr) if "drafts: " in line]


def test_run_chat_and_serve_share_the_store_and_the_drafters_context(tmp_path):
    first, second = (story(tmp_path, "--draft", "dspark", "--draft-width", 7) for _ in range(2))
    [(tokens, reused)] = prompt_counts(first.stderr)
    assert (reused, prompt_counts(second.stderr)) == (0, [(tokens, tokens)])
    assert (second.stdout, drafts_line(second)) == (first.stdout, drafts_line(first))
    turn = millrace("chat", "--demo", "--state-dir", tmp_path, "--stats", "--max-new", 1, input=(STORY * 9).encode())
    assert prompt_counts(turn.stderr) == [(tokens, tokens)]
    with served("--state-dir", tmp_path) as server:
        assert cached(server.chat(STORY * 9, max_tokens=1)) == tokens
    for option in ("--logits-out", "--router-trace"):
        assert prompt_counts(story(tmp_path, option, tmp_path / "out").stderr) == [(tokens, 0)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data[:8] + b"\2" + data[9:],
    ],
    ids=["cut", "empty", "flipped", "later version"],
)
def test_a_damaged_file_is_ignored_with_a_notice(tmp_path, damage):
    expected = story(tmp_path / "sound")
    [(tokens, _)] = prompt_counts(expected.stderr)
    noticed = 0
    for file in sorted((tmp_path / "sound").iterdir()):
        folder = shutil.copytree(tmp_path / "sound", tmp_path / file.name)
        (folder / file.name).write_bytes(damage(file.read_bytes()))
        again = story(folder)
        has_notice = b"is damaged or of another version" in again.stderr
        assert again.stdout == expected.stdout and has_notice == (prompt_counts(again.stderr) != [(tokens, tokens)])
        noticed += has_notice
    # The first page, the prompt's state and its logits.
    assert noticed == 3


def test_other_weights_or_arithmetic_are_recomputed_with_a_notice(tmp_path):
    model = copy_model(TINY, tmp_path / "model")

    def reused():
        process = millrace(
            "run", "--model-root", model, "--state-dir", tmp_path, "--prompt", "Hello", "--max-new", 2, "--stats"
        )
        return prompt_counts(process.stderr)[0][1], b"prompts are recomputed" in process.stderr

    assert [reused(), reused()] == [(0, False), (5, False)]
    writable_tensor(model, "model.norm.weight")[0] += 1
    assert [reused(), reused()] == [(0, True), (5, False)]
    story(tmp_path)
    assert b"prompts are recomputed" in story(tmp_path, "--draft", "off").stderr


def test_the_folder_is_private_and_keeps_its_limit_and_the_newest_and_other_files(tmp_path):
    folder = tmp_path / "states"
    shared = list(range(300))
    with served("--state-dir", folder, "--state-limit", "2MB") as server:
        (folder / "notes.state").write_text("mine")
        for turn in range(12):
            server.call(COMPLETIONS, {"prompt": [*shared, 400 + turn], "max_tokens": 2})
            assert sum(file.stat().st_size for file in folder.iterdir()) <= 2e6
    assert (folder / "notes.state").read_text() == "mine"
    modes = {stat.S_IMODE(file.stat().st_mode) for file in folder.glob("*-*.state")}
    assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})
    # A full store must not evict what it is about to load.
    with served("--state-dir", folder, "--state-limit", "2MB") as server:
        counts = [cached(server.call(COMPLETIONS, {"prompt": [*shared, last], "max_tokens": 2})) for last in (411, 400)]
    assert counts == [301, 0]


def test_a_folder_that_cannot_be_used(tmp_path, state_folder):
    (tmp_path / "file").touch()
    assert "not a folder" in refusal("run", "--demo", "--prompt", "a", "--state-dir", tmp_path / "file")
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    assert "other users" in refusal("serve", "--demo", "--port", 0, "--state-dir", tmp_path / "open")
    assert story(tmp_path / "small", "--state-limit", "1kB").stderr.count(b"raise --state-limit") == 1
    run_json(DEMO, "--prompt", "a", "--max-new", 1)
    assert not (state_folder / "millrace" / "prefixes").exists()


@pytest.mark.parametrize("named", [False, True])
def test_a_folder_that_is_deleted_is_made_again(named, state_folder, tmp_path):
    top = tmp_path / "top" if named else state_folder / "millrace"
    options = ["--state-dir", top / "prefixes"] if named else []
    shared = list(range(300))
    with served(*options) as server:
        for last in (400, 401):
            shutil.rmtree(top)
            server.call(COMPLETIONS, {"prompt": [*shared, last], "max_tokens": 2})
        assert "not saved" not in server.log()
    assert stat.S_IMODE((top / "prefixes").stat().st_mode) == 0o700
    with served(*options) as server:
        assert cached(server.call(COMPLETIONS, {"prompt": [*shared, 401], "max_tokens": 2})) == 301


def test_a_state_above_the_limit_evicts_nothing_and_one_just_below_it_is_kept_whole(tmp_path):
    def reused(folder, tokens, limit):
        prompt = ["--prompt-ids", id_list(index % 250 for index in range(tokens, 0, -1)), "--max-new", 1]
        process = millrace("run", "--demo", *prompt, "--json", "--state-dir", folder, "--state-limit", limit)
        return json.loads(process.stdout)["stats"]["reused_tokens"], b"raise --state-limit" in process.stderr

    reused(tmp_path / "alone", 1000, "1GB")
    long_bytes = sum(file.stat().st_size for file in (tmp_path / "alone").iterdir())
    folder = tmp_path / "shared"
    reused(folder, 5, long_bytes - 1)
    before = sorted(folder.iterdir())
    assert reused(folder, 1000, long_bytes - 1) == (0, True)
    assert sorted(folder.iterdir()) == before and reused(folder, 5, long_bytes - 1) == (5, False)
    assert [reused(folder, 1000, long_bytes) for _ in range(2)] == [(0, False), (1000, False)]
