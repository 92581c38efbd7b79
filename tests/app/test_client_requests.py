"""Nothing that clients send is dropped in silence, and nothing ordinary is refused."""

import base64
import json
import re

import pytest
from servers import (
    ANSWER,
    CHAT,
    CITY,
    COMPLETIONS,
    MESSAGES,
    QUESTION,
    RESPONSES,
    WEATHER,
    cached,
    message_of,
    served,
    user,
)

HI = {"messages": [user("Hi")]}
FUNCTION = {"type": "function", "function": WEATHER}
CLAUDE_TOOL = {"name": "get_weather", "description": "Get the weather", "input_schema": CITY}
OSLO = "What's the weather in Oslo?"


@pytest.fixture(scope="module")
def server():
    with served("--state-limit", 0) as running:
        yield running


def prompt_tokens(server, path, body):
    """(all, reused)"""
    usage = server.call(path, body | {"max_tokens": 0, "max_output_tokens": 0})["usage"]
    if path == MESSAGES:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    kind = "input" if path == RESPONSES else "prompt"
    return usage[f"{kind}_tokens"], usage[f"{kind}_tokens_details"]["cached_tokens"]


def assert_same_prompt(server, path, body, plain):
    """`plain` is a body for chat completions. Only the same prompt can be reused whole."""
    length, _ = prompt_tokens(server, CHAT, {"reasoning_effort": "none" if path == MESSAGES else "max"} | plain)
    assert prompt_tokens(server, path, body) == (length, length)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, HI | {"tools": [3]}, "tools[0]"),
        (CHAT, HI | {"tools": [None]}, "tools[0]"),
        (CHAT, HI | {"tools": [FUNCTION | {"type": "Function"}]}, "tools[0].type"),
        (CHAT, HI | {"tools": [CLAUDE_TOOL]}, "tools[0].input_schema"),
        (CHAT, HI | {"tools": [{"strict": True, "function": {"name": "a", "parameters": {"not": {}}}}]}, "'not'"),
        (MESSAGES, HI | {"tools": [FUNCTION]}, "tools[0] has the form of OpenAI's"),
        (CHAT, HI | {"tools": [{"type": "function", "function": {}}]}, "tools[0] has no name"),
        (CHAT, HI | {"tools": [FUNCTION, FUNCTION]}, "tools[1] is a second"),
        (CHAT, HI | {"tools": [{"function": {"name": "a", "parameters": "b"}}]}, "parameters"),
        (CHAT, HI | {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        (CHAT, {"messages": [{"role": "system", "tools": [3]}]}, "messages[0].tools[0]"),
        (CHAT, {"messages": [user("a") | {"tools": [FUNCTION]}]}, "messages[0].tools"),
        (CHAT, HI | {"response_format": {"type": "json_schema"}}, "response_format.json_schema is missing"),
        (CHAT, HI | {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "schema is missing"),
        (CHAT, HI | {"response_format": {"json_schema": {"schema": {}}}}, "response_format.type"),
        (CHAT, HI | {"continue_final_message": True}, "only the assistant's text"),
        (CHAT, HI | {"thinking": {"type": "deep"}}, "thinking.type"),
        (CHAT, HI | {"structured_outputs": {"regex": "a"}}, "structured_outputs['regex']"),
        (CHAT, HI | {"web_search_options": {}}, "web_search_options"),
        *(
            (
                path,
                HI | {"prompt": "a", "input": "a"} | {key: value} if path != RESPONSES else {"input": "a", key: value},
                key,
            )
            for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
            for key, value in {"grammar": "root ::= a", "min_tokens": 2, "ignore_eos": True, "mirostat": 2}.items()
        ),
        (COMPLETIONS, {"prompt": "a", "response_format": {"type": "json_object"}}, "response_format"),
        (MESSAGES, HI | {"tools": [3]}, "tools[0]"),
        (MESSAGES, HI | {"tools": [{"input_schema": CITY}]}, "tools[0] has no name"),
        (MESSAGES, HI | {"tools": [CLAUDE_TOOL, CLAUDE_TOOL | {"defer_loading": True}]}, "tools[1] is a second"),
        (MESSAGES, HI | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, HI | {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (MESSAGES, HI | {"output_config": {"format": {"type": "json_schema"}}}, "schema is missing"),
        (RESPONSES, {"input": "a", "tools": [3]}, "tools[0]"),
        (RESPONSES, {"input": "a", "tools": [{"type": "function"}]}, "tools[0] has no name"),
        (RESPONSES, {"input": "a", "tools": [WEATHER]}, "tools[0].type"),
        (RESPONSES, {"input": "a", "tools": [WEATHER | {"type": "function"}] * 2}, "tools[1] is a second"),
        (RESPONSES, {"input": "a", "tools": [{"type": "local_shell"}]}, "local_shell"),
        (RESPONSES, {"input": "a", "text": {"format": {"type": "json_schema"}}}, "schema is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, body, words):
    assert words in server.call(path, body, status=400)["error"]["message"]


def test_values_that_change_nothing_are_taken(server):
    idle = {"grammar": "", "min_tokens": 0, "ignore_eos": False, "typical_p": 1.0, "stop_token_ids": [], "mirostat": 0}
    assert message_of(server.chat(QUESTION, **idle, max_tokens=-1, repeat_penalty=1))["content"] == ANSWER
    assert server.call(MESSAGES, {"messages": [user(QUESTION)], "max_tokens": -1})["stop_reason"] == "end_turn"
    assert server.call(RESPONSES, {"input": QUESTION, "max_output_tokens": -1})["status"] == "completed"
    endless = {"prompt": "a", "logit_bias": {"97": 100}, "stop": "a" * 300}
    assert server.call(COMPLETIONS, endless | {"max_tokens": -1})["usage"]["completion_tokens"] == 300
    assert server.call(COMPLETIONS, endless | {"n_predict": 7})["usage"]["completion_tokens"] == 7


def test_a_penalty_on_repetition_counts_its_last_tokens(server):
    def text(**fields):
        body = {"prompt": "a", "max_tokens": 3, "temperature": 0, "logprobs": 0}
        return server.call(COMPLETIONS, body | {"prompt": "Repeat this: go go go go go go go"} | fields)["choices"][0]

    plain = text()["logprobs"]["tokens"]
    assert len(set(plain)) < 3 == len(set(text(repetition_penalty=100)["logprobs"]["tokens"]))
    assert text(repeat_penalty=100, repeat_last_n=0)["logprobs"]["tokens"] == plain


@pytest.mark.parametrize("fields", [{"continue_final_message": True, "add_generation_prompt": False}, {}])
@pytest.mark.parametrize("effort", ["none", "max"])
def test_a_message_is_continued(server, fields, effort):
    begun = {"role": "assistant", "content": "The capital", "partial": not fields}
    begun["reasoning_content"] = message_of(server.chat(QUESTION))["reasoning_content"]
    reply = message_of(server.chat(QUESTION, begun, reasoning_effort=effort, **fields))
    assert (reply["content"], reply.get("reasoning_content")) == (" of France is Paris.", None)


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"thinking": {"type": "disabled"}}, "none"),
        ({"thinking": {"type": "enabled", "effort": "low", "keep": "all"}}, "low"),
        ({"reasoning": {"effort": "medium"}}, "high"),
        ({"reasoning": {"enabled": False}}, "none"),
        ({"enable_thinking": False}, "none"),
    ],
)
def test_every_way_to_set_the_thinking(server, fields, effort):
    assert_same_prompt(server, CHAT, HI | fields, HI | {"reasoning_effort": effort})


def test_tools_in_a_system_message_are_callable_and_its_text_is_kept(server):
    declaring = {"role": "system", "content": "", "tools": [FUNCTION]}
    reply = message_of(server.chat(declaring, OSLO, tool_choice="required", max_tokens=200))
    assert reply["tool_calls"][0]["function"]["name"] == "get_weather"
    text = {"role": "system", "content": "Answer briefly."}
    assert_same_prompt(
        server, CHAT, {"messages": [declaring | text, user("a")]}, {"messages": [text, declaring, user("a")]}
    )


def turn_with_result(content, reply=()):
    call = {"id": "a", "function": {"name": "get_weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": text} for text in content]}
    return [user("a"), {"role": "assistant", "tool_calls": [call], **dict(reply)}, result]


def claude_turn(blocks):
    call = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
    return [user("a"), {"role": "assistant", "content": [call]}, user([result])]


def test_a_deferred_tool_is_declared_where_a_result_refers_to_it(server):
    later = {"name": "later", "input_schema": CITY, "defer_loading": True}
    body = {"tools": [CLAUDE_TOOL, later], "messages": claude_turn([{"type": "tool_reference", "tool_name": "later"}])}
    declared = {"role": "system", "tools": [{"type": "function", "function": {"name": "later", "parameters": CITY}}]}
    plain = {"tools": [FUNCTION], "messages": [*turn_with_result(["The tool later is now available.\n"]), declared]}
    assert_same_prompt(server, MESSAGES, body, plain)


def encoded(data):
    return base64.b64encode(data).decode()


NO_DOCUMENT = "[A document is left out here, since only text can be read.]"


@pytest.mark.parametrize(
    ("block", "texts"),
    [
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "Flour"}}, ["T\n", "Flour"]),
        ({"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Bran"}]}}, ["Bran"]),
        ({"type": "document", "source": {"type": "base64", "data": encoded(b"%PDF-1.4")}}, [NO_DOCUMENT]),
        ({"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}, [NO_DOCUMENT]),
        (
            {"type": "input_file", "filename": "a", "file_data": "data:text/csv;base64," + encoded("é,b".encode())},
            ["a\n", "é,b"],
        ),
        ({"type": "search_result", "title": "T", "content": [{"type": "text", "text": "Rye"}]}, ["T\n", "Rye"]),
        ({"type": "image", "source": {"data": "AAAA"}}, ["[An image is left out here, since only text can be read.]"]),
        ({"type": "chart", "rows": 2, "data": "AAAA"}, ['[{"type": "chart", "rows": 2}]\n']),
    ],
)
def test_what_a_tool_returned_reaches_the_model_or_leaves_a_note(server, block, texts):
    plain = {"messages": turn_with_result(texts)}
    assert_same_prompt(server, MESSAGES, {"messages": claude_turn([block])}, plain)
    call = {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": "{}"}
    items = [user("a"), call, {"type": "function_call_output", "call_id": "a", "output": [block]}]
    assert_same_prompt(server, RESPONSES, {"input": items}, plain)


def test_history_from_other_providers(server):
    def history(reply):
        return [user("a"), {"role": "assistant", **reply}, user("b")]

    def text_parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    plain = {"messages": history({"content": "Yes", "reasoning_content": "Hm"})}
    for reply in (
        {"content": [{"type": "thinking", "thinking": "Hm"}, *text_parts("Yes")]},
        {"content": [{"type": "thinking", "thinking": text_parts("Hm")}, {"type": "refusal", "refusal": "Yes"}]},
        {"content": [{"type": "reasoning", "text": "Hm"}, *text_parts("Yes")], "reasoning_content": "Hm"},
        {"content": "Yes", "reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]},
        {"content": "Yes", "reasoning_details": [{"type": "reasoning.summary", "summary": "Hm"}]},
    ):
        assert_same_prompt(server, CHAT, {"messages": history(reply)}, plain)

    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "mills"}}
    noted = history({"content": text_parts('[{"type": "web_search_call", "action": {"query": "mills"}}]\n', "Yes")})
    items = [user("a"), search, {"role": "assistant", "content": "Yes"}, user("b")]
    assert_same_prompt(server, RESPONSES, {"input": items, "tools": [{"type": "web_search"}]}, {"messages": noted})
    found = {"type": "web_search_tool_result", "content": [{"title": "Mills", "encrypted_content": "AAAA"}]}
    noted = history({"content": '[{"type": "web_search_tool_result", "content": [{"title": "Mills"}]}]\n'})
    assert_same_prompt(server, MESSAGES, {"messages": history({"content": [found]})}, {"messages": noted})


@pytest.mark.parametrize("value", [[{"a": 1}], [1, 2], {"type": 1}])
def test_a_result_may_be_any_json(server, value):
    messages = turn_with_result([json.dumps(value)])
    assert_same_prompt(
        server, CHAT, {"messages": [*messages[:-1], messages[-1] | {"content": value}]}, {"messages": messages}
    )


def test_the_result_of_a_call_that_became_a_note(server):
    call = {"type": "local_shell_call", "call_id": "a"}
    items = [user("a"), call, {"type": "function_call_output", "call_id": "a", "output": "ok"}]
    noted = {"role": "assistant", "content": f"[{json.dumps(call)}]\n"}
    result = {"role": "tool", "name": "local_shell_call", "content": "ok"}
    assert_same_prompt(server, RESPONSES, {"input": items}, {"messages": [user("a"), noted, result]})


@pytest.mark.parametrize("streams", [False, True])
def test_a_search_for_tools_that_the_client_runs(server, streams):
    tools = [{"type": "tool_search", "execution": "client", "parameters": CITY}]
    fields = {"model": "k3", "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    responses = server.client().responses
    answer = responses.create(**fields, input=OSLO, stream=streams)
    answer = list(answer)[-1].response if streams else answer
    call = answer.output[1]
    assert (call.type, call.execution, list(call.arguments)) == ("tool_search_call", "client", ["city"])
    found = {
        "type": "tool_search_output",
        "execution": "client",
        "call_id": call.call_id,
        "tools": [WEATHER | {"type": "function"}],
    }
    fields["tool_choice"] = {"type": "function", "name": "get_weather"}
    following = responses.create(**fields, input=[found], previous_response_id=answer.id)
    assert following.output[-1].name == "get_weather"


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_that_takes_free_text(server, streams):
    fields = {"model": "k3", "input": OSLO, "tools": [{"type": "custom", "name": "patch"}], "tool_choice": "required"}
    responses = server.client().responses
    events = list(responses.create(**fields, stream=True)) if streams else []
    call = (events[-1].response if streams else responses.create(**fields)).output[1]
    assert (call.type, call.name) == ("custom_tool_call", "patch") and call.input
    assert not streams or next(each.delta for each in events if "call_input.delta" in each.type) == call.input

    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    made = {"id": call.call_id, "function": {"name": "patch", "arguments": json.dumps({"input": call.input})}}
    result = {"role": "tool", "tool_call_id": call.call_id, "content": "ok"}
    plain = {"messages": [user(OSLO), {"role": "assistant", "tool_calls": [made]}, result]}
    plain["tools"] = [{"type": "function", "function": {"name": "patch", "parameters": parameters}}]
    items = [user(OSLO), call.to_dict(), {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}]
    assert_same_prompt(server, RESPONSES, {"input": items, "tools": fields["tools"]}, plain)


def test_a_call_carries_its_namespace(server):
    groups = [{"type": "namespace", "name": name, "tools": [WEATHER | {"type": "function"}]} for name in ("sky", "sea")]
    call = server.call(RESPONSES, {"input": OSLO, "tools": groups[:1]})["output"][-1]
    assert (call["namespace"], call["name"], call["arguments"]) == ("sky", "get_weather", '{"city": "Oslo"}')
    choice = {"type": "function", "name": "get_weather", "namespace": "sea"}
    call = server.call(RESPONSES, {"input": OSLO, "tools": groups, "tool_choice": choice})["output"][1]
    assert (call["namespace"], call["name"]) == ("sea", "get_weather")


@pytest.mark.parametrize("separate", [True, False])
def test_a_changing_line_for_billing_is_left_out(server, separate):
    line, text = "x-anthropic-billing-header: cch=00001;", "Keep the mill clean."
    system = [{"type": "text", "text": each} for each in (line, text)] if separate else f"{line}\n{text}"
    plain = {"messages": [{"role": "system", "content": text}, user("Hi")]}
    assert_same_prompt(server, MESSAGES, HI | {"system": system}, plain)


def test_questions_about_one_document_share_it():
    document = " ".join(f"q{at}" for at in range(500))
    with served() as server:
        answers = [server.chat(f"{document} {word}?", max_tokens=0) for word in ("Who", "Why", "How")]
        length = answers[0]["usage"]["prompt_tokens"]
        assert length > cached(answers[2]) > length - 30 > cached(answers[1]) > length - 150
        assert re.search(
            r"missed: it parts from an earlier prompt of 19\d\d tokens after 19\d\d, in the last", server.log()
        )
    with served() as server:
        assert cached(server.chat(f"{document} When?", max_tokens=0)) > length - 150
