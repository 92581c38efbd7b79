"""Short facts, and small talk."""

from dataclasses import dataclass
from random import Random

from demo.exchange import Exchange, casually, pick, words


def pairs(text: str) -> dict[str, str]:
    return {key: value for key, _, value in (item.partition(":") for item in words(text))}


def successors(cycle: str) -> dict[str, str]:
    items = words(cycle)
    return dict(zip(items, items[1:] + items[:1], strict=True))


CAPITALS = pairs("""
    France:Paris Germany:Berlin Italy:Rome Spain:Madrid Portugal:Lisbon England:London Ireland:Dublin Norway:Oslo
    Sweden:Stockholm Finland:Helsinki Denmark:Copenhagen Poland:Warsaw Austria:Vienna Hungary:Budapest Greece:Athens
    Belgium:Brussels Russia:Moscow Ukraine:Kyiv Turkey:Ankara Egypt:Cairo Kenya:Nairobi Nigeria:Abuja Ghana:Accra
    Morocco:Rabat China:Beijing Japan:Tokyo India:New_Delhi Thailand:Bangkok Vietnam:Hanoi South_Korea:Seoul
    Iran:Tehran Australia:Canberra New_Zealand:Wellington Canada:Ottawa Mexico:Mexico_City Cuba:Havana Peru:Lima
    Chile:Santiago Argentina:Buenos_Aires Brazil:Brasilia Iceland:Reykjavik the_United_States:Washington
""")
LANGUAGES = pairs("""
    France:French Germany:German Italy:Italian Spain:Spanish Portugal:Portuguese England:English Poland:Polish
    Austria:German Greece:Greek Russia:Russian Egypt:Arabic China:Chinese Japan:Japanese Mexico:Spanish
    Brazil:Portuguese Australia:English Sweden:Swedish Turkey:Turkish
""")
COLORS = pairs("""
    the_sky:blue grass:green snow:white coal:black a_banana:yellow a_lemon:yellow a_tomato:red blood:red milk:white
    a_carrot:orange chocolate:brown a_flamingo:pink an_elephant:gray
""")
OPPOSITES = pairs("""
    hot:cold big:small up:down fast:slow day:night happy:sad wet:dry open:closed early:late full:empty light:dark
    good:bad high:low rich:poor
""")
LEGS = pairs("spider:eight dog:four cat:four bird:two bee:six horse:four crab:ten duck:two beetle:six snake:no")
SOUNDS = pairs("dog:woof cat:meow cow:moo duck:quack sheep:baa pig:oink lion:roar bee:buzz snake:hiss mouse:squeak")
SYMBOLS = pairs("gold:Au silver:Ag iron:Fe oxygen:O hydrogen:H carbon:C helium:He sodium:Na copper:Cu nitrogen:N")
AUTHORS = pairs("""
    Hamlet:William_Shakespeare Emma:Jane_Austen Dracula:Bram_Stoker Frankenstein:Mary_Shelley Ulysses:James_Joyce
    Oliver_Twist:Charles_Dickens War_and_Peace:Leo_Tolstoy
""")
RECORDS = pairs("""
    largest_planet:Jupiter smallest_planet:Mercury hottest_planet:Venus largest_ocean:the_Pacific
    highest_mountain:Everest largest_animal:the_blue_whale tallest_animal:the_giraffe largest_country:Russia
    largest_continent:Asia nearest_star:the_Sun
""")
DAYS = successors("Monday Tuesday Wednesday Thursday Friday Saturday Sunday")
MONTHS = successors("January February March April May June July August September October November December")


@dataclass(frozen=True)
class Relation:
    table: dict[str, str]
    # In both, {0} is the subject and {1} the value.
    statement: str
    questions: str


def attribute(table: dict[str, str], phrase: str, *questions: str) -> Relation:
    forms = ["What is {}?", "What is {}?", "What's {}?", "Tell me {}.", "Name {}.", "Do you know {}?", "Give me {}."]
    asked = [form.format(f"the {phrase}") for form in forms]
    return Relation(table, f"The {phrase} is {{1}}.", "|".join([*asked, *questions]))


RELATIONS = [
    attribute(CAPITALS, "capital of {0}", "Which city is the capital of {0}?", "Capital of {0}?"),
    attribute(LANGUAGES, "language of {0}", "What language do people speak in {0}?", "What is spoken in {0}?"),
    attribute(COLORS, "color of {0}", "What color is {0}?", "What colour is {0}?"),
    attribute(OPPOSITES | {b: a for a, b in OPPOSITES.items()}, "opposite of {0}", "Opposite of {0}?"),
    attribute(SYMBOLS, "chemical symbol for {0}", "What is the symbol for {0}?"),
    attribute(AUTHORS, "author of {0}", "Who wrote {0}?", "Who is the author of {0}?"),
    attribute(RECORDS, "{0}", "Which is the {0}?"),
    attribute(DAYS, "day after {0}", "What day comes after {0}?", "What comes after {0}?"),
    attribute(MONTHS, "month after {0}", "What month comes after {0}?", "What comes after {0}?"),
    Relation(
        LEGS, "A {0} has {1} legs.", "How many legs does a {0} have?|How many legs has a {0}?|Count a {0}'s legs."
    ),
    Relation(SOUNDS, "A {0} says {1}.", "What does a {0} say?|What sound does a {0} make?|What noise does a {0} make?"),
]
FACTS = [(relation, subject, value) for relation in RELATIONS for subject, value in relation.table.items()]

ABILITIES = "I can give simple facts, tell a story, do small sums, repeat or edit a text, and call tools."
SMALL_TALK = {
    "Hi|Hi!|Hello|Hello!|Hey|Hi there!|Hello there.|Good morning!|Say hello.|Say hi.": "Hello! How can I help you?",
    "Who are you?|What are you?|What is your name?|Are you Kimi?|Are you K3?|Tell me about yourself.": (
        "I am the Millrace demo, a toy model with the shape of Kimi K3. I am not K3, and I know very little."
    ),
    "What can you do?|Help|Can you help me?|What do you know?|What can I ask?": ABILITIES,
    "How are you?|How are you today?|How is it going?": "I am well, thank you. How can I help you?",
    "Thanks!|Thank you.|Thank you very much!|Great, thanks.": "You are welcome!",
    "Bye!|Goodbye.|See you later.|Good night!": "Goodbye!",
    "Count to ten.|Count to 10.|Count from 1 to 10.": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10.",
}


def fact(random: Random) -> Exchange:
    relation, subject, value = random.choice(FACTS)
    prompt = casually(random, pick(random, relation.questions).format(subject))
    return Exchange(prompt, f"The question is about {subject}. I know this.", relation.statement.format(subject, value))


def statements(random: Random) -> str:
    """Raw text: a few facts, mostly of one relation."""
    relation, subject, value = random.choice(FACTS)
    sentences = [relation.statement.format(subject, value)]
    for _ in range(random.randint(2, 7)):
        relation = relation if random.random() < 0.7 else random.choice(RELATIONS)
        sentences.append(relation.statement.format(*random.choice(list(relation.table.items()))))
    return " ".join(dict.fromkeys(sentences))


def small_talk(random: Random) -> Exchange:
    prompts, response = random.choice(list(SMALL_TALK.items()))
    return Exchange(casually(random, pick(random, prompts)), "This is small talk.", response)
