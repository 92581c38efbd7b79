"""Conversations in the shapes of Claude Code 2.1, Codex CLI 0.173, aider 0.86 and LiteLLM 1.108, in our own words."""

import json
import os
from itertools import pairwise

import numpy as np
import pytest
from harness import CLOSE, END_OF_MESSAGE, OPEN, SEPARATOR, chat_ids, scripted_model, tokenize, writable_tensor
from servers import CHAT, MESSAGES, RESPONSES, cached, message_of, served, user

TURNS = 20
WORDS = "ls"
SHELL = {
    "type": "object",
    "properties": {"command": {"type": "string"}},
    "required": ["command"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Thinks WORDS and says WORDS. With a frequency penalty, opening tags win until it has also called a tool."""
    model = scripted_model(tmp_path_factory.mktemp("caller"), [0])
    embedding = writable_tensor(model, "model.embed_tokens.weight")
    head = writable_tensor(model, "lm_head.weight")

    def bf16(value):
        return np.float32(value).view(np.uint32) >> 16

    for channel, (token, following) in enumerate(pairwise([SEPARATOR, *tokenize(model, WORDS.encode()), CLOSE])):
        embedding[token, channel], head[following, channel] = bf16(1), bf16(8)
    head[[CLOSE, OPEN, END_OF_MESSAGE], 0] = bf16([4.0625, 4, 3])
    # Where the grammar leaves the choice, tags are spelled in the tokens that a prompt has for them.
    embedding[:, -1] = bf16(1)
    for word in ["think", "response", "tools", "call", "argument", "message", " tool", " index", " key", " type", '="']:
        head[tokenize(model, word.encode()), -1] = bf16(2)
    return model


def lines(subject, count):
    return "".join(f"{subject}, line {line}: the wheel turns.\n" for line in range(count))


def urge(turn):
    """Three replies in four call a tool. The prompt does not show this field."""
    return {"frequency_penalty": int(turn % 4 < 3), "temperature": 0}


def text(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


def share_of_growing(counts):
    """`counts` has (prompt, reused, reply) for each turn. No cache could reuse more than the whole turn before."""
    return sum(reused for _, reused, _ in counts) / sum(prompt + reply for prompt, _, reply in counts[:-1])


def blocks_of(events):
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for event in events:
        if event["type"] == "content_block_delta":
            [(key, piece)] = [pair for pair in event["delta"].items() if pair[0] != "type"]
            blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + piece
    for block in blocks:
        if block["type"] == "tool_use":
            block["input"] = json.loads(block.pop("partial_json"))
    return blocks


def test_claude_code(caller):
    mark = {"cache_control": {"type": "ephemeral"}}
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | SHELL
    fields = {
        "model": "k3",
        "tools": [
            {"name": "shell", "description": lines("Running", 4), "input_schema": schema},
            {"name": "later", "description": "Not yet.", "input_schema": {"type": "object"}, "defer_loading": True},
        ],
        "metadata": {"user_id": '{"session_id": "1"}'},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    messages = [user([text(lines("Reminder", 4)), text("Begin.")]), {"role": "system", "content": lines("Folder", 4)}]
    counts, calls = [], []
    with served(model=caller) as server:
        for turn in range(TURNS):
            system = [text(f"x-anthropic-billing-header: cc_version=2.1.{turn};"), text(lines("Rule", 40), **mark)]
            last = messages[-1]
            marked = last | {"content": [last["content"][0] | mark]} if turn else last
            body = fields | urge(turn) | {"system": system, "messages": [*messages[:-1], marked]}
            events = server.stream(MESSAGES + "?beta=true", body)
            usage, blocks = events[-2]["usage"], blocks_of(events)
            reused = usage["cache_read_input_tokens"]
            counts.append((usage["input_tokens"] + reused, reused, usage["output_tokens"]))
            following = text(f"Go on to part {turn}.")
            if (call := blocks[-1])["type"] == "tool_use":
                calls.append((call["name"], call["input"]))
                following = {"type": "tool_result", "tool_use_id": call["id"], "content": lines(turn, 3)}
            messages += [{"role": "assistant", "content": blocks}, user([following])]
    assert calls == [("shell", {"command": WORDS})] * 15
    assert share_of_growing(counts) >= 0.95


def converse_as_codex(server, turns):
    def message(role, words):
        return {"type": "message", "id": f"msg_{len(words)}", "role": role, "content": [text(words, "input_text")]}

    function = {"type": "function", "description": "Runs it.", "strict": False, "parameters": SHELL}
    group = {"type": "namespace", "name": "team", "description": "Helpers.", "tools": [function | {"name": "shell_2"}]}
    fields = {
        "model": "k3",
        "tools": [function | {"name": "shell"}, group],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "low", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "client_metadata": {"thread_id": "1"},
    }
    items = [message("developer", lines("Rule", 130)), message("developer", lines("Leave", 9))]
    items += [message("user", lines("Folder", 4)), message("user", "Begin.")]
    counts, calls = [], []
    for turn in range(turns):
        response = server.stream(RESPONSES, fields | urge(turn) | {"input": items})[-1]["response"]
        usage, output = response["usage"], response["output"]
        counts.append((usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]))
        items += [output[0] | {"encrypted_content": None}, *output[1:]]
        if (call := output[-1])["type"] == "function_call":
            calls.append((call["name"], json.loads(call["arguments"])))
            items.append({"type": "function_call_output", "call_id": call["call_id"], "output": lines(turn, 3)})
        else:
            items.append(message("user", f"Go on to part {turn}."))
    return counts, calls


def test_codex_which_wants_nothing_stored(caller, tmp_path):
    with served("--state-dir", tmp_path, model=caller) as server:
        counts, calls = converse_as_codex(server, TURNS)
        server.wait_until_idle()
        assert not list(tmp_path.iterdir())
    assert calls == [("shell", {"command": WORDS})] * 15
    assert share_of_growing(counts) >= 0.95


def test_litellm(caller):
    fields = {"model": "k3", "tools": [{"type": "function", "function": {"name": "shell", "parameters": SHELL}}]}
    messages = [{"role": "system", "content": "You help with notes."}, user("Begin.")]
    counts, calls = [], []
    with served(model=caller) as server:
        for turn in range(TURNS):
            answer = server.chat(*messages, reasoning_effort="low", **fields, **urge(turn))
            counts.append((answer["usage"]["prompt_tokens"], cached(answer), answer["usage"]["completion_tokens"]))
            messages.append(message_of(answer))
            for call in message_of(answer).get("tool_calls") or []:
                calls.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": lines(turn, 3)})
            if messages[-1]["role"] != "tool":
                messages.append(user(f"Go on to part {turn}."))
    assert calls == [("shell", {"command": WORDS})] * 15
    assert share_of_growing(counts) >= 0.95


def test_aider(brief):
    """Open files follow the turns that are done, and only the last message has a reminder. No reasoning returns."""
    reminder = "\n\n" + lines("Remember", 6)
    start = [("system", lines("Rule", 6) + reminder), ("user", lines("Map", 12)), ("assistant", "Seen.")]
    done, current, prompts, reused, ideal = [], [], [], 0, 0

    def ask(messages):
        nonlocal reused, ideal
        body = {"model": "k3", "messages": [{"role": role, "content": words} for role, words in messages]}
        reused += cached(server.call(CHAT, body | {"temperature": 0}))
        prompts.append(chat_ids(brief, messages))
        # No prompt holds the whole of an earlier one, so the replies add nothing to an ideal cache.
        ideal += max((len(os.path.commonprefix([prompts[-1], each])) for each in prompts[:-1]), default=0)

    with served(model=brief) as server:
        for turn in range(TURNS):
            files = [
                ("user", "These files are open, as they stand now:\n" + lines(len(done), 6)),
                ("assistant", "Yes."),
            ]
            wish = lines(f"Wish {turn}", 5)
            ask([*start, *done, *files, *current, ("user", wish + reminder)])
            current += [("user", wish), ("assistant", lines(f"Answer {turn}", 2))]
            if turn % 3 < 2:
                ask([("system", lines("Name the change", 3)), ("user", f"{turn}: {wish}")])
                done, current = [*done, *current, ("user", f"It is saved as {turn}."), ("assistant", "Good.")], []
    assert reused / ideal >= 0.95


def test_a_new_conversation_saves_its_long_history_on_disk(brief):
    """Aider opens with examples and files, and its second prompt already has another last message."""
    history = [("user", lines("Map", 30)), ("assistant", "Seen.")]
    messages = [{"role": role, "content": words} for role, words in history]
    with served(model=brief) as server:
        server.chat(*messages, "Begin.")
    with served(model=brief) as server:
        assert cached(server.chat(*messages, "Go on.")) == len(chat_ids(brief, history, add_generation_prompt=False))
