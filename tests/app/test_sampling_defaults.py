"""What a chat and a raw text get if they name no sampling, or only a part of it."""

import json

import pytest
from harness import TINY, advise_sampling, millrace
from servers import CHAT, COMPLETIONS, DEMO, MESSAGES, RESPONSES, STORY, WEATHER, served, user


def run(model, *arguments):
    words = ["run", "--model-root", model, "--prompt", "Hi", "--max-new", 80, "--json", *arguments]
    return json.loads(millrace(*words).stdout)


def chat_ids(model, *arguments):
    return run(model, "--chat", "--seed", 5, *arguments)["ids"]


def test_a_chat_is_sampled_as_moonshot_evaluates():
    moonshot = chat_ids(TINY, "--temperature", 1, "--top-p", 0.95)
    assert chat_ids(TINY) == moonshot != chat_ids(TINY, "--temperature", 0)
    assert chat_ids(TINY, "--temperature", 1) == chat_ids(TINY, "--top-p", 1) != moonshot


def test_a_chat_without_a_seed_can_be_repeated_from_its_json():
    first, second = run(TINY, "--chat"), run(TINY, "--chat")
    assert first["ids"] != second["ids"]
    assert run(TINY, "--chat", "--seed", first["seed"])["ids"] == first["ids"]


def test_each_reply_of_a_conversation_has_a_seed_of_its_own():
    def replies(*arguments):
        words = ["chat", "--model-root", TINY, "--reasoning-effort", "none", "--max-new", 60, *arguments]
        output = millrace(*words, input=b"Hi\n/clear\nHi\n").stdout
        return output[: len(output) // 2], output[len(output) // 2 :]

    assert len(set(replies())) == 2
    assert len(set(replies("--seed", 5))) == 1


def test_the_checkpoint_fills_in_what_a_chat_does_not_name(model):
    advise_sampling(model, temperature=0.6, top_k=20)
    assert chat_ids(model) == chat_ids(TINY, "--temperature", 0.6, "--top-k", 20)
    assert chat_ids(model, "--temperature", 2) == chat_ids(TINY, "--temperature", 2, "--top-k", 20)
    assert chat_ids(model, "--top-k", 0) == chat_ids(TINY, "--temperature", 0.6)


def test_raw_text_ignores_the_checkpoints_advice(model):
    advise_sampling(model, temperature=0.6, top_k=20)
    for sampling in [[], ["--temperature", 1, "--seed", 5]]:
        assert run(model, *sampling)["ids"] == run(TINY, *(sampling or ["--temperature", 0]))["ids"]
    with served(model=model) as server:
        plain, greedy = (
            server.call(COMPLETIONS, {"prompt": "Hi", "max_tokens": 40} | more)["choices"]
            for more in [{}, {"temperature": 0}]
        )
    assert plain == greedy


def test_the_demo_is_greedy():
    words = ["run", "--model-root", DEMO, "--chat", "--prompt", STORY, "--json", "--top-p", 0.5]
    done = millrace(*words)
    assert "seed" not in json.loads(done.stdout) and b"no effect on greedy output" in done.stderr


@pytest.mark.parametrize(
    ("path", "body", "text_of"),
    [
        (CHAT, {"messages": [user("Hi")], "max_tokens": 80}, lambda answer: answer["choices"]),
        (MESSAGES, {"messages": [user("Hi")], "max_tokens": 80}, lambda answer: answer["content"]),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 80}, lambda answer: answer["output"][0]["content"]),
    ],
)
def test_every_chat_api_has_the_same_default(path, body, text_of):
    with served(model=TINY) as server:
        plain, moonshot, greedy = (
            text_of(server.call(path, body | {"seed": 5} | more))
            for more in [{}, {"temperature": 1, "top_p": 0.95}, {"temperature": 0}]
        )
    assert plain == moonshot != greedy


def test_a_request_with_tools_is_not_filtered():
    with served(model=TINY) as server:
        for tools, top_p in [([], 0.95), ([{"type": "function"} | WEATHER], 1)]:
            answer = server.call(RESPONSES, {"input": "Hi", "tools": tools, "max_output_tokens": 1})
            assert (answer["temperature"], answer["top_p"]) == (1, top_p)
