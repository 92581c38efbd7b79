"""`chat` and `run` on a terminal."""

import fcntl
import json
import os
import re
import select
import signal
import struct
import termios
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pyte
import pytest
from harness import PATIENCE_SECONDS, TINY, chat_ids, edit_config, millrace, prompt_counts, scripted_model, started

CTRL_C, CTRL_D, UP, BACKSPACE = "\x03", "\x04", "\x1b[A", "\x7f"
PASTE = "\x1b[200~{}\x1b[201~"
LINES = ["é" * 5000, "", "\tindented", *(f"line {number}" for number in range(300))]
DIM = "\x1b[2m"


class Terminal:
    def __init__(self, cleanup, arguments, env, streams):
        self.keyboard, self.device = os.openpty()
        for descriptor in (self.keyboard, self.device):
            cleanup.callback(os.close, descriptor)
        os.set_blocking(self.keyboard, False)
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        self.unread = b""
        self.is_dumb = env.get("TERM") == "dumb"
        self.process = cleanup.enter_context(
            started(
                *arguments,
                env={"TERM": "xterm", "LC_ALL": "C.UTF-8"} | env,
                start_new_session=True,
                preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
                **dict.fromkeys(["stdin", "stdout", "stderr"], self.device) | streams,
            )
        )

    def receive(self):
        if ready := select.select([self.keyboard], [], [], 0.01)[0]:
            self.unread += os.read(self.keyboard, 1 << 16)
        return ready

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            running = self.process.poll() is None
            assert self.receive() or running or condition(), self.unread
            assert time.monotonic() < deadline, self.unread

    def expect(self, pattern):
        """What the screen got, through the next match."""
        search = re.compile(pattern.encode()).search
        self.wait_until(lambda: search(self.unread))
        end = search(self.unread).end()
        seen, self.unread = self.unread[:end], self.unread[end:]
        return seen.decode(errors="replace")

    def press(self, keys):
        data = keys.encode()
        while data:
            self.receive()
            if select.select([], [self.keyboard], [], 0)[1]:
                data = data[os.write(self.keyboard, data) :]

    def type_at_prompt(self, keys):
        # Editing can redraw the prompt, but only a new line asks for marked pastes.
        self.expect("> " if self.is_dumb else r"(?s)\x1b\[\?2004h.*?> ")
        self.wait_until(lambda: not termios.tcgetattr(self.device)[3] & termios.ICANON)
        self.press(keys)

    def turn(self):
        """The (tokens, reused tokens) of the next reply's prompt."""
        [counts] = prompt_counts(self.expect(r"reused\)").encode())
        return counts

    def exit_status(self):
        self.wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode


@pytest.fixture
def terminal():
    with ExitStack() as cleanup:
        yield lambda *arguments, env=None, **streams: Terminal(cleanup, arguments, env or {}, streams)


@pytest.fixture
def plain_chat(terminal, brief):
    return lambda **options: terminal("chat", "--model-root", brief, "--stats", "--reasoning-effort", "none", **options)


def tokens_of(text):
    return len(chat_ids(TINY, [("user", text)], reasoning_effort="none"))


@pytest.mark.parametrize(("env", "dimmed"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)])
def test_reasoning_is_dimmed_and_the_answer_is_not(env, dimmed, terminal, endless):
    screen = terminal("chat", "--model-root", endless, "--max-new", 27, env=env)
    screen.type_at_prompt("hi\r")
    seen = screen.expect("cut short")
    assert (f"{DIM}é\x1b[0m\r\n" in seen, seen.count(DIM), seen.count("é")) == (dimmed, int(dimmed), 3)
    screen.type_at_prompt(CTRL_D)
    assert screen.exit_status() == 0


def test_ctrl_c_stops_a_reply_and_the_conversation_goes_on(terminal, endless):
    screen = terminal("chat", "--model-root", endless, "--stats")
    turns = []
    for message in ["one\r", "two\r"]:
        screen.type_at_prompt(message)
        screen.expect("é")
        screen.press(CTRL_C)
        turns.append(screen.turn())
        screen.expect(r"\[interrupted\]")
    assert turns[1][1] >= turns[0][0]
    screen.type_at_prompt("/exit\r")
    assert screen.exit_status() == 0


def test_ctrl_c_at_the_prompt_drops_the_line_and_twice_leaves(plain_chat):
    screen = plain_chat()
    screen.type_at_prompt("never mind" + CTRL_C)
    screen.type_at_prompt(CTRL_C)
    screen.expect("again leaves")
    screen.type_at_prompt("hi\r")
    assert screen.turn() == (tokens_of("hi"), 0)
    screen.type_at_prompt(CTRL_C)
    screen.type_at_prompt(CTRL_C)
    assert screen.exit_status() == 130
    assert termios.tcgetattr(screen.keyboard)[3] & termios.ISIG


@pytest.mark.parametrize(
    ("keys", "locale", "message"),
    [
        pytest.param("é世😀界" + BACKSPACE, "C.UTF-8", "é世😀", id="non-ASCII"),
        pytest.param("é世😀界" + BACKSPACE, "C", "é世😀", id="non-ASCII in the C locale"),
        pytest.param("a\tb", "C.UTF-8", "a\tb", id="tab"),
        pytest.param("see \x1b[200~é\r\r\tb\r\nc\n\x1b[201~!", "C.UTF-8", "see é\n\n\tb\nc\n!", id="paste"),
    ],
)
def test_all_that_is_typed_reaches_the_model(keys, locale, message, plain_chat):
    screen = plain_chat(env={"LC_ALL": locale})
    screen.type_at_prompt(keys + "\r")
    assert screen.turn() == (tokens_of(message), 0)


def test_lines_are_edited_when_standard_error_is_a_log(plain_chat, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        screen = plain_chat(stderr=log)
    screen.type_at_prompt("hi\r")
    screen.type_at_prompt("/clear\r")
    screen.type_at_prompt(UP + UP + "!\r")
    screen.type_at_prompt(CTRL_D)
    assert screen.exit_status() == 0
    assert [total for total, _ in prompt_counts((tmp_path / "log").read_bytes())] == [tokens_of("hi"), tokens_of("hi!")]


def test_a_line_above_4095_bytes_arrives_whole_and_one_past_the_context_is_forgotten(terminal, model):
    edit_config(model, max_position_embeddings=tokens_of("hi") + 10)
    screen = terminal("chat", "--model-root", model, "--stats", "--reasoning-effort", "none", "--max-new", 1)
    screen.type_at_prompt("x" * 5000 + "\r")
    assert f" {tokens_of('x' * 5000)} tokens" in screen.expect("do not fit the model's context")
    screen.type_at_prompt("hi\r")
    assert screen.turn() == (tokens_of("hi"), 0)


def test_control_characters_from_the_model_do_not_reach_the_terminal(terminal, tmp_path):
    model = scripted_model(tmp_path, [*b"a\x1b[2J!"])
    screen = terminal("run", "--model-root", model, "--prompt", "a", "--max-new", 5)
    assert screen.expect("!").endswith("^[[2J!")


def test_a_server_shows_how_far_a_long_prompt_has_come(terminal):
    screen = terminal("serve", "--model-root", TINY, "--port", 0, "--threads", 1)
    port = int(re.search(r":(\d+) for", screen.expect("at a time"))[1])
    with closing(HTTPConnection("127.0.0.1", port)) as client:
        client.request("POST", "/v1/completions", json.dumps({"prompt": "x" * 100_000}))
        screen.expect(r"a pass of \d+ prompt tokens: layer \d of 9, [^,]+ left")


def rows_shown(output):
    screen = pyte.Screen(200, 3)
    pyte.Stream(screen).feed(output)
    return [row.rstrip() for row in screen.display if row.strip()]


def test_work_that_stalls_is_shown_below_the_reply_and_leaves_no_trace(terminal, tmp_path):
    # A row of logits is more than a pipe holds.
    vocab = 65536
    model = scripted_model(tmp_path / "model", [*b"abcd"], vocab)
    os.mkfifo(tmp_path / "logits")
    screen = terminal(
        "run", "--model-root", model, "--prompt", "a", "--max-new", 3, "--logits-out", tmp_path / "logits"
    )
    with (tmp_path / "logits").open("rb", buffering=0) as logits:
        for _ in range(vocab):
            logits.read(4)
        # From the screen's last row, so that the status has to scroll it.
        seen = "\n\n" + screen.expect(r"(?s)b\x1bD.*?so far\)[^8]*8")
        *_, reply, status = rows_shown(seen)
        assert reply == "b" and status.endswith(" so far)")
        logits.readall()
    assert rows_shown(seen + screen.expect("d\r\n"))[-1] == "bcd"


def test_a_log_is_told_of_work_that_stalls(tmp_path):
    os.mkfifo(tmp_path / "logits")
    run = ["run", "--model-root", TINY, "--prompt", "a" * 600, "--logits-out", tmp_path / "logits"]
    with started(*run) as process, (tmp_path / "logits").open("rb"):
        assert any(line.endswith(b" so far)\n") for line in process.stderr)


def test_progress_names_the_layer_the_rate_and_the_time_left(terminal):
    screen = terminal("run", "--model-root", TINY, "--prompt", "x" * 100_000, "--pass-rows", 1)
    screen.expect("prompt of 100000 tokens: starting")
    screen.expect(r"\r\x1b\[K\S*prompt tokens \d+-\d+ of 100000: layer \d of 9, [\d.]+ .?B/s, [^,]+ left")
    screen.press(CTRL_C)
    assert "\r\x1b[K" in screen.expect("interrupted")
    assert screen.exit_status() == 130


@pytest.mark.parametrize(("wrapping", "line_end"), [(PASTE, "\r"), ("{}", "\r"), ("{}", "\n"), ("{}", "\r\n")])
def test_a_paste_during_a_reply_is_one_whole_message(wrapping, line_end, terminal, endless):
    screen = terminal("chat", "--model-root", endless, "--stats", "--reasoning-effort", "none", "--pass-rows", 64)
    screen.type_at_prompt("hi\r")
    screen.expect("é")
    screen.press("/clear\r")
    screen.press(wrapping.format(line_end.join(LINES)) + line_end + CTRL_C)
    screen.expect(r"\[interrupted\]")
    screen.expect(f"prompt of {tokens_of(chr(10).join(LINES))} tokens")


def test_a_paste_at_the_prompt_of_a_terminal_that_does_not_mark_it_is_one_message(plain_chat):
    screen = plain_chat(env={"TERM": "dumb"})
    screen.type_at_prompt("one\r\r/two\rthree\r/exit\r")
    assert screen.turn() == (tokens_of("one\n\n/two\nthree"), 0)
    assert screen.exit_status() == 0


def test_an_unmarked_paste_that_arrives_in_parts_is_one_message(plain_chat):
    screen = plain_chat(env={"TERM": "dumb"})
    screen.type_at_prompt("")
    start = time.monotonic()
    os.write(screen.keyboard, b"one\r")
    time.sleep(0.01)
    os.write(screen.keyboard, b"two\r")
    if time.monotonic() - start > 0.04:
        pytest.skip("this busy machine paused as a typist would")
    assert screen.turn() == (tokens_of("one\ntwo"), 0)


def test_a_paste_with_a_byte_that_is_not_utf8_keeps_the_rest(plain_chat):
    screen = plain_chat()
    screen.type_at_prompt("")
    os.write(screen.keyboard, b"\x1b[200~caf\xe9 au lait\x1b[201~\r")
    assert screen.turn() == (tokens_of("caf\ufffd au lait"), 0)


@pytest.mark.parametrize(("ending", "text_end"), [("\r" + CTRL_D, "\n"), (CTRL_D + CTRL_D, "")])
def test_a_prompt_typed_into_run_is_whole(ending, text_end, terminal, brief, tmp_path):
    with (tmp_path / "reply").open("wb") as reply:
        screen = terminal("run", "--model-root", brief, "--max-new", 0, "--json", stdout=reply)
    screen.expect("then Ctrl-D")
    screen.press("x" * 5000 + "\rtwo" + ending)
    assert screen.exit_status() == 0
    assert bytes(json.loads((tmp_path / "reply").read_text())["prompt_ids"]).decode() == "x" * 5000 + "\ntwo" + text_end


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, None])
def test_the_terminal_is_left_as_it_was(ending, terminal, endless):
    screen = terminal("chat", "--model-root", endless)
    screen.type_at_prompt("hi\r")
    screen.expect("é")
    assert not termios.tcgetattr(screen.keyboard)[3] & termios.ICANON
    if ending:
        screen.process.send_signal(ending)
    else:
        screen.press(CTRL_C)
        screen.type_at_prompt(CTRL_D)
    screen.expect(r"\x1b\[\?2004l")
    assert screen.exit_status() == -(ending or 0)
    input_modes, _, _, local_modes, *_ = termios.tcgetattr(screen.keyboard)
    assert input_modes & termios.ICRNL and local_modes & termios.ICANON and local_modes & termios.ECHO


def test_earlier_messages_are_recalled_until_they_are_deleted(plain_chat):
    for keys, text in [("remember me", "remember me"), (UP, "remember me"), (UP + "x", "x")]:
        if text == "x":
            millrace("stored", "--delete", "all")
        screen = plain_chat()
        screen.type_at_prompt(keys + "\r")
        assert screen.turn()[0] == tokens_of(text)
        screen.type_at_prompt("/quit\r")
        assert screen.exit_status() == 0


@pytest.mark.parametrize(("answer", "status"), [("y", 1), ("Yes", 0)])
def test_remove_asks_first(terminal, model, answer, status):
    millrace("index", "--model-root", model)
    screen = terminal("remove", "--model-root", model)
    assert "records" in screen.expect("Type yes")
    screen.press(answer + "\r")
    assert screen.exit_status() == status
    assert (model / "millrace.checksums").exists() == (status == 1)
