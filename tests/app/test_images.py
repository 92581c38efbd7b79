"""Images in `run`, `chat` and every API, and the installation of the vision tower."""

import base64
import json
import shutil

import numpy as np
import pytest
from harness import (
    PICTURES,
    TINY,
    VISION,
    VOCAB,
    copy_model,
    expected,
    golden_cases,
    id_list,
    millrace,
    prompt_counts,
    refusal,
    run_json,
    tokenize,
)
from installs import OFFLINE, flip_byte, logits_of, make_drives, run_for_logits, serving, set_up
from remedies import follow
from servers import CHAT, MESSAGES, RESPONSES, cached, message_of, served, user

PROMPTS = golden_cases("vision.prompts.jsonl")
TOWER_SHARD = "model-00006-of-000006.safetensors"
GREEDY = {"temperature": 0, "max_tokens": 4, "reasoning_effort": "none"}


def image_options(*names):
    return [word for name in names for word in ("--image", PICTURES / name)]


def encoded(name):
    return base64.b64encode((PICTURES / name).read_bytes()).decode()


def url_of(name):
    return "data:image/png;base64," + encoded(name)


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def golden_chat():
    messages = json.dumps(PROMPTS["chat"]["messages"])
    for name in PROMPTS["chat"]["images"]:
        messages = messages.replace(name, url_of(name))
    return {"messages": json.loads(messages), "reasoning_effort": "none"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(model=VISION, env={"XDG_STATE_HOME": str(tmp_path_factory.mktemp("state"))}) as running:
        yield running


@pytest.mark.parametrize("form", ["ids", "text"])
def test_run_gives_the_golden_logits(tmp_path, form):
    golden = PROMPTS["two"]
    prompt = ["--prompt-ids", id_list(golden["ids"])] if form == "ids" else ["--special", "--prompt", golden["text"]]
    result = run_json(
        VISION, *prompt, *image_options(*golden["images"]), "--max-new", 8, "--logits-out", tmp_path / "logits"
    )
    assert (result["prompt_ids"], result["ids"]) == (golden["ids"], golden["greedy"])
    assert (
        abs(np.fromfile(tmp_path / "logits", "<f4").reshape(-1, VOCAB) - expected("vision", "two.logits")).max() < 1e-3
    )


@pytest.mark.parametrize("prompt", [["--prompt-ids", "1,2"], ["--prompt-ids", "277,277"]])
def test_each_image_needs_one_pad(prompt):
    assert "once for each" in refusal("run", "--model-root", VISION, *prompt, *image_options("dot.png"))


def test_a_typed_placeholder_stays_text():
    typed = "<|kimi_image_placeholder|><|media_pad|>"
    ids = run_json(VISION, "--chat", "--prompt", typed, *image_options("dot.png"), "--max-new", 1)["prompt_ids"]
    assert ids.count(277) == 1 and typed.encode() in bytes(token for token in ids if token < 256)


def test_tool_results_show_their_images_in_the_order_of_the_calls(server):
    golden = PROMPTS["chat"]
    assert tokenize(VISION, json.dumps(golden_chat()).encode(), "--chat") == golden["ids"]
    answer = server.call(CHAT, golden_chat() | GREEDY | {"max_tokens": 1, "logprobs": True})
    assert answer["usage"]["prompt_tokens"] == golden["positions"]
    logits = expected("vision", "chat.logits")[-len(golden["greedy"])].astype(float)
    log_probability = logits.max() - np.log(np.exp(logits).sum())
    assert answer["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(log_probability, abs=1e-3)


def assert_same_prompt(server, messages):
    """As that of the request before: its whole state is there."""
    answer = server.chat(*messages, **GREEDY)
    assert cached(answer) == answer["usage"]["prompt_tokens"]


def test_every_api_takes_a_users_image(server):
    claude = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded("rgb.png")}}
    gpt = {"type": "input_image", "image_url": url_of("rgb.png")}
    ollama = {"stream": False, "think": False, "options": {"num_predict": 1}}
    images = {"images": [encoded("rgb.png")]}
    for name, path, body in [
        ("a", MESSAGES, {"messages": [user([claude, text("a")])], "max_tokens": 1, "thinking": {"type": "disabled"}}),
        ("b", RESPONSES, {"input": [user([gpt, text("b")])], "max_output_tokens": 1, "reasoning": {"effort": "none"}}),
        ("c", "/api/chat", ollama | {"messages": [user("c") | images]}),
        ("d", "/api/generate", ollama | images | {"prompt": "d"}),
    ]:
        server.call(path, body)
        assert_same_prompt(server, [user([part(url_of("rgb.png")), text(name)])])
    assert "vision" in server.call("/api/show", {"model": "k3"})["capabilities"]


def test_every_api_takes_a_tools_image(server):
    def turn(name):
        call = {"id": "x", "type": "function", "function": {"name": name, "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "x", "content": [part(url_of("key.png"))]}
        return [user("Look"), {"role": "assistant", "tool_calls": [call]}, result]

    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "x", "name": "f", "input": {}}]}
    picture = {"type": "image", "source": {"type": "base64", "data": encoded("key.png")}}
    messages = [user("Look"), use, user([{"type": "tool_result", "tool_use_id": "x", "content": [picture]}])]
    server.call(MESSAGES, {"messages": messages, "max_tokens": 1, "thinking": {"type": "disabled"}})
    assert_same_prompt(server, turn("f"))
    call = {"type": "function_call", "call_id": "x", "name": "g", "arguments": "{}"}
    output = [{"type": "input_image", "image_url": url_of("key.png")}]
    items = [user("Look"), call, {"type": "function_call_output", "call_id": "x", "output": output}]
    server.call(RESPONSES, {"input": items, "max_output_tokens": 1, "reasoning": {"effort": "none"}})
    assert_same_prompt(server, turn("g"))


def test_a_later_turn_reuses_the_image_and_another_of_its_size_does_not(server):
    def question(name):
        return user([text("Same size "), part(url_of(name))])

    first = server.chat(question("alpha.png"), **GREEDY)
    later = server.chat(question("alpha.png"), message_of(first), "And?", **GREEDY)
    assert cached(later) >= first["usage"]["prompt_tokens"]
    # Its announcement has the same size too.
    data = bytearray((PICTURES / "photo.jpg").read_bytes())
    server.chat(question("photo.jpg"), **GREEDY)
    data[data.index(b"\xff\xdb") + 5] += 9
    twin = server.chat(user([text("Same size "), part(base64.b64encode(data).decode())]), **GREEDY)
    assert cached(twin) < twin["usage"]["prompt_tokens"] - 6


def test_a_stored_response_keeps_its_image(server):
    fields = {"max_output_tokens": 2, "temperature": 0, "reasoning": {"effort": "none"}}
    picture = {"type": "input_image", "image_url": url_of("wide.png")}
    first = server.call(RESPONSES, fields | {"input": [user([picture])]})
    second = server.call(RESPONSES, fields | {"input": "And?", "previous_response_id": first["id"]})
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://127.0.0.1:1/a.png", "none is fetched"),
        (f"file://{PICTURES}/rgb.png", "none is fetched"),
        (f"{PICTURES}/rgb.png", "not valid base64"),
        ("data:image/png;base64,", "empty"),
        (url_of("rgb.png")[:402], "damaged"),
    ],
    ids=["http", "file", "path", "empty", "cut"],
)
def test_a_bad_image_is_refused_when_new_and_ends_no_conversation(server, url, cause):
    error = server.call(CHAT, {"messages": [user([part(url)])]}, status=400)["error"]["message"]
    assert error.startswith("messages[0].content[0] ") and cause in error
    server.chat(user([part(url)]), {"role": "assistant", "content": "Hm"}, "Go on", **GREEDY)


def test_chat_attaches_a_picture_to_the_next_message_and_keeps_it(tmp_path):
    shutil.copyfile(PICTURES / "rgb.png", tmp_path / "my photo.png")
    options = ["--reasoning-effort", "none", "--temperature", 0, "--max-new", 12]
    lines = f"/image '{tmp_path}/my photo.png' \r\nWhat?\nAnd?\n"
    process = millrace("chat", "--model-root", VISION, "--stats", *options, input=lines.encode())
    alone = run_json(VISION, "--chat", "--prompt", "What?", *image_options("rgb.png"), *options)
    assert process.stdout.decode().startswith(alone["text"])
    (first, _), (_, reused) = prompt_counts(process.stderr)
    assert first == len(alone["prompt_ids"]) + 3 <= reused
    assert "missing.png" in refusal("chat", "--model-root", VISION, input=b"/image missing.png\nWhat?\n")


def test_a_checkpoint_without_a_tower_refuses_a_new_image():
    assert "no vision tower" in refusal("run", "--model-root", TINY, "--prompt", "a", *image_options("dot.png"))


def sight_of(root, hub=None):
    return run_for_logits(root, *image_options("rgb.png"), hub=hub, ids=[5, 277, 6])[0]


@pytest.mark.parametrize("mode", ["--full", "--stream", "placed"])
def test_every_kind_of_installation_sees(tmp_path, mode):
    with serving(VISION) as hub:
        set_up(hub, tmp_path / "root", *(make_drives(tmp_path) if mode == "placed" else [mode]))
        assert sight_of(tmp_path / "root", hub) == sight_of(VISION)


def test_moving_the_weights_keeps_the_tower(tmp_path):
    root = copy_model(VISION, tmp_path / "root")
    millrace("place", "--model-root", root, "--move", *make_drives(tmp_path))
    assert sight_of(root) == sight_of(VISION)


@pytest.mark.parametrize("mode", ["--full", "--stream"])
def test_a_missing_tower_is_fetched_by_the_command_that_is_named(tmp_path, mode):
    with serving(VISION) as hub:
        set_up(hub, tmp_path, mode)
        (tmp_path / TOWER_SHARD).unlink()
        logits_of(tmp_path, hub=hub)
        line = refusal("run", "--model-root", tmp_path, "--prompt", "a", *image_options("dot.png"), env=OFFLINE)
        follow(line, hub)
        assert sight_of(tmp_path, hub) == sight_of(VISION)


def test_a_damaged_tower_is_never_used_and_doctor_mends_it(tmp_path):
    with serving(VISION) as hub:
        set_up(hub, tmp_path)
        flip_byte(tmp_path / TOWER_SHARD, -9)
        assert TOWER_SHARD in refusal("run", "--model-root", tmp_path, "--prompt", "a", *image_options("dot.png"))
        assert TOWER_SHARD.encode() in millrace("doctor", "--model-root", tmp_path, "--deep", status=1).stdout
        millrace("doctor", "--model-root", tmp_path, "--deep", "--repair", env=hub.environment())
    assert sight_of(tmp_path) == sight_of(VISION)
