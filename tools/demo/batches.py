"""Packs documents into batches of one shape, in background processes."""

import multiprocessing
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from demo import corpus
from demo.chat import Special
from demo.config import DRAFT_ROWS, KDA_CHUNK, KDA_TAPS
from demo.vocabulary import Vocabulary, special_id

ROW_TOKENS = 768
ANCHORS_PER_ROW = 40
PAD = special_id(Special.PAD)

# Planes of [rows, ROW_TOKENS]: the ids; each token's document, numbered from 1 with 0 for padding; whether the model is
# to write the token; and, in the first ANCHORS_PER_ROW columns, the positions at which the drafter starts a block.
Batch = NDArray[np.int16]


def footprint(tokens: int) -> int:
    """Documents start at a chunk, where KDA can drop its state, and after padding that clears its convolution."""
    return -(-(tokens + KDA_TAPS - 1) // KDA_CHUNK) * KDA_CHUNK


def make_batch(random: Random, vocabulary: Vocabulary, rows: int, progress: float) -> Batch:
    batch = np.zeros((4, rows, ROW_TOKENS), np.int16)
    ids, documents, written, anchors = batch
    ids[:] = PAD
    drawn: list[tuple[list[int], list[bool]]] = []
    total = 0
    while total < 1.1 * rows * ROW_TOKENS:
        tokens, flags = vocabulary.encode(corpus.document(random, progress))
        if footprint(len(tokens)) <= ROW_TOKENS:
            drawn.append((tokens, flags))
            total += footprint(len(tokens))

    used = [0] * rows
    for number, (tokens, flags) in enumerate(drawn, 1):
        row = next((row for row in range(rows) if used[row] + footprint(len(tokens)) <= ROW_TOKENS), None)
        if row is not None:
            span = slice(used[row], used[row] + len(tokens))
            ids[row, span], documents[row, span], written[row, span] = tokens, number, [False, *flags[1:]]
            used[row] += footprint(len(tokens))
    for row in range(rows):
        starts = np.flatnonzero(written[row, : ROW_TOKENS - DRAFT_ROWS]).tolist() or [0]
        anchors[row, :ANCHORS_PER_ROW] = random.choices(starts, k=ANCHORS_PER_ROW)
    return batch


class Batches:
    """Make this before CUDA starts, since it forks."""

    def __init__(self, vocabulary_folder: Path, rows: int, workers: int) -> None:
        context = multiprocessing.get_context("fork")
        self.progress = context.Value("d", 0.0)
        self.queue: multiprocessing.Queue[Batch] = context.Queue(workers)
        for seed in range(1, workers + 1):
            context.Process(target=self.produce, args=(Vocabulary(vocabulary_folder), rows, seed), daemon=True).start()

    def produce(self, vocabulary: Vocabulary, rows: int, seed: int) -> None:
        random = Random(seed)
        while True:
            self.queue.put(make_batch(random, vocabulary, rows, self.progress.value))

    def take(self, progress: float) -> Batch:
        self.progress.value = progress
        return self.queue.get(timeout=60)
