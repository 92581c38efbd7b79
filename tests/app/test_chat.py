"""`chat` through a pipe."""

import signal

from harness import PATIENCE_SECONDS, PICTURES, TINY, chat_ids, millrace, notes, prompt_counts, run_json, started
from servers import served

PLAIN = ["--reasoning-effort", "none"]


def chat(model, lines, *options, status=0):
    return millrace("chat", "--model-root", model, "--stats", *options, input=lines, status=status)


def test_a_turn_computes_only_what_is_new(brief):
    process = chat(brief, b"one\ntwo\n", *PLAIN, "--system", "Be brief.")
    messages = [("system", "Be brief."), ("user", "one"), ("assistant", "ok"), ("user", "two")]
    first, second = (len(chat_ids(brief, messages[:count], reasoning_effort="none")) for count in (2, 4))
    assert process.stdout == b"ok\nok\n"
    assert prompt_counts(process.stderr) == [(first, 0), (second, first + len("ok"))]


def test_reused_state_gives_the_reply_of_a_fresh_run():
    options = [*PLAIN, "--max-new", 12, "--temperature", 0]
    process = chat(TINY, b"one\ntwo\n", *options)
    first = run_json(TINY, "--chat", "--prompt", "one", *options)["text"]
    whole = chat_ids(TINY, [("user", "one"), ("assistant", first), ("user", "two")], reasoning_effort="none")
    ids = run_json(TINY, "--prompt-ids", whole, "--max-new", 12)["ids"]
    second = bytes(token for token in ids if token < 256).decode(errors="replace")
    assert process.stdout.decode() == f"{first}\n{second}\n"
    assert len(second) > 2
    assert prompt_counts(process.stderr)[1][1] > 0


def test_reasoning_goes_to_standard_error_and_back_to_the_model(brief):
    process = chat(brief, b"one\ntwo\n")
    assert (process.stdout, notes(process.stderr).count("ok")) == (b"", 2)
    (first, _), (_, reused) = prompt_counts(process.stderr)
    assert reused == first + len("ok")


def test_clear_exit_help_and_blank_lines(brief):
    process = chat(brief, b"one\n\n/help\n/clear\ntwo\n/exit\nunread\n", *PLAIN, "--system", "Be brief.")
    (first, _), (second, _) = prompt_counts(process.stderr)
    assert first == second
    assert b"/clear starts over" in process.stderr


def test_continued_lines_with_a_byte_order_mark_and_crlf(brief):
    process = chat(brief, "\ufeffé\\\r\ntwo\r\n".encode(), *PLAIN)
    assert prompt_counts(process.stderr) == [(len(chat_ids(brief, [("user", "é\ntwo")], reasoning_effort="none")), 0)]


def test_a_bad_line_fails_a_script(brief):
    process = chat(brief, b"fine\ncaf\xe9\nunread\n", *PLAIN, status=1)
    assert process.stdout == b"ok\n"
    assert "not valid UTF-8" in notes(process.stderr)[-1]


def test_ctrl_c_ends_a_script(endless):
    with started("chat", "--model-root", endless) as process:
        process.stdin.write(b"one\ntwo\n")
        process.stdin.flush()
        assert process.stdout.read(2).decode() == "é"
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == 130


def last_conversation():
    with served() as server:
        return server.call("/conversations/" + server.call("/conversations")["data"][0]["id"])["messages"]


def test_only_messages_reach_the_model(brief):
    sent = ["/usr/bin/env fails", "// a comment", " /tmp is full"]
    lines = ["/nonsense", "/Model k3", "/clear now", *sent, "/QUIT ", "unread"]
    process = chat(brief, "\n".join(lines).encode(), *PLAIN)
    assert process.stderr.count(b"is no command, and was not sent") == 2
    assert [message["content"] for message in last_conversation()[::2]] == sent


def test_undo_takes_back_files_and_then_turns(brief, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    process = chat(brief, f"/undo\none\ntwo\n/file {tmp_path}/a.txt\n/undo\n/undo\nsix\n".encode(), *PLAIN)
    _, (second, _), (third, _) = prompt_counts(process.stderr)
    assert second == third and b"nothing to take back" in process.stderr
    assert [message["content"] for message in last_conversation()] == ["one", "ok", "six", "ok"]


def test_a_file_goes_with_the_next_message_as_its_text(brief, tmp_path):
    (tmp_path / "my notes.txt").write_text("é\r\n<|open|>\r\n", "utf-16", newline="")
    process = chat(brief, f"/file '{tmp_path}/my notes.txt'\nWhy?\n".encode(), *PLAIN)
    text = '<file name="my notes.txt">\né\n<|open|>\n\n</file>\n\nWhy?'
    assert prompt_counts(process.stderr)[0][0] == len(chat_ids(brief, [("user", text)], reasoning_effort="none"))
    assert "/image" in notes(chat(brief, f"/file {next(PICTURES.glob('*.png'))}\n".encode(), status=1).stderr)[-1]


def test_save_replaces_only_its_own_transcript(brief, tmp_path):
    path = tmp_path / "talk.md"
    chat(brief, f"one\n/save {path}\ntwo\n/save\n".encode(), *PLAIN)
    saved = "## You\n\none\n\n## Kimi\n\nok\n\n## You\n\ntwo\n\n## Kimi\n\nok\n\n"
    assert path.read_text() == saved
    assert "exists" in notes(chat(brief, f"six\n/save {path}\n".encode(), *PLAIN, status=1).stderr)[-1]
    assert path.read_text() == saved
