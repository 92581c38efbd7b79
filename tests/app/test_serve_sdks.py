"""The official SDKs against the demo model, with their own validation of every answer."""

import json

import anthropic
import openai
import pytest
from servers import ANSWER, CITY, QUESTION, WEATHER, served, user

KEY = "a secret"
TWO_CITIES = "What's the weather in Paris and Rome?"
REPORTS = {"Paris": "sunny, 21 degrees", "Rome": "rainy, 12 degrees"}
either_way = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def url():
    # Keep-alive events then come between the others, where they must not show.
    with served("--api-key", KEY, "--state-limit", 0, "--keep-alive-seconds", 0.001) as server:
        yield server.url


@pytest.fixture
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
        yield client


def chat(gpt, streams, **fields):
    if not streams:
        return gpt.chat.completions.create(model="any", **fields)
    with gpt.chat.completions.stream(model="any", stream_options={"include_usage": True}, **fields) as stream:
        return stream.get_final_completion()


def respond(gpt, streams, **fields):
    if not streams:
        return gpt.responses.create(model="any", **fields)
    with gpt.responses.stream(model="any", **fields) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


def message(claude, streams, **fields):
    if not streams:
        return claude.messages.create(model="any", max_tokens=500, **fields)
    with claude.messages.stream(model="any", max_tokens=500, **fields) as stream:
        return stream.get_final_message()


def test_both_list_the_model(gpt, claude):
    assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()] == ["kimi-k3"]
    assert gpt.models.retrieve("another").id == "kimi-k3"


@either_way
def test_chat_completions(gpt, streams):
    answer = chat(gpt, streams, messages=[user(QUESTION)], logprobs=True, top_logprobs=2)
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.model) == (ANSWER, "stop", "any")
    assert choice.message.reasoning_content == "The question is about France. I know this."
    assert "".join(entry.token for entry in choice.logprobs.content) == ANSWER
    assert all(entry.top_logprobs[0].logprob == entry.logprob > -1 for entry in choice.logprobs.content)
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens


@either_way
def test_a_tool_round_trip_in_chat_completions(gpt, streams):
    tools = [{"type": "function", "function": WEATHER}]
    messages = [user(TWO_CITIES)]
    first = chat(gpt, streams, messages=messages, tools=tools)
    reply = first.choices[0].message
    cities = [json.loads(call.function.arguments)["city"] for call in reply.tool_calls]
    assert (cities, first.choices[0].finish_reason) == (["Paris", "Rome"], "tool_calls")
    messages.append(reply.model_dump())
    for call, city in zip(reply.tool_calls, cities, strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": REPORTS[city]})
    second = chat(gpt, streams, messages=messages, tools=tools)
    assert all(report in second.choices[0].message.content for report in REPORTS.values())
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@either_way
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(gpt, streams):
    fields = {"model": "any", "prompt": "The capital of France is", "stop": ["."], "echo": True, "stream": streams}
    if streams:
        # The SDK's own type for a chunk lacks the null that OpenAI sends until the end.
        with openai.OpenAI(base_url=gpt.base_url, api_key=KEY) as lenient:
            choices = [chunk.choices[0] for chunk in lenient.completions.create(**fields)]
    else:
        choices = gpt.completions.create(**fields).choices
    assert "".join(choice.text for choice in choices) == ANSWER[:-1]
    assert choices[-1].finish_reason == "stop"


@either_way
def test_a_tool_round_trip_in_responses(gpt, streams):
    tools = [{"type": "function", "strict": False, **WEATHER}]
    first = respond(gpt, streams, input=TWO_CITIES, tools=tools, reasoning={"effort": "medium"})
    assert [item.type for item in first.output] == ["reasoning", "function_call", "function_call"]
    items = [user(TWO_CITIES), *(item.model_dump() for item in first.output)]
    for call in first.output[1:]:
        report = REPORTS[json.loads(call.arguments)["city"]]
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": report})
    second = respond(gpt, streams, input=items, tools=tools, reasoning={"effort": "medium"})
    assert second.status == "completed" and all(report in second.output_text for report in REPORTS.values())
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_response_that_is_cut_short_says_so(gpt):
    response = gpt.responses.create(model="any", input=QUESTION, instructions="Be brief.", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@either_way
def test_messages(claude, streams):
    fields = {"system": [{"type": "text", "text": "Be brief."}], "messages": [user(QUESTION)]}
    answer = message(claude, streams, **fields)
    assert ([block.text for block in answer.content], answer.stop_reason) == ([ANSWER], "end_turn")
    counted = claude.messages.count_tokens(model="any", **fields).input_tokens
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == counted

    stopped = message(claude, streams, **fields, stop_sequences=["nce is"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("The capital of Fra", "nce is")
    fields["messages"].append({"role": "assistant", "content": "The capital of"})
    assert message(claude, streams, **fields).content[0].text == " France is Paris."


@either_way
def test_a_tool_round_trip_in_messages(claude, streams):
    tools = [{"name": "get_weather", "description": "Get the weather", "input_schema": CITY}]
    fields = {"tools": tools, "thinking": {"type": "enabled", "budget_tokens": 20000}}
    first = message(claude, streams, messages=[user(TWO_CITIES)], **fields)
    assert [block.type for block in first.content] == ["thinking", "tool_use", "tool_use"]
    assert first.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": REPORTS[block.input["city"]]}
        for block in reversed(first.content[1:])
    ]
    history = [user(TWO_CITIES), {"role": "assistant", "content": first.content}, user(results)]
    second = message(claude, streams, messages=history, **fields)
    assert all(f"{city}: {report}" in second.content[-1].text for city, report in REPORTS.items())
    assert second.usage.cache_read_input_tokens > first.usage.output_tokens


def test_errors_have_each_sdks_shape(gpt, claude):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(openai.BadRequestError, match="no vision tower") as raised:
        gpt.chat.completions.create(model="any", messages=[user([picture])], stream=True)
    assert raised.value.type == "invalid_request_error"
    with pytest.raises(anthropic.BadRequestError, match="no vision tower") as raised:
        message(claude, True, messages=[user([{"type": "image", "source": {}}])])
    assert raised.value.body["type"] == "error"
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").models.list()
