"""Sums, differences and products, worked column by column."""

from random import Random

from demo.exchange import Exchange, casually, pick

COLUMNS = ["Ones", "Tens", "Hundreds"]
SPELLINGS = {"+": " + | + |+| plus ", "-": " - | - |-| minus ", "*": " * | * |*| times | x "}
REQUESTS = {
    "+": "Add {0} and {1}.|What is the sum of {0} and {1}?|I have {0} apples and get {1} more. How many do I have?",
    "-": "Take {0} and subtract {1}.|I have {0} coins and spend {1}. How many are left?",
    "*": "Multiply {0} by {1}.|What is the product of {0} and {1}?",
}
QUESTIONS = "What is {}?|What is {}?|What's {}?|Calculate {}.|Compute {}.|How much is {}?|{}|{} = ?|Work out {}."


def number(random: Random, most_digits: int = 3) -> int:
    digits = min(random.choice([1, 2, 2, 3, 3]), most_digits)
    return random.randrange(10 ** (digits - 1) if digits > 1 else 0, 10**digits)


def evaluate(a: int, operator: str, b: int) -> int:
    return {"+": a + b, "-": a - b, "*": a * b}[operator]


def question(random: Random, a: int, operator: str, b: int) -> str:
    if random.random() < 0.25:
        return pick(random, REQUESTS[operator]).format(a, b)
    return pick(random, QUESTIONS).format(f"{a}{pick(random, SPELLINGS[operator])}{b}")


def working(a: int, operator: str, b: int) -> str:
    steps, carry = [f"{a} {operator} {b}."], 0
    for place in range(len(str(max(a, b)))):
        top = a // 10**place % 10
        bottom = b if operator == "*" else b // 10**place % 10
        carried = f"{carry:+}" if carry else ""
        total = evaluate(top, operator, bottom) + carry
        borrowed = f", borrow, {total + 10}" if total < 0 else ""
        steps.append(f"{COLUMNS[place]}: {top}{operator}{bottom}{carried}={total}{borrowed}.")
        carry = total // 10
    return " ".join(steps)


def arithmetic(random: Random) -> Exchange:
    operator = pick(random, "+|+|-|*")
    if random.random() < 0.03:
        a = random.randrange(10, 1000) if operator == "*" else random.randrange(1000, 100_000)
        prompt = question(random, a, operator, random.randrange(10, 1000))
        return Exchange(prompt, "These numbers are large.", "That is too hard for me without a calculator.")
    a, b = number(random), number(random, 1 if operator == "*" else 3)
    if operator == "-" and a < b:
        a, b = b, a
    answer = f"The answer is {evaluate(a, operator, b)}."
    return Exchange(casually(random, question(random, a, operator, b)), working(a, operator, b), answer, answer)
