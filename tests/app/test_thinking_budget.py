"""A budget closes the reasoning, and the model goes on to its answer."""

import json

import pytest
from harness import CLOSE, END_OF_MESSAGE, OPEN, SEPARATOR, TINY, millrace, scripted_model
from servers import CHAT, DEMO, MESSAGES, RESPONSES, message_of, served, user

CLOSING = [CLOSE, *b"think", SEPARATOR, OPEN, *b"response", SEPARATOR]
SUM = "What is 47 + 38?"


@pytest.fixture(scope="module")
def brooding(tmp_path_factory):
    """Says "abab..." for ever, in whichever channel is open."""
    return scripted_model(tmp_path_factory.mktemp("brooding"), [SEPARATOR, *b"aba"])


def run(model, *arguments, prompt="Hi"):
    return json.loads(millrace("run", "--model-root", model, "--chat", "--prompt", prompt, "--json", *arguments).stdout)


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_the_reasoning_ends_at_the_budget(brooding, budget):
    reply = run(brooding, "--thinking-budget", budget, "--max-new", budget + len(CLOSING) + 4)
    assert reply["ids"] == [*(b"ab" * 5)[:budget], *CLOSING, *b"abab"]
    assert (reply["reasoning"], reply["text"]) == (("ab" * 5)[:budget], "abab")


def test_the_answer_is_what_the_model_says_after_the_closing_with_any_drafts():
    sampling = ["--temperature", 1, "--seed", 3]
    reply = run(TINY, *sampling, "--thinking-budget", 3, "--max-new", 40, "--draft", "off")
    forced = 3 + len(CLOSING)
    assert reply["ids"][3:forced] == CLOSING and len(reply["ids"]) > forced
    ids = ",".join(map(str, reply["prompt_ids"] + reply["ids"][:forced]))
    words = ["run", "--model-root", TINY, "--prompt-ids", ids, "--max-new", 40 - forced, "--json", *sampling]
    assert json.loads(millrace(*words).stdout)["ids"] == reply["ids"][forced:]

    plain, drafted = (
        run(DEMO, "--thinking-budget", 4, "--max-new", 60, *more, prompt=SUM)
        for more in [["--draft", "off"], ["--draft-width", 6]]
    )
    assert drafted["ids"] == plain["ids"] and plain["text"] and drafted["stats"]["decode"]["accepted"] > 0


def test_reasoning_that_ends_in_time_is_left_alone():
    free = run(DEMO, prompt=SUM)
    vocabulary = json.loads((DEMO / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    close = next(int(number) for number, token in vocabulary.items() if token["content"] == "<|close|>")
    length = free["ids"].index(close)
    # The model's own closing may be under way.
    for budget in [length, length + 1, length + 2, length + 8, 10_000]:
        assert run(DEMO, "--thinking-budget", budget, prompt=SUM)["ids"] == free["ids"]
    assert len(run(DEMO, "--thinking-budget", length - 2, prompt=SUM)["reasoning"]) < len(free["reasoning"])


def test_reasoning_that_is_opened_again_is_closed_again(tmp_path):
    model = scripted_model(tmp_path, [SEPARATOR, ord("a"), OPEN, *b"think", SEPARATOR])
    again = [ord("a"), OPEN, *b"think", SEPARATOR]
    expected = [*CLOSING, *again, *CLOSING, *again]
    assert run(model, "--thinking-budget", 0, "--max-new", len(expected))["ids"] == expected


def test_a_chat_without_reasoning_has_nothing_to_close(brief):
    assert run(brief, "--thinking-budget", 0, "--reasoning-effort", "none")["ids"] == [*b"ok", END_OF_MESSAGE]
    assert b"add --chat" in millrace("run", "--prompt", "Hi", "--thinking-budget", 3, status=2).stderr


def test_each_turn_of_a_conversation_has_the_whole_budget(brooding):
    words = ["chat", "--model-root", brooding, "--thinking-budget", 4, "--max-new", 4 + len(CLOSING) + 3]
    assert millrace(*words, input=b"One\nTwo\n").stdout.split()[-1:] == [b"aba"]


def test_every_api_takes_a_budget_and_the_server_caps_it(brooding):
    with served("--thinking-budget", 6, "--max-tokens", 30, model=brooding) as server:
        for fields, length in [({}, 6), ({"thinking_budget": 2}, 2), ({"thinking_token_budget": 9}, 6)]:
            answer = server.chat("Hi", n=2, **fields)
            assert [choice["message"]["reasoning_content"] for choice in answer["choices"]] == [
                "ab" * (length // 2)
            ] * 2
            assert message_of(answer)["content"].startswith("abab")
        thought, said = server.call(RESPONSES, {"input": "Hi", "thinking_token_budget": 3})["output"]
        assert (thought["content"][0]["text"], said["content"][0]["text"][:2]) == ("aba", "ab")
        thinking = {"type": "enabled", "budget_tokens": 5}
        thought, said = server.call(MESSAGES, {"messages": [user("Hi")], "thinking": thinking})["content"]
        assert (thought["thinking"], said["text"][:2]) == ("ababa", "ab")
        refusal = server.call(CHAT, {"messages": [user("Hi")], "thinking_budget": -2}, status=400)
        assert "thinking_budget" in refusal["error"]["message"]


def test_there_is_no_budget_unless_one_is_asked_for(brooding):
    with served(model=brooding) as server:
        assert message_of(server.chat("Hi", max_tokens=300))["reasoning_content"] == "ab" * 150
