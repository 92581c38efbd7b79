"""Writes what the PyTorch model and drafter compute for one chat, for the engine's tests to compare with."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file

from demo import checkpoint, corpus
from demo.chat import render
from demo.config import DRAFT_ROWS
from demo.vocabulary import Vocabulary

QUESTION = "Tell me a story about a brave fox named Mia."
REPLY = "Once upon a time, there was a brave fox named Mia. Mia lived in a quiet forest. Each morning, Mia sang a song."
LOGIT_ROWS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    model, drafter = checkpoint.read(arguments.folder)
    reply = corpus.assistant("I will write a short story about a brave fox named Mia.", REPLY)
    tokens, _ = Vocabulary(arguments.folder).encode(render({"messages": [corpus.user(QUESTION)]}, reply))
    ids = torch.tensor([tokens])
    logits, runs = model.evaluate(tokens)

    # The second block reaches over the end of the cache's first page.
    anchors = torch.tensor([[3, 125, len(tokens) - 12]])
    rows = drafter(model, runs, ids, torch.ones_like(ids), anchors)[0]
    previous = ids[0, anchors[0]]
    draft_logits, confidences = [], []
    for row in range(DRAFT_ROWS):
        row_logits, odds = drafter.heads(model, rows[:, row], previous)
        draft_logits.append(row_logits)
        confidences.append(odds.sigmoid())
        previous = row_logits.argmax(-1)

    positions = torch.linspace(0, len(tokens) - 1, LOGIT_ROWS).long()
    tensors = {
        "ids": ids[0].int(),
        "positions": positions.int(),
        "logits": logits[0, positions].float(),
        "anchors": anchors[0].int(),
        "draft_logits": torch.stack(draft_logits, 1).float(),
        "confidences": torch.stack(confidences, 1).float(),
    }
    save_file(tensors, arguments.out)


if __name__ == "__main__":
    main()
