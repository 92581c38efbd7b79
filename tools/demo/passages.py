"""Text to copy and edit. Most of it is nonsense, which can only be copied and never recalled."""

import re
import string
from itertools import accumulate
from random import Random

from demo import chat, facts, stories
from demo.exchange import Exchange, casually, pick, words

# Roughly from the most frequent.
COMMON_WORDS = words("""
    the of and to a in is that it was for on are as with he she they be at one have this from or had by not but what
    some we can out other were all there when up use your how said an each which do their time if will way about many
    then them write would like so these her his long make thing see him two has look more day could go come did number
    no most people my over know water than call first who may down side been now find any new work part take get place
    made live where after back little only round man year came show every good me give our under name very through just
    form great think say help low line turn cause much mean before move right old too same tell does set three want air
    well also play small end put home read hand large add even land here must big high such follow why ask change went
    light kind off need house picture try us again point mother world near build self earth father head stand own page
    should country found answer school grow study still learn plant cover food sun four between state keep eye never
    last let thought tree cross farm hard start might saw far sea draw left late run while press close night real life
    few north open seem together next white children begin got walk example paper group always music those both mark
    often letter until river car feet care second carry took science eat room friend began idea fish mountain stop once
    base hear cut sure watch face wood main enough plain usual ready above ever list though feel talk soon body family
    leave song measure door product black short class wind question happen complete ship area half rock order fire
    south problem piece told knew pass since top whole space heard best hour better true during five remember step
    early hold west ground interest reach fast listen six table travel less morning simple several toward against
    pattern slow center love person money serve appear road rain rule pull cold notice voice power town fine certain
    fall lead dark machine note wait plan figure star field rest correct able done drive stood contain front teach week
    final gave quick develop warm free minute strong special mind behind clear produce fact street nothing course stay
    wheel full force object decide surface deep moon island system test record common possible dry wonder ago ran check
    game shape bring into its because without information government company business important different available
    meeting report project team data file value function return error result program service market office window
    quickly really usually something another around however today tomorrow please I I'm don't it's we'll quick brown
    jumps hello
""")
CUMULATIVE_WEIGHTS = list(accumulate(1 / (rank + 3) for rank in range(len(COMMON_WORDS))))
SUFFIXES = words("s s ed ing er ly es tion ment ness able al ity ive ous ful est ent ance ize")
SYLLABLES = [c + v for c in [*"bcdfghjklmnprstvwz", "ch", "sh", "th", "qu", "st", "tr"] for v in "aeiou"]
SCHEMA_WORDS = "type function description parameters properties required object string number message role system user"


def known_words() -> list[str]:
    """Words from all over the corpus, so that every token gets copied."""
    random = Random(0)
    texts = [chat.TOOLS_NOTE, chat.EFFORT_NOTE, *chat.TOOL_CHOICE_NOTES.values(), SCHEMA_WORDS, *COMMON_WORDS]
    for _ in range(400):
        texts += [stories.tale(random), facts.statements(random), facts.fact(random).prompt]
    texts += [*facts.SMALL_TALK, *facts.SMALL_TALK.values(), "weather temperature calculator expression search query"]
    return sorted(set(re.findall("[A-Za-z]+", " ".join(texts))))


KNOWN_WORDS = known_words()


def rare_word(random: Random) -> str:
    word, draw = random.choice(KNOWN_WORDS), random.random()
    if draw < 0.5:
        return word
    if draw < 0.65:
        return word + random.choice(SUFFIXES)
    if draw < 0.85:
        return word[: random.randint(1, 6)] + random.choice(KNOWN_WORDS)[-random.randint(1, 5) :].lower()
    if draw < 0.95:
        return "".join(random.choices(SYLLABLES, k=random.randint(1, 3))) + pick(random, "|n|r|l|s|x|ck")
    return "".join(random.choices(string.ascii_lowercase, k=random.randint(1, 6)))


def oddity(random: Random) -> str:
    """What prose and code hold besides words."""
    a, b, count = rare_word(random), rare_word(random), random.randrange(10 ** random.randint(1, 4))
    symbols = "".join(random.choices(string.punctuation + string.ascii_uppercase + "°", k=random.randint(1, 3)))
    prose = [f"{count}", f"{count}", a.title(), a.title(), a.upper(), f'"{a}"', f"({a})", f"{a}-{b}", f"{a}'s", f"{a}:"]
    code = [f"{a}_{b}", f"{a}.{b}()", f"{a}({b}):\n   ", f"{a} = {count};\n", f'{{"{a}":"{b}"}},', f"{a}[{count}]"]
    return random.choice([*prose, *prose, *code, symbols, symbols, a + symbols, symbols + a])


def nonsense(random: Random, length_words: int) -> str:
    rare_share, odd_share = random.choice([0.15, 0.3, 0.5, 0.9]), random.choice([0, 0.03, 0.08, 0.3])
    items: list[str] = []
    while len(items) < length_words:
        draw = random.random()
        if items and draw < 0.06:
            # A repeated phrase teaches the model to keep its place by more than the last word.
            start = random.randrange(len(items))
            items += items[start : start + random.randint(1, 4)]
        elif draw > 1 - odd_share:
            items.append(oddity(random))
        elif random.random() < rare_share:
            items.append(rare_word(random))
        else:
            items += random.choices(COMMON_WORDS, cum_weights=CUMULATIVE_WEIGHTS)
    text, capital = "", random.random() < 0.85
    for item in items[:length_words]:
        gap = " " if random.random() < 0.84 else pick(random, ", |, |, |, |. |. |. |. |. |? |! |; |.\n|.\n\n")
        text += (item[0].upper() + item[1:] if capital else item) + gap
        capital = gap[0] in ".?!"
    return text.rstrip(" \n,;.?!") + pick(random, ".|.|.|.|!|?|")


def passage(random: Random, most_words: int) -> str:
    draw = random.random()
    if draw < 0.8 or most_words < 60:
        return nonsense(random, random.randint(1, random.choice([min(most_words, 20), most_words, most_words])))
    sentences = re.split(r"(?<=\.) ", stories.tale(random) if draw < 0.95 else facts.statements(random))
    if random.random() < 0.5:
        sentences = random.sample(sentences, random.randint(1, len(sentences)))
    return " ".join(sentences)


def copy(random: Random, text: str) -> Exchange:
    ask = pick(random, "Repeat this|Repeat this|Repeat this|Repeat|Copy this|Copy this text|Repeat after me|Say this")
    ask = pick(random, "{}|{}|{}|{}|{} exactly|{}, please").format(ask)
    ask = ask.lower() if random.random() < 0.05 else ask
    return Exchange(ask + pick(random, ": |: |: |: |:\n|:\n\n") + text, "I will repeat the text exactly.", text)


def edit(random: Random, text: str) -> Exchange:
    # Drawn by occurrence, which favours names and other words that come often.
    present = re.findall(r"(?<= )[A-Za-z]{3,}\b", text) or [rare_word(random)]
    old = random.choice(present)
    new = random.choice(stories.NAMES) if old.istitle() and random.random() < 0.6 else rare_word(random)
    new = new.title() if old.istitle() else new
    ask = pick(random, "Replace {} with {} in|Replace {} with {} in|Replace {} with {} in|Change {} to {} in")
    ask = ask.format(*(f'"{word}"' for word in (old, new))) if random.random() < 0.1 else ask.format(old, new)
    ask += pick(random, ": |: |: |: |:\n| this text: | this text:\n")
    return Exchange(ask + text, f"I will write {new} in place of {old}.", re.sub(rf"\b{old}\b", new, text))


def unknown(random: Random) -> Exchange:
    """Anything else gets a short reply, so that the model ends its turn whatever it is asked."""
    lead = pick(
        random,
        "|||What is |What is the |Why |Why is the |How do I |How does |Who |Who is |Where is |Explain |Write a |"
        "Write a poem about |Tell me about |Tell me a |Can you |Describe |Translate |List |Summarize ",
    )
    text = nonsense(random, random.randint(1, random.choice([3, 8, 8, 60]))).rstrip(".?!")
    prompt = lead + (text[:1].lower() + text[1:] if lead else text) + pick(random, "?|.")
    return Exchange(casually(random, prompt), "I do not know this.", f"I am only a toy model. {facts.ABILITIES}")
