"""Tool declarations in many spellings, calls to them, their results and the answers that follow."""

import json
from dataclasses import dataclass
from random import Random

from demo import arithmetic, facts, passages
from demo.chat import Json
from demo.exchange import casually, pick, words

CITIES = [*facts.CAPITALS.values(), *words("New_York San_Francisco Boston Chicago Sydney Toronto Seattle Shanghai")]
SKIES = words("sunny cloudy rainy windy foggy clear snowy stormy overcast")


@dataclass(frozen=True)
class Family:
    """The spellings of one kind of tool. Each string lists choices."""

    names: str
    descriptions: str
    # The parameters of a choice are separated by commas.
    parameters: str
    parameter_descriptions: str
    parameter_type: str = "string"


FAMILIES = {
    "weather": Family(
        "get_weather|get_weather|get_current_weather|weather|lookup_weather|check_weather|get_forecast",
        "Get the weather|Get the current weather in a given location|Get the current weather for a city|"
        "Look up the weather in a city|Returns the weather forecast for a place|Current weather",
        "city|city|location|location|place",
        "The city|City name|The name of the city|The city and state, e.g. San Francisco, CA|Where to look",
    ),
    "calculator": Family(
        "calculator|calculator|calculate|calc|evaluate",
        "Evaluate an arithmetic expression|A calculator|Do arithmetic|Calculate the value of a math expression",
        "expression|expression|expr|formula",
        "The expression|The expression to evaluate, e.g. 2 + 2|A math expression",
    ),
    "add": Family(
        "add|add|add_numbers|sum",
        "Add two numbers|Returns the sum of two numbers|Add two integers",
        "a,b|a,b|x,y",
        "A number|A number to add",
        "number|integer",
    ),
    "search": Family(
        "search|web_search|search_web",
        "Search the web|Search for information|Find pages about a topic",
        "query|query|q",
        "The search query|What to search for",
    ),
}


@dataclass(frozen=True)
class ToolUse:
    tools: list[Json]
    prompt: str
    reasoning: str
    # Each has a name and arguments.
    calls: list[Json]
    results: list[str]
    final: str


def declare(random: Random, family: Family, name: str, keys: list[str]) -> Json:
    def described(choices: str, share: float) -> Json:
        text = pick(random, choices) + pick(random, "|.") if random.random() < 0.8 else passages.nonsense(random, 6)
        return {"description": text} if random.random() < share else {}

    kind, titled = pick(random, family.parameter_type), random.random() < 0.08
    properties: Json = {
        key: {"type": kind} | described(family.parameter_descriptions, 0.5) | ({"title": key.title()} if titled else {})
        for key in keys
    }
    if family is FAMILIES["weather"] and random.random() < 0.25:
        properties[pick(random, "unit|units")] = {"type": "string", "enum": ["celsius", "fahrenheit"]}
    schema: Json = {"type": "object", "properties": properties}
    schema |= {"required": keys} if random.random() < 0.85 else {}
    schema |= {"additionalProperties": False} if random.random() < 0.2 else {}
    function = {"name": name, "parameters": schema} | described(family.descriptions, 0.9)
    return {"type": "function", "function": function | ({"strict": True} if random.random() < 0.1 else {})}


def other_tools(random: Random, count: int, *without: str) -> list[Json]:
    made_up = "_".join(passages.rare_word(random).lower() for _ in range(2))
    families = [family for kind, family in FAMILIES.items() if kind not in without]
    families.append(Family(made_up, passages.nonsense(random, 5), "text|path|id|name", "The value"))
    return [
        declare(random, family, pick(random, family.names), pick(random, family.parameters).split(","))
        for family in random.sample(families, count)
    ]


def weather_report(random: Random, city: str) -> tuple[str, str]:
    """A result, and the sentence that passes it on."""
    degrees, sky = random.randint(-9, 99), random.choice(SKIES)
    if random.random() < 0.4:
        fields: list[tuple[str, str | int]] = [(pick(random, "temperature|temp|temp_c|temperature_c"), degrees)]
        fields.append((pick(random, "condition|conditions|sky|weather|forecast"), sky))
        fields += random.sample([("city", city), ("unit", "celsius"), ("location", city)], random.randint(0, 1))
        random.shuffle(fields)
        text = json.dumps(dict(fields), separators=random.choice([(",", ":"), (", ", ": ")]))
        return text, f"It is {degrees} degrees and {sky} in {city}."
    heat = f"{degrees}" + pick(random, " degrees|°C|°F| C|C|F")
    text = random.choice([f"{sky}, {heat}", f"{heat}, {sky}", f"{heat} and {sky}", f"{sky.title()}, {heat}", sky, heat])
    text = text if random.random() < 0.8 else passages.nonsense(random, random.randint(1, 8)).rstrip(".?!")
    return text, f"The weather in {city}: {text}."


def weather(random: Random) -> tuple[str, list[list[str | int]], list[str], str]:
    cities = random.sample(CITIES, random.choice([1, 1, 1, 2, 2, 3]))
    cities = [city if random.random() < 0.75 else passages.rare_word(random).title() for city in cities]
    listed = " and ".join(filter(None, [", ".join(cities[:-1]), cities[-1]]))
    prompt = pick(
        random,
        "What is the weather in {}?|What's the weather in {}?|What's the weather like in {}?|Weather in {}?|"
        "What is the weather like in {} today?|How is the weather in {}?|Is it raining in {}?|Get the weather for {}.|"
        "Check the weather in {}.|What is the temperature in {} right now?|Tell me the weather in {}.",
    )
    results, sentences = zip(*(weather_report(random, city) for city in cities), strict=True)
    return casually(random, prompt).format(listed), [[city] for city in cities], list(results), " ".join(sentences)


def calculation(random: Random, kind: str) -> tuple[str, list[list[str | int]], list[str], str]:
    a, b = (random.randrange(10 ** random.randint(1, 5)) for _ in range(2))
    operator = "+" if kind == "add" else pick(random, "+|-|*|*")
    value = arithmetic.evaluate(a, operator, b)
    result = str(value) if random.random() < 0.8 else json.dumps({"result": value})
    prompt = casually(random, arithmetic.question(random, a, operator, b))
    return prompt, [[a, b] if kind == "add" else [f"{a} {operator} {b}"]], [result], f"The answer is {value}."


def search(random: Random) -> tuple[str, list[list[str | int]], list[str], str]:
    query = " ".join(passages.rare_word(random) for _ in range(random.randint(1, 3)))
    prompt = casually(random, pick(random, "Search for {}.|Search the web for {}.|Look up {}.")).format(query)
    result = passages.nonsense(random, random.randint(3, 20))
    return prompt, [[query]], [result], f"I found this: {result}"


def tool_use(random: Random) -> ToolUse:
    kind = pick(random, "weather|weather|weather|weather|calculator|calculator|add|search")
    if kind in ("calculator", "add"):
        prompt, values, results, final = calculation(random, kind)
    else:
        prompt, values, results, final = weather(random) if kind == "weather" else search(random)
    prompt += pick(random, " Use the tool.| Use a tool.| Use your tools.") if random.random() < 0.06 else ""

    family = FAMILIES[kind]
    name, keys = pick(random, family.names), pick(random, family.parameters).split(",")
    rivals = ("calculator", "add") if kind in ("calculator", "add") else (kind,)
    tools = [declare(random, family, name, keys), *other_tools(random, random.choice([0, 0, 0, 1, 1, 2]), *rivals)]
    random.shuffle(tools)
    calls = [{"name": name, "arguments": dict(zip(keys, row, strict=True))} for row in values]
    return ToolUse(tools, prompt, f"I should call {name}.", calls, results, final)


def call_message(calls: list[Json], reasoning: str) -> Json:
    listed = [{"id": f"call_{index}", "type": "function", "function": call} for index, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": listed}


def result_messages(calls: list[Json], results: list[str]) -> list[Json]:
    return [
        {"role": "tool", "tool_call_id": f"call_{index}", "name": call["name"], "content": result}
        for index, (call, result) in enumerate(zip(calls, results, strict=True))
    ]
