"""`tokenize`, with the golden tokenizer and with the released one."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest
from harness import OPEN, TINY, TOKENIZER_FILES, chat_ids, golden_cases, millrace, refusal, tokenize


@pytest.fixture
def released():
    if not os.environ.get("MILLRACE_K3_FILES"):
        pytest.skip("needs MILLRACE_K3_FILES")
    return Path(os.environ["MILLRACE_K3_FILES"])


CHATS = golden_cases("chat.jsonl")
# The tiny checkpoint sees no image, and the revised encoder refuses the role "developer".
REFUSED_CHATS = {
    "image_without_prompts": "image",
    "error_image_count": "image",
    "error_effort_medium": "'medium'",
    "error_tool_name_unresolved": "unknown tool",
    "launch_revision_quirks": "'developer'",
}


def body_of(case):
    options = dict(case["options"])
    fields = {key: options.pop(key) for key in ("tool_choice", "response_format") if key in options}
    body = {"messages": case["messages"], "tools": case.get("tools"), "chat_template_kwargs": options, **fields}
    return json.dumps(body).encode()


def fnv1a64(ids):
    state = 0xCBF29CE484222325
    for byte in struct.pack(f"<{len(ids)}I", *ids):
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return f"{state:016x}"


@pytest.mark.slow
def test_token_goldens(released):
    cases = golden_cases("tokens.jsonl")
    assert len(cases) == 150
    for name, case in cases.items():
        text = case["text"] if "text" in case else "".join(part * count for part, count in case["repeat"])
        ids = tokenize(released, text.encode(), *["--special"] * case["allow_special"])
        if "ids" in case:
            assert ids == case["ids"], name
        else:
            assert (len(ids), fnv1a64(ids)) == (case["n_ids"], case["ids_fnv1a64"]), name


@pytest.mark.parametrize(
    "name", [name for name in CHATS if "ids" in CHATS[name] and name not in [*REFUSED_CHATS, "images"]]
)
def test_chat_goldens(name, released):
    assert tokenize(released, body_of(CHATS[name]), "--chat") == CHATS[name]["ids"]


@pytest.mark.parametrize(("name", "named"), REFUSED_CHATS.items())
def test_chat_goldens_that_are_refused(name, named):
    assert named in refusal("tokenize", "--model-root", TINY, "--chat", input=body_of(CHATS[name]))


def test_arguments_that_are_no_object_are_shown_as_they_are():
    ids = tokenize(TINY, body_of(CHATS["error_arguments_not_object"]), "--chat")
    assert b'json type="object"[1, 2]json' in bytes(token for token in ids if token < 256)


def test_it_needs_only_the_tokenizer_files(tmp_path):
    for name in TOKENIZER_FILES:
        assert name in refusal("tokenize", "--model-root", tmp_path)
        shutil.copyfile(TINY / name, tmp_path / name)
    assert millrace("tokenize", input=b"hi", env={"MILLRACE_ROOT": str(tmp_path)}).stdout == b"[104,105]\n"


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbfa\r\n", b"a\0b", b"<|open|>"])
def test_every_byte_of_a_text_counts(data):
    assert tokenize(TINY, data) == list(data)


def test_special():
    assert tokenize(TINY, b"a<|open|>", "--special") == [ord("a"), OPEN]


def test_thinking_can_be_turned_off():
    messages = [("user", "hi")]
    plain = chat_ids(TINY, messages, chat_template_kwargs={"thinking": False})
    assert bytes(plain[-9:-1]) == b"response"
    assert bytes(chat_ids(TINY, messages)[-6:-1]) == b"think"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_request_saved_on_windows(encoding):
    body = '{\r\n"messages": [{"role": "user", "content": "é"}]\r\n}\r\n'.encode(encoding)
    assert tokenize(TINY, body, "--chat") == chat_ids(TINY, [("user", "é")])


@pytest.mark.parametrize(
    ("data", "options", "named"),
    [(b"caf\xe9", [], "UTF-8 at byte 3"), (b'{"messages": [', ["--chat"], "JSON"), (b"{}", ["--chat"], "messages")],
)
def test_bad_input(data, options, named):
    assert named in refusal("tokenize", "--model-root", TINY, *options, input=data)


def test_endless_input_is_refused():
    with open("/dev/zero", "rb") as zeros:
        assert "larger than the limit" in refusal("tokenize", "--model-root", TINY, stdin=zeros)
