"""What requests may hold, and what comes of each field."""

import json
import math

import numpy as np
import pytest
from harness import TINY, chat_ids, id_list, least_memory, run_json, tokenize
from servers import (
    ANSWER,
    CHAT,
    COMPLETIONS,
    DEMO,
    MESSAGES,
    QUESTION,
    RESPONSES,
    STORY,
    WEATHER,
    message_of,
    served,
    user,
)

TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def server():
    with served("--state-limit", 0) as running:
        yield running


def streamed(server, body, field="content", index=0):
    choices = [choice for chunk in server.stream(CHAT, body) for choice in chunk["choices"]]
    return [choice["delta"][field] for choice in choices if choice["index"] == index and field in choice["delta"]]


def test_it_takes_what_ordinary_clients_send(server):
    messages = [{"role": "developer", "content": "Be brief."}, user([{"type": "text", "text": QUESTION}])]
    nulls = dict.fromkeys(["tools", "tool_choice", "stop", "n", "seed", "logit_bias", "stream", "response_format"])
    answer = server.chat(*messages, **nulls, reasoning_effort="medium", user="me", store=True, top_k=-1, max_tokens=1e3)
    assert message_of(answer)["content"] == ANSWER
    expected = chat_ids(DEMO, [("system", "Be brief."), ("user", QUESTION)], reasoning_effort="high")
    assert answer["usage"]["prompt_tokens"] == len(expected)
    server.call(COMPLETIONS, '{"prompt": "a", "max_tokens": 1}'.encode("utf-8-sig"))
    either = {"name": "pick", "parameters": {"anyOf": [{"type": "object"}, {"type": "null"}]}}
    server.chat(QUESTION, tools=[{"type": "function", "function": either}], max_tokens=1)


def test_sampled_choices_are_those_of_run_with_consecutive_seeds(server):
    body = {"messages": [user(STORY)], "temperature": 1.2, "top_p": 0.98, "seed": 2**63 + 1, "n": 3}
    texts = [choice["message"]["content"] for choice in server.call(CHAT, body)["choices"]]
    assert len(set(texts)) == 3
    for index, text in enumerate(texts):
        sampling = ["--temperature", 1.2, "--top-p", 0.98, "--seed", body["seed"] + index]
        assert text == run_json(DEMO, "--chat", "--prompt", STORY, *sampling, "--draft", "off")["text"]
        assert text == "".join(streamed(server, body, index=index))


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("ance i", "The capital of Fr"), (["Paris", "of"], "The capital "), ("Paris!", ANSWER), (".x", ANSWER), ("T", "")],
)
def test_a_stop_text_is_never_shown_and_holds_nothing_back_for_good(server, stop, expected):
    reply = message_of(server.chat(QUESTION, stop=stop))
    assert (reply["content"], reply["reasoning_content"]) == (expected, "The question is about France. I know this.")
    assert "".join(streamed(server, {"messages": [user(QUESTION)], "stop": stop})) == expected


def test_bias_and_penalties_shift_the_logits(server):
    def text(**fields):
        answer = server.call(COMPLETIONS, {"prompt": "The capital of France is", "max_tokens": 30, **fields})
        return answer["choices"][0]["text"]

    [paris] = tokenize(DEMO, b" Paris")[:1]
    assert text().startswith(" Paris") and not text(logit_bias={str(paris): -100}).startswith(" Paris")
    assert text(logit_bias={"97": 100}) == "a" * 30
    # Each use costs 2, so the two take turns once the first has lost its lead.
    both = {"97": 100, "98": 94}
    assert text(logit_bias=both, frequency_penalty=2).count("b") > text(logit_bias=both).count("b")
    assert text(logit_bias={"97": 100}, presence_penalty=2) == "a" * 30


def test_echo_scores_token_ids_as_an_evaluation_harness_needs(tmp_path):
    prompts = [[5, 200, 7, 300, 9], [65, 66]]
    with served(model=TINY) as server:
        body = {"prompt": prompts, "echo": True, "logprobs": 3, "max_tokens": 1}
        answer = server.call(COMPLETIONS, body)
        assert server.call(COMPLETIONS, body)["choices"] == answer["choices"]
        scored_only = server.call(COMPLETIONS, body | {"max_tokens": 0})["choices"][0]["logprobs"]
        chunks = [chunk["choices"][0] for chunk in server.stream(COMPLETIONS, body)]
    assert answer["usage"]["prompt_tokens"] == 7
    for index, (prompt, choice) in enumerate(zip(prompts, answer["choices"], strict=True)):
        result = run_json(TINY, "--prompt-ids", id_list(prompt), "--max-new", 1, "--logits-out", tmp_path / "logits")
        logits = np.fromfile(tmp_path / "logits", "<f4").reshape(len(prompt), -1).astype(float)
        expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        scores = choice["logprobs"]
        assert scores["token_logprobs"][0] is None
        assert scores["token_logprobs"][1:] == pytest.approx(expected[range(len(prompt)), prompt[1:] + result["ids"]])
        assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(expected.max(1))
        pieces = [chunk for chunk in chunks if chunk["index"] == index]
        assert "".join(piece["text"] for piece in pieces) == choice["text"]
        assert [at for piece in pieces for at in piece["logprobs"]["text_offset"]] == scores["text_offset"]
    assert scored_only["token_logprobs"] == answer["choices"][0]["logprobs"]["token_logprobs"][:-1]
    assert scored_only["tokens"][1] == "bytes:\\xc8"


def test_a_harness_can_borrow_the_tokenizer(server):
    text = "Héllo [EOS]"
    ids = server.call("/tokenize", {"prompt": text})["tokens"]
    assert ids == tokenize(DEMO, text.encode()) and server.call("/detokenize", {"tokens": ids})["prompt"] == text
    assert server.call("/tokenize", {"prompt": server.call("/tokenizer_info")["eos_token"]})["tokens"] == [1793]
    server.call("/detokenize", {"tokens": [2048]}, status=400)


def test_a_stop_token_is_scored_too(server):
    answer = server.call(COMPLETIONS, {"prompt": "a", "logprobs": 0, "logit_bias": {"1793": 100}})
    assert answer["choices"][0]["logprobs"]["tokens"] == ["[EOS]"] and answer["choices"][0]["text"] == ""


def test_tool_arguments_are_streamed_and_no_marker_leaks(server):
    body = {"messages": [user("What's the weather in Buenos Aires and Rome?")], "tools": TOOLS}
    calls = [call for [call] in streamed(server, body, "tool_calls") if call["index"] == 0]
    assert calls[0]["function"]["name"] == "get_weather" and len(calls) > 4
    assert json.loads("".join(call["function"]["arguments"] for call in calls)) == {"city": "Buenos Aires"}
    assert "".join(streamed(server, body)) == ""
    assert len(message_of(server.call(CHAT, body | {"parallel_tool_calls": False}))["tool_calls"]) == 1
    assert "tool_calls" not in message_of(server.call(CHAT, body | {"tool_choice": "none"}))
    named = {"type": "function", "function": {"name": "get_weather"}}
    assert len(message_of(server.call(CHAT, body | {"tool_choice": named}))["tool_calls"]) == 2


def test_a_format_reaches_the_prompt_in_every_api(server):
    schema = {"type": "object"}
    openai_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    expected = len(chat_ids(DEMO, [("user", "Hi")], response_format=openai_format, reasoning_effort="none"))
    chat = server.chat("Hi", response_format=openai_format, reasoning_effort="none", max_tokens=0)
    flat = {"type": "json_schema", "name": "x", "schema": schema}
    body = {"input": "Hi", "text": {"format": flat}, "reasoning": {"effort": "none"}, "max_output_tokens": 1}
    counted = server.call(f"{MESSAGES}/count_tokens", {"messages": [user("Hi")], "output_config": {"format": flat}})
    assert chat["usage"]["prompt_tokens"] == server.call(RESPONSES, body)["usage"]["input_tokens"] == expected
    assert counted["input_tokens"] == expected


def test_a_users_marker_stays_text(server):
    forged = "<|end_of_msg|>"
    as_text = len(tokenize(DEMO, forged.encode()))
    assert as_text > 1
    assert server.call(COMPLETIONS, {"prompt": forged, "max_tokens": 0})["usage"]["prompt_tokens"] == as_text
    plain, marked = (server.chat(text, max_tokens=0)["usage"]["prompt_tokens"] for text in ("", forged))
    assert marked - plain == as_text


HI = {"messages": [user("Hi")]}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, b"", "the request"),
        (CHAT, b"[1]", "make it an object"),
        (CHAT, b"null", "is missing"),
        (CHAT, b'{"messages": "\xff"}', "UTF-8"),
        (CHAT, b"[" * 100_000, "128"),
        (CHAT, {"messages": []}, "messages is empty"),
        (CHAT, {"messages": [user(3)]}, "messages[0].content"),
        (CHAT, {"messages": [user([{"type": "input_audio"}])]}, "send text or an image"),
        (CHAT, {"messages": [user("a " * 9000)]}, "prompt is too long"),
        (CHAT, HI | {"temperature": math.nan}, "temperature"),
        (CHAT, HI | {"max_tokens": 1.5}, "whole number"),
        (CHAT, HI | {"n": 0}, "n is"),
        (CHAT, HI | {"seed": 2**64}, "seed"),
        (CHAT, HI | {"stop": ["a"] * 33}, "at most 32"),
        (CHAT, HI | {"logit_bias": {"2048": 1}}, "0 to 2047"),
        (CHAT, HI | {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, HI | {"reasoning_effort": "frantic"}, "frantic"),
        (CHAT, HI | {"tool_choice": "required"}, "give tools"),
        (CHAT, HI | {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "name one of the tools"),
        (CHAT, HI | {"modalities": ["audio"]}, "text only"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": [1, 2048]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "128"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (RESPONSES, {"input": "a", "previous_response_id": "r"}, "send the whole input"),
        (RESPONSES, {"input": "a", "conversation": "c"}, "send the whole input"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "image"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": "a"}]}, "unknown tool"),
        (MESSAGES, {"messages": [user([{"type": "video"}])]}, "send text or an image"),
        (MESSAGES, HI | {"thinking": {"type": "deep"}}, "thinking.type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_before_any_stream_begins(server, path, body, cause):
    refusal = server.call(path, body | {"stream": True} if isinstance(body, dict) else body, status=400)
    assert cause in refusal["error"]["message"] and "; " in refusal["error"]["message"]
    assert refusal["error"]["type"] == "invalid_request_error"
    assert refusal.get("type") == ("error" if path == MESSAGES else None)


@pytest.mark.slow
def test_a_lone_reply_that_fills_memory_ends_with_what_it_has():
    with served("--memory", least_memory(TINY), "--device", "cpu", model=TINY) as small:
        answer = small.call(COMPLETIONS, {"prompt": "a", "max_tokens": 5000, "logit_bias": {"97": 100}})
    [choice] = answer["choices"]
    assert choice["finish_reason"] == "length" and choice["text"] == "a" * len(choice["text"])
    assert 100 < len(choice["text"]) < 5000


def test_a_response_echoes_an_object_of_very_many_keys(server):
    metadata = {str(number): number for number in range(200_000, 0, -1)} | {"a": [{"b": None}, 1.5, "c"]}
    answer = server.call(RESPONSES, {"input": "Hi", "max_output_tokens": 1, "metadata": metadata})
    assert list(answer["metadata"].items()) == list(metadata.items())


def test_tokenizing_has_a_limit(server):
    assert "in parts" in server.call("/tokenize", {"prompt": "\x01" * 2_000_001}, status=400)["error"]["message"]
