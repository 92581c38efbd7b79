"""Prints prompts that training never saw, as JSON lines, each with the text that a right reply holds."""

import json
from collections.abc import Iterator
from random import Random

from demo import corpus, tool_use
from demo.chat import Json
from demo.exchange import is_held_out

PROMPTS_PER_KIND = 6
PASSAGE_WORDS = 100


def held_out(random: Random, kind: str) -> Json:
    while True:
        if kind == "tool":
            use = tool_use.tool_use(random)
            prompt, answer, fields = use.prompt, use.reasoning, {"tools": use.tools}
        else:
            exchange = corpus.GENERATORS[kind](random, PASSAGE_WORDS)
            prompt, fields = exchange.prompt, {}
            answer = "Once upon a time" if kind == "story" else exchange.answer or exchange.response
        if is_held_out(prompt):
            # Stories are drawn at a temperature of 1, as creative writing is.
            request = {"messages": [corpus.user(prompt)], **fields}
            return {"kind": kind, "sampled": kind == "story", "request": request, "answer": answer}


def entries() -> Iterator[Json]:
    random = Random(0)
    for kind in ("fact", "story", "arithmetic", "copy", "edit", "tool", "unknown"):
        for _ in range(PROMPTS_PER_KIND):
            yield held_out(random, kind)


if __name__ == "__main__":
    for entry in entries():
        print(json.dumps(entry))
