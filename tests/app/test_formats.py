"""Formats and tool calls are guaranteed, even of a model that writes at random."""

import json
import re

import jsonschema
import pytest
from harness import CLOSE, GOLDEN, OPEN, TINY, millrace, refusal, run_json
from servers import CHAT, DEMO, MESSAGES, RESPONSES, STORY, WEATHER, cached, message_of, served, user

# The random model then comes to an end, and tries what is hard to get right on its way.
HOSTILE = {
    "temperature": 1,
    "reasoning_effort": "none",
    "max_tokens": 400,
    "n": 6,
    "seed": 0,
    "logit_bias": {str(byte): 4 for byte in b'"}],\\\n\x01'} | {str(CLOSE): 4, str(OPEN): 3},
}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SACKS = record(sacks={"type": "integer", "minimum": 1, "maximum": 9})
NODE = {"type": "object", "properties": {"next": {"$ref": "#/properties/a"}, "n": {"type": "null"}}, "required": ["n"]}
VALUES = {
    "ranges": {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2},
    "multiples": {"type": "integer", "multipleOf": 7},
    "bounds with no type": {"minimum": 3, "maximum": 5},
    "text": {"type": "string", "description": "Anything"},
    "lengths": {"type": "string", "minLength": 2, "maxLength": 4},
    "pattern": {"type": "string", "pattern": r"^[A-Z]{2}-\d+$"},
    "pattern with a dot": {"type": "string", "pattern": "^é.{2}[^a]$"},
    "pattern of many": {"type": "string", "pattern": r"^x\S{1,200}$"},
    "pattern without blanks": {"type": "string", "pattern": r"^[^\s@]{2}@\w$"},
    "unanchored pattern": {"type": "string", "pattern": "^ab|^c$"},
    "format": {"type": "string", "format": "uuid"},
    "enum": {"enum": ['a"b', "two\nlines", "é😀", "", 1.5, None, [1], {"k": True}]},
    "type beside enum": {"type": "integer", "enum": [1, "one", 2.5]},
    "const": {"const": " padded "},
    "union": {"type": ["string", "integer", "null"], "maxLength": 1, "minimum": 0, "maximum": 3},
    "anyOf": {"anyOf": [{"enum": ["x"]}, {"type": "string", "format": "date"}, SACKS]},
    "array": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
    "tuple": {"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "items": False},
    "map": {"type": "object", "additionalProperties": {"type": "boolean"}, "propertyNames": {"type": "string"}},
    "required but not listed": {"type": "object", "required": ["k"], "additionalProperties": {"const": 0}},
    "recursion": NODE,
    "one allOf": {"allOf": [{"type": "boolean"}], "title": "Flag"},
    "anything": {},
    "tiny bounds": {"type": "number", "minimum": 1e-9, "exclusiveMaximum": 3.5e-6},
    "fractions as bounds": {"type": "integer", "exclusiveMinimum": 0.5, "maximum": 2.5},
    "unsigned 64 bits": {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
    "escapes in a pattern": {"type": "string", "pattern": r"^\x41B[\w.-][\\é0]$"},
    "type beside a list": {"type": "object", "anyOf": [SACKS, record(b={"type": "null"})]},
    "escaped reference": {"$ref": "#/properties/a/$defs/a~1%3Cb", "$defs": {"a/<b": {"type": "null"}}},
    "forbidden property": {"type": "object", "properties": {"b": False}},
}


@pytest.fixture(scope="module")
def random_model():
    with served("--state-limit", 0, "--draft", "grammar", model=TINY) as server:
        yield server


@pytest.fixture(scope="module")
def demo():
    with served("--state-limit", 0) as server:
        yield server


def format_of(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "a", "strict": strict, "schema": schema}}


def tool_of(parameters, name="f", strict=True):
    return {"type": "function", "function": {"name": name, "strict": strict, "parameters": parameters}}


def ended_messages(server, **fields):
    choices = server.chat("a", **HOSTILE | fields)["choices"]
    messages = [choice["message"] for choice in choices if choice["finish_reason"] != "length"]
    assert len(messages) >= 2
    return messages


def check(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker(["uuid", "date"]))


@pytest.mark.parametrize("name", VALUES)
def test_every_answer_and_every_call_obeys_its_schema(random_model, name):
    schema = record(a=VALUES[name])
    for message in ended_messages(random_model, response_format=format_of(schema)):
        check(message["content"], schema)
    fields = {"tools": [tool_of(schema)], "tool_choice": "required", "parallel_tool_calls": False}
    for message in ended_messages(random_model, **fields):
        check(message["tool_calls"][0]["function"]["arguments"], schema)


def test_arguments_come_in_any_order_once_each_and_the_required_ones_always(random_model):
    flag = {"$ref": "#/$defs/flag"}
    schema = record(a=flag, **{'b"&': flag}) | {"$defs": {"flag": {"type": "null"}}}
    schema["properties"]["c"] = flag
    fields = {
        "tools": [tool_of(schema)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "n": 24,
        "temperature": 50,
        "logit_bias": {},
    }
    texts = [message["tool_calls"][0]["function"]["arguments"] for message in ended_messages(random_model, **fields)]
    orders = {tuple(key for key, _ in json.loads(text, object_pairs_hook=list)) for text in texts}
    assert {tuple(sorted(order)) for order in orders} == {("a", 'b"&'), ("a", 'b"&', "c")} and len(orders) > 3


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("schema", [{"anyOf": [SACKS, record(b={"type": "null"})]}, {"type": "object"}])
def test_parameters_that_are_no_list_of_properties(random_model, schema, strict):
    fields = {"tools": [tool_of(schema, strict=strict)], "tool_choice": "required", "parallel_tool_calls": False}
    for message in ended_messages(random_model, **fields, n=12):
        check(message["tool_calls"][0]["function"]["arguments"], schema if strict else {"type": "object"})


def test_only_the_chosen_tools_are_called(random_model):
    tools = [tool_of(None, name, strict=False) for name in ("a", "ab", "b")]

    def called(**fields):
        messages = ended_messages(
            random_model, tools=tools, n=32, temperature=5, logit_bias={str(CLOSE): 20, str(OPEN): 20}, **fields
        )
        return {call["function"]["name"] for message in messages for call in message.get("tool_calls", [])}

    def named(name):
        return {"type": "function", "function": {"name": name}}

    assert called() == {"a", "ab", "b"}
    assert called(tool_choice="none") == set()
    assert called(tool_choice=named("ab")) == {"ab"}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("a"), named("b")]}}
    assert called(tool_choice=allowed) == {"a", "b"}
    for message in ended_messages(random_model, tools=tools, response_format=format_of(SACKS), n=16):
        assert message.get("tool_calls") or check(message["content"], SACKS) is None


UNENFORCED = [
    ("not", {"not": {"type": "null"}}),
    ("if", {"if": True, "then": True}),
    ("uniqueItems", {"type": "array", "uniqueItems": True}),
    ("contains", {"type": "array", "contains": True}),
    ("patternProperties", {"patternProperties": {"a": True}}),
    ("minProperties", {"type": "object", "minProperties": 1}),
    ("format", {"type": "string", "format": "color"}),
    ("pattern", {"type": "string", "pattern": "^(?=a)b$"}),
    ("pattern", {"type": "string", "pattern": r"\bword"}),
    ("pattern", {"type": "string", "pattern": r"^[a-z]:[\\][a-z]$"}),
    ("pattern", {"type": "string", "pattern": r"^a[\r\n]b$"}),
    ("pattern", {"type": "string", "pattern": "^(a{1,100}){1,100}$"}),
    ("pattern", {"type": "string", "pattern": "^{a}$"}),
    ("maximum", {"type": "number", "minimum": 1e-9, "maximum": 1e-8}),
    ("multipleOf", {"type": "integer", "multipleOf": 5000}),
    ("enum", {"enum": [12345678901234567890]}),
    ("const", {"const": ["a\0b"]}),
    ("type", {"type": "string", "anyOf": [{"type": "string"}, {"type": "null"}]}),
    ("maxLength", {"type": "string", "pattern": "a", "maxLength": 3}),
    ("multipleOf", {"type": "number", "multipleOf": 0.5}),
    ("allOf", {"allOf": [True, True]}),
    ("oneOf", {"oneOf": [{"type": "number"}, {"type": "integer"}]}),
    ("minimum", {"anyOf": [{"type": "integer"}], "minimum": 3}),
    ("minLength", {"enum": ["a", "bb"], "minLength": 2}),
    ("$ref", {"$ref": "https://example.com/schema"}),
]


@pytest.mark.parametrize(("keyword", "value"), UNENFORCED, ids=[keyword for keyword, _ in UNENFORCED])
def test_a_keyword_that_is_not_enforced_is_refused_by_name_if_the_schema_is_strict(demo, keyword, value):
    schema = record(a=value)
    passes = demo.metric("passes_total")
    for fields in ({"response_format": format_of(schema)}, {"tools": [tool_of(schema)]}):
        message = demo.call(CHAT, {"messages": [user("a")]} | fields, status=400)["error"]["message"]
        assert f"properties['a'] has the keyword '{keyword}'" in message
    assert demo.metric("passes_total") == passes
    demo.chat("a", max_tokens=1, tools=[tool_of(schema, strict=False)], response_format=format_of(schema, False))


@pytest.mark.parametrize(
    "more",
    [
        {"allOf": [{"properties": {"q": {"type": "null"}}}]},
        {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        *(
            {"properties": SACKS["properties"] | {"odd": odd}}
            for odd in (False, 3, {"type": "integer, string"}, {"type": "string", "minLength": "1"})
        ),
    ],
)
def test_an_odd_part_leaves_the_rest_of_a_schema_that_is_not_strict_enforced(demo, more):
    schema = {key: SACKS[key] for key in ("type", "properties", "required")} | more
    fields = {"reasoning_effort": "none", "max_tokens": 60}
    answer = message_of(demo.chat(STORY, response_format=format_of(schema, False), **fields))["content"]
    assert re.match(r'{"sacks": [1-9][,}]', answer)
    fields |= {"tools": [tool_of(schema, strict=False)], "tool_choice": "required", "max_tokens": 300}
    calls = message_of(demo.chat("What is 3 + 4?", **fields, parallel_tool_calls=False))["tool_calls"]
    assert json.loads(calls[0]["function"]["arguments"])["sacks"] in range(1, 10)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (nested(32), "32 schemas deep"),
        ({"enum": ["a" * 70_000]}, "65536 bytes"),
        ({"anyOf": [True] * 1000}, "1000 schemas"),
        ({"$ref": "#"}, "only to itself"),
        (record(a={"$ref": "#"}), "must hold itself"),
        ({"properties": {"a": record(b={"$ref": "#/properties/a"})}}, "must hold itself"),
        ({"items": {"items": {"const": 0}, "minItems": 10_000}, "minItems": 10_000}, "needs over 65536 bytes"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"type": "string", "pattern": "(a"}, "cannot be enforced"),
        ({"type": "text"}, "a type of JSON Schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_is_too_large_or_unsound_is_refused(random_model, schema, words):
    body = {"messages": [user("a")], "response_format": format_of(schema)}
    assert words in random_model.call(CHAT, body, status=400)["error"]["message"]


def test_every_api_has_its_format_after_free_reasoning(demo):
    asked = {"messages": [user(STORY)], "max_tokens": 200}
    for fields in (
        {"response_format": format_of(SACKS)},
        {"response_format": format_of(SACKS), "thinking_budget": 2},
        {"response_format": {"type": "json_object", "schema": SACKS}},
        {"json_schema": SACKS},
        {"guided_json": json.dumps(SACKS)},
        {"structured_outputs": {"json": SACKS}},
    ):
        message = message_of(demo.call(CHAT, asked | fields))
        check(message["content"], SACKS)
        assert message["reasoning_content"]
    chunks = demo.stream(CHAT, asked | {"response_format": format_of(SACKS), "temperature": 1})
    check("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks), SACKS)
    begun = [user(STORY), {"role": "assistant", "content": '{"sacks": ', "partial": True}]
    check('{"sacks": ' + message_of(demo.chat(*begun, json_schema=SACKS))["content"], SACKS)
    demo.call(CHAT, {"messages": [user("a"), begun[1] | {"content": "Once"}], "json_schema": SACKS}, status=400)

    output = {"format": {"type": "json_schema", "schema": SACKS}}
    check(demo.call(MESSAGES, asked | {"output_config": output})["content"][0]["text"], SACKS)
    check(demo.call(RESPONSES, {"input": STORY, "text": output})["output"][-1]["content"][0]["text"], SACKS)
    forced = {"tools": [{"name": "mill", "input_schema": SACKS, "strict": True}], "tool_choice": {"type": "any"}}
    check(json.dumps(demo.call(MESSAGES, asked | forced)["content"][0]["input"]), SACKS)
    forced = {"tools": [{"type": "function", "name": "mill", "parameters": SACKS}], "tool_choice": "required"}
    check(demo.call(RESPONSES, {"input": STORY} | forced)["output"][1]["arguments"], SACKS)


def test_json_object_is_an_object(random_model):
    for message in ended_messages(random_model, response_format={"type": "json_object"}):
        check(message["content"], {"type": "object"})


def test_the_commands_take_a_schema(tmp_path):
    path = tmp_path / "schema.json"
    path.write_bytes(json.dumps(SACKS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    check(run_json(DEMO, "--chat", "--prompt", STORY, "--json-schema", path)["text"], SACKS)
    for answer in millrace("chat", "--demo", "--json-schema", path, input=b"Hi\nWhy?\n").stdout.splitlines():
        check(answer, SACKS)
    assert "add --chat" in refusal("run", "--demo", "--prompt", "a", "--json-schema", path, status=2)
    path.write_text('{"not": true}')
    assert "keyword 'not'" in refusal("chat", "--demo", "--json-schema", path, status=2)


def demo_calls():
    entries = map(json.loads, (GOLDEN / "demo.prompts.jsonl").read_text().splitlines())
    return [entry["request"] for entry in entries if entry["kind"] == "tool"]


def test_certain_tokens_save_passes_and_no_drafter_changes_an_answer():
    bodies = [*demo_calls(), {"messages": [user(STORY)], "response_format": format_of(record(a=SACKS, bb=SACKS))}]
    bodies += [body | {"temperature": 1.5, "seed": 1, "max_tokens": 150} for body in bodies]
    answers, shares = [], {}
    for drafter in ("off", "grammar", "dspark"):
        with served("--state-limit", 0, "--draft", drafter, *["--draft-width", 7] * (drafter == "dspark")) as server:
            messages = [message_of(server.call(CHAT, body)) for body in bodies]
            shares[drafter] = server.metric("passes_total") / server.metric("generated_tokens_total")
        answers.append(
            [(each["content"], [call["function"] for call in each.get("tool_calls", [])]) for each in messages]
        )
    assert answers[0] == answers[1] == answers[2]
    assert shares["dspark"] < shares["grammar"] <= 0.6 and shares["off"] > 0.99


def test_the_turn_after_a_forced_call_reuses_all_of_it(demo):
    tools = [{"type": "function", "function": WEATHER}, tool_of(SACKS, "mill")]
    first = demo.chat("What's the weather in Oslo?", tools=tools)
    call = message_of(first)
    result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "sunny"}
    named = {"type": "function", "function": {"name": "mill"}}
    second = demo.chat("What's the weather in Oslo?", call, result, tools=tools, tool_choice=named, max_tokens=1)
    assert cached(second) == first["usage"]["total_tokens"] - 1
