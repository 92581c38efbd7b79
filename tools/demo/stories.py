"""Short stories from a grammar."""

from random import Random

from demo.exchange import Exchange, casually, pick, words

NAMES = words("Mia Tom Lily Ben Anna Max Zoe Sam Ruby Leo Nora Finn Ella Jack Rosa Hugo Ivy Omar Lucy Kai Alice Bob")
HEROES = words("fox cat dog rabbit bear mouse frog duck horse lion robot dragon girl boy king queen pirate farmer bird")
TRAITS = words("brave little kind clever shy happy sleepy curious young gentle proud lazy")
PLACES = words("forest village garden castle valley city meadow cave harbor mill")
THINGS = words("key map ball book hat boat lamp stone kite drum coin box bell ring")
LOOKS = words("red blue green golden shiny tiny heavy strange wooden silver")
SPOTS = words("under_a_tree near_the_river behind_the_wall on_the_hill by_the_road in_the_grass beside_the_well")
FOODS = words("bread soup cake apples honey cheese berries")

# Each plot is a list of steps, and each step a choice of sentences.
SETTING = [
    "{name} lived in a quiet {place}.|{name} had a small house in the {place}.|The {hero} loved the old {place}.",
    "Every day, {name} went for a long walk.|Each morning, {name} sang a song.|{name} liked to eat {food}.|",
]
PLOTS = [
    [
        "One day, {name} found a {look} {thing} {spot}.|One morning, {name} saw a {look} {thing} {spot}.",
        '"Who lost this {thing}?" asked {name}.|{name} picked it up and looked around.|Nobody knew where it came from.',
        "Soon a {other} named {friend} came by, looking very sad.|Then {name} met {friend}, a {other} who was crying.",
        '"That is my {thing}!" said {friend}.|{friend} had been looking for the {thing} all week.',
        "{name} gave it back at once.|{name} smiled and handed it over.",
    ],
    [
        "One night, a storm blew away {name}'s {look} {thing}.|One day, {name} lost a {look} {thing}.",
        "{name} looked everywhere, but it was gone.|{name} searched the whole {place} and found nothing.",
        '"I will help you," said {friend} the {other}.|A {other} named {friend} offered to help.',
        "They walked until the sun went down.|They asked everyone they met.|It was cold, but they did not give up.",
        "At last, they found the {thing} {spot}.|Suddenly, {friend} saw the {thing} {spot}.",
    ],
    [
        "One summer, {name} wanted to make a {look} {thing}.|{name} dreamed of building a {look} {thing}.",
        "The first one fell apart.|The work was hard, and nothing went right.|It was not as easy as it looked.",
        '"Try again," said {friend}, a wise {other}.|Then {friend} the {other} showed {name} a better way.',
        "They worked together for three days.|So {name} started over, slowly this time.",
        "In the end, it was the best {thing} in the {place}.|When the {thing} was done, everyone came to see it.",
    ],
]
ENDING = [
    "That evening, they shared some {food}.|{name} and {friend} laughed all the way home.|",
    "From that day on, they were best friends.|{name} never forgot that day.|They lived happily ever after.",
    "The end.",
]


def tale(random: Random, trait: str = "", hero: str = "", name: str = "") -> str:
    name = name or random.choice(NAMES)
    roles = {
        "name": name,
        "trait": trait or random.choice(TRAITS),
        "hero": hero or random.choice(HEROES),
        "friend": random.choice([other for other in NAMES if other != name]),
        "other": random.choice(HEROES),
        "place": random.choice(PLACES),
        "thing": random.choice(THINGS),
        "look": random.choice(LOOKS),
        "spot": random.choice(SPOTS),
        "food": random.choice(FOODS),
    }
    steps = ["Once upon a time, there was a {trait} {hero} named {name}.", *SETTING, *random.choice(PLOTS), *ENDING]
    return " ".join(filter(None, (pick(random, step) for step in steps))).format(**roles)


def story(random: Random) -> Exchange:
    trait, hero, name = (random.choice(items) if random.random() < 0.75 else "" for items in (TRAITS, HEROES, NAMES))
    ask = pick(random, "Tell me a|Tell me a|Write a|Tell a|Make up a|I want a|Please write a")
    ask += pick(random, " story| story| short story| bedtime story| tale")
    if not hero:
        return Exchange(casually(random, f"{ask}."), "I will make up a short story.", tale(random))
    subject = " ".join(filter(None, ["a", trait, hero, name and f"named {name}"]))
    asked = subject.replace("named", pick(random, "named|called"))
    return Exchange(
        casually(random, f"{ask} about {asked}."),
        f"I will write a short story about {subject}.",
        tale(random, trait, hero, name),
        subject if trait else subject.removeprefix("a "),
    )
