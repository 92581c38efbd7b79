"""A small byte-pair vocabulary in K3's tokenizer files. Usage: python -m demo.vocabulary FOLDER"""

import argparse
import base64
import json
import re
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from random import Random

from demo import corpus
from demo.chat import Document, Special

ORDINARY_TOKENS = 1792
SPECIAL_TOKENS = 256
SAMPLE_DOCUMENTS = 8000
FILES = ["tiktoken.model", "tokenizer_config.json"]

# K3's pattern, for text whose letters, digits and spaces are ASCII, as the corpus's are.
SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PIECE = re.compile(
    rf"[^\r\nA-Za-z0-9]?[A-Z]*[a-z]+{SUFFIX}|[^\r\nA-Za-z0-9]?[A-Z]+[a-z]*{SUFFIX}|[0-9]{{1,3}}"
    r"| ?[^\sA-Za-z0-9]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL_NAMES = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|end_of_msg|>",
    3: "<|open|>",
    4: "<|close|>",
    5: "<|sep|>",
    6: "[start_header_id]",
    7: "[end_header_id]",
    9: "[EOT]",
    18: "<|media_begin|>",
    19: "<|media_content|>",
    20: "<|media_end|>",
    21: "<|media_pad|>",
    65: "<osagent_mode>",
    254: "[UNK]",
    255: "[PAD]",
}


def special_id(token: int) -> int:
    return ORDINARY_TOKENS + token


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        lines = (folder / "tiktoken.model").read_text().splitlines()
        self.ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
        self.piece_ids = lru_cache(1 << 18)(self.merge)
        self.segment_ids = lru_cache(1 << 10)(self.split)

    def merge(self, piece: str) -> list[int]:
        parts = [bytes([byte]) for byte in piece.encode()]
        while joins := [(self.ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in self.ranks]:
            _, at = min(joins)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [self.ranks[part] for part in parts]

    def split(self, segment: str | Special) -> list[int]:
        if isinstance(segment, Special):
            return [special_id(segment)]
        return [token for piece in PIECE.findall(segment) for token in self.piece_ids(piece)]

    def encode(self, document: Document) -> tuple[list[int], list[bool]]:
        """The ids, and for each whether the model is to write it."""
        ids: list[int] = []
        written: list[bool] = []
        for segment, writing in document.segments:
            tokens = self.segment_ids(segment)
            ids += tokens
            written += [writing] * len(tokens)
        return ids, written


def learn(pieces: Counter[str]) -> list[bytes]:
    """The tokens by rank. Digits stay apart, which makes arithmetic learnable."""
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    spelled = {piece: [bytes([byte]) for byte in piece.encode()] for piece in pieces if not piece.isdigit()}
    counts: Counter[tuple[bytes, bytes]] = Counter()
    holders: defaultdict[tuple[bytes, bytes], set[str]] = defaultdict(set)

    def count(piece: str, sign: int) -> None:
        for pair in pairwise(spelled[piece]):
            counts[pair] += sign * pieces[piece]
            holders[pair].add(piece)

    for piece in spelled:
        count(piece, 1)
    while len(tokens) < ORDINARY_TOKENS:
        _, best = max((total, pair) for pair, total in counts.items())
        tokens[b"".join(best)] = None
        for piece in holders.pop(best):
            count(piece, -1)
            parts = spelled[piece]
            for at in range(len(parts)):
                if tuple(parts[at : at + 2]) == best:
                    parts[at : at + 2] = [b"".join(best)]
            count(piece, 1)
    return list(tokens)


def write(tokens: list[bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    markers = (Special.OPEN, Special.CLOSE, Special.SEPARATOR)
    named = {special_id(at): {"content": name, "special": at not in markers} for at, name in SPECIAL_NAMES.items()}
    config = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]", "unk_token": "[UNK]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": named}, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    random = Random(0)
    segments = (segment for _ in range(SAMPLE_DOCUMENTS) for segment, _ in corpus.document(random).segments)
    write(learn(Counter(piece for text in segments if isinstance(text, str) for piece in PIECE.findall(text))), folder)


if __name__ == "__main__":
    main()
