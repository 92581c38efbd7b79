"""Ollama's API, as its own client drives it."""

import json

import ollama
import pytest
from servers import ANSWER, QUESTION, STORY, WEATHER, message_of, served, user

TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def server():
    with served("--state-limit", 0) as running:
        yield running


@pytest.fixture
def client(server):
    return ollama.Client(host=server.url, trust_env=False)


def test_it_describes_its_model(server, client):
    [listed], [loaded] = client.list().models, client.ps().models
    assert listed.model == loaded.model == "kimi-k3:latest"
    shown = client.show(listed.model)
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == 8192
    assert server.call("/api/version")["version"].count(".") == 2
    assert [each.done_reason for each in (client.generate(listed.model), client.chat(listed.model))] == ["load"] * 2
    with pytest.raises(ollama.ResponseError, match="use /api/chat"):
        client.pull("other")


@pytest.mark.parametrize("think", [None, False, "low"])
def test_a_chat_whole_and_streamed(server, client, think):
    expected = server.chat(QUESTION, reasoning_effort={None: "max", False: "none"}.get(think, think))
    whole = client.chat("k3", [user(QUESTION)], think=think)
    assert (whole.message.content, whole.message.thinking) == (ANSWER, message_of(expected).get("reasoning_content"))
    assert whole.prompt_eval_count + whole.eval_count == expected["usage"]["total_tokens"] and whole.eval_duration > 0
    *pieces, last = client.chat("k3", [user(QUESTION)], think=think, stream=True)
    assert "".join(piece.message.content for piece in pieces) == ANSWER and not any(piece.done for piece in pieces)
    assert "".join(piece.message.thinking or "" for piece in pieces) == (whole.message.thinking or "")
    assert (last.done, last.done_reason, last.eval_count) == (True, "stop", whole.eval_count)


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_round_trip(client, streams):
    messages = [user("What's the weather in Paris and Rome?")]
    answer = client.chat("k3", messages, tools=TOOLS, stream=streams)
    calls = [call for piece in (answer if streams else [answer]) for call in piece.message.tool_calls or []]
    assert [(call.function.name, call.function.arguments) for call in calls] == [
        ("get_weather", {"city": city}) for city in ("Paris", "Rome")
    ]
    messages.append({"role": "assistant", "tool_calls": calls})
    results = [{"role": "tool", "tool_name": "get_weather", "content": text} for text in ("sunny, 21", "rainy, 9")]
    assert client.chat("k3", messages + results, tools=TOOLS).prompt_eval_count > 100


def test_generate_with_its_options_and_formats(server, client):
    assert client.generate("k3", QUESTION, system="Be brief.").response == ANSWER
    raw = client.generate("k3", "The capital of France is", raw=True, options={"num_predict": 2, "num_ctx": 2048})
    assert raw.done_reason == "length" and " Paris.".startswith(raw.response)
    sampling = {"temperature": 1.3, "top_k": 5, "seed": 4, "stop": ["."], "repeat_penalty": 1.1}
    pieces = client.generate("k3", STORY, options=sampling, stream=True)
    assert "".join(piece.response for piece in pieces) == message_of(server.chat(STORY, **sampling))["content"]
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    assert json.loads(client.generate("k3", STORY, format=schema).response)["a"] in (1, 2)
    assert (
        client.chat("k3", [user(STORY)], format="json", think=False, options={"num_predict": 5}).message.content[0]
        == "{"
    )
    with server.open("/api/generate", {"prompt": QUESTION}) as response:
        assert response.headers["Content-Type"] == "application/x-ndjson" and len(response.readlines()) > 5


@pytest.mark.parametrize("fields", [{"suffix": "a"}, {"template": "a"}, {"context": [1]}, {"options": {"mirostat": 1}}])
def test_what_cannot_be_honoured_is_refused_by_name(client, fields):
    with pytest.raises(ollama.ResponseError, match=f"{next(iter(fields))}.* is not supported"):
        client.generate("k3", QUESTION, **fields)
