"""The generated corpus: an endless mixture of chats and raw text, without the held-out prompts."""

from collections.abc import Callable
from random import Random

from demo import arithmetic, facts, passages, stories, tool_use
from demo.chat import Document, Json, Special, render
from demo.exchange import Exchange, is_held_out, pick

MOST_PASSAGE_WORDS = 130
# Training starts on short copies, from which attention learns to look things up. Shares of the whole run:
COPYING_PHASE = 0.06
PASSAGE_GROWTH_PHASE = 0.25

SYSTEM_MESSAGES = (
    "You are a helpful assistant.|You are a helpful assistant.|Be brief.|You are concise.|Answer in English.|"
    "You are a friendly assistant. Keep your answers short.|Use the tools when they help.|You are Kimi."
)
EFFORTS: list[Json] = [
    *[{}] * 4,
    *[{"reasoning_effort": "none"}] * 7,
    {"reasoning_effort": "low"},
    {"reasoning_effort": "high"},
    {"chat_template_kwargs": {"thinking_effort": None}},
]
# Each takes the most words that a passage may have.
GENERATORS: dict[str, Callable[[Random, int], Exchange]] = {
    "fact": lambda random, _: facts.fact(random),
    "story": lambda random, _: stories.story(random),
    "arithmetic": lambda random, _: arithmetic.arithmetic(random),
    "copy": lambda random, most: passages.copy(random, passages.passage(random, most)),
    "edit": lambda random, most: passages.edit(random, passages.passage(random, most)),
    "small talk": lambda random, _: facts.small_talk(random),
    "unknown": lambda random, _: passages.unknown(random),
}
SHARES = {"fact": 15, "story": 5, "arithmetic": 20, "copy": 14, "edit": 24, "small talk": 3, "unknown": 4}
TOOL_SHARE = 0.15
RAW_SHARE = 0.05


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def assistant(reasoning: str, content: str) -> Json:
    return {"role": "assistant", "reasoning_content": reasoning, "content": content}


def plain_turn(random: Random, request: Json, most_words: int, kind: str = "") -> list[Json]:
    kind = kind or random.choices(list(SHARES), list(SHARES.values()))[0]
    exchange = GENERATORS[kind](random, most_words)
    response = exchange.response
    if kind == "arithmetic" and exchange.answer and request.get("reasoning_effort") == "none":
        response = f"{exchange.reasoning} {response}"
    return [user(exchange.prompt), assistant(exchange.reasoning, response)]


def tool_turn(random: Random, request: Json) -> list[Json]:
    """Adds its tools to the request."""
    use, draw = tool_use.tool_use(random), random.random()
    request["tools"] = use.tools
    refusal = [user(use.prompt), assistant("I have no tool for this.", "I cannot do that without a tool.")]
    if draw < 0.03:
        request["tool_choice"] = "none"
        return refusal
    if draw < 0.08 and "weather" in use.prompt:
        del request["tools"]
        return refusal
    messages = [user(use.prompt), tool_use.call_message(use.calls, use.reasoning)]
    if draw < 0.16:
        request["tool_choice"] = "required"
        return messages
    messages += tool_use.result_messages(use.calls, use.results)
    return [*messages, assistant("I have the result.", use.final)]


def any_chat(random: Random, most_words: int, kind: str) -> Json:
    request = dict(random.choice(EFFORTS))
    earlier_turns = 0 if kind else random.choices([0, 1, 2, 4], [84, 10, 4, 2])[0]
    if not kind and random.random() < TOOL_SHARE:
        turns = [tool_turn(random, request)]
        turns += [plain_turn(random, request, 20, pick(random, "fact|small talk|copy")) for _ in range(earlier_turns)]
        if "tool_choice" in request:
            turns.reverse()
        else:
            random.shuffle(turns)
    else:
        turns = [plain_turn(random, request, min(most_words, 30)) for _ in range(earlier_turns)]
        turns.append(plain_turn(random, request, most_words, kind))
        if random.random() < 0.05:
            # Tools that are not needed, so none that a sum would call for.
            request["tools"] = tool_use.other_tools(random, random.randint(1, 2), "calculator", "add")

    request["messages"] = [message for turn in turns for message in turn]
    if random.random() < 0.2:
        text = pick(random, SYSTEM_MESSAGES) if random.random() < 0.6 else passages.nonsense(random, 16)
        request["messages"].insert(0, {"role": "system", "content": text})
    for message in request["messages"][:-1]:
        # Many clients do not send reasoning back.
        if message["role"] == "assistant" and random.random() < 0.25:
            del message["reasoning_content"]
    return request


def training_chat(random: Random, most_words: int = MOST_PASSAGE_WORDS, kind: str = "") -> Json:
    """A request whose last message is the reply to learn. Every chat in training comes from here."""
    while True:
        request = any_chat(random, most_words, kind)
        if not any(is_held_out(message["content"]) for message in request["messages"] if message["role"] == "user"):
            return request


def raw_text(random: Random) -> Document:
    document = Document(writing=True)
    document.add(stories.tale(random) if random.random() < 0.3 else facts.statements(random), Special.EOS)
    return document


def document(random: Random, progress: float = 1.0) -> Document:
    """The next document for a run that has come this far, from 0 to 1."""
    if random.random() < RAW_SHARE:
        return raw_text(random)
    most_words = round(MOST_PASSAGE_WORDS * min(1.0, 0.25 + 0.75 * progress / PASSAGE_GROWTH_PHASE))
    copying = progress < COPYING_PHASE and random.random() < 0.7
    request = training_chat(random, most_words, "copy" if copying else "")
    reply = request["messages"].pop()
    return render(request, reply)
