"""What the corpus's generators make, and the rule that keeps some prompts out of training."""

import re
import zlib
from dataclasses import dataclass
from random import Random

HELD_OUT_ONE_IN = 16


@dataclass(frozen=True)
class Exchange:
    prompt: str
    reasoning: str
    response: str
    # The part of the response that the prompt determines, where that is not all of it.
    answer: str = ""


def is_held_out(prompt: str) -> bool:
    """Case and punctuation do not count. Nor do the words around two numbers, so a sum is held out in any wording."""
    numbers = re.findall(r"\d+", prompt)
    parts = sorted(numbers) if len(numbers) == 2 else re.findall(r"[a-z]+|\d+", prompt.lower())
    return zlib.crc32(" ".join(parts).encode()) % HELD_OUT_ONE_IN == 0


def words(text: str) -> list[str]:
    """Splits at spaces. An underscore stands for a space within an item."""
    return [word.replace("_", " ") for word in text.split()]


def pick(random: Random, choices: str) -> str:
    return random.choice(choices.split("|"))


def casually(random: Random, prompt: str) -> str:
    """The prompt as someone might type it."""
    if random.random() < 0.15:
        lead = pick(random, "Hi! |Hello. |Quick question: |Thanks. |OK. |Please help. |Now, |And ")
        prompt = lead + (prompt if lead[-2] in "!." else prompt[0].lower() + prompt[1:])
    if random.random() < 0.1:
        prompt += pick(random, " Thanks!| Be brief.| Answer briefly.| Thank you.| Please.|\n")
    if random.random() < 0.12:
        prompt = prompt.rstrip("?.!")
    return prompt.lower() if random.random() < 0.1 else prompt
