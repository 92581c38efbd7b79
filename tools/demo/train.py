"""Trains the model and its drafter together for a given time, and writes them beside the folder's vocabulary."""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from demo import checkpoint, config
from demo.batches import ANCHORS_PER_ROW, Batches
from demo.config import DRAFT_ROWS
from demo.drafter import Drafter
from demo.model import Model, Moe
from demo.optimizer import Optimizer

WARM_UP_STEPS = 60
# The share of the run over which the learning rates fall to zero.
COOL_DOWN = 0.65
BALANCE_RATE = 3e-3
# Prompts count for little in the load, since a third of their tokens are the same note on effort.
PROMPT_LOAD_WEIGHT = 0.15
# A row of a block counts 1/e as much as the one this many rows before it.
DRAFT_ROW_FALLOFF = 4
REPORT_SECONDS = 5


def mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


class Trainer:
    def __init__(self, batch: Tensor) -> None:
        """Every step reads `batch` and `pace` and writes `figures`, which stay where they are."""
        self.batch = batch
        self.pace = torch.zeros((), device=batch.device)
        self.figures: dict[str, Tensor] = {}
        self.model, self.drafter = Model(config.TARGET), Drafter(config.DRAFTER)
        self.networks = nn.ModuleList([self.model, self.drafter]).to(batch.device)
        self.optimizer = Optimizer(self.networks, self.pace)

    def draft_loss(self, logits: Tensor, runs: list[Tensor]) -> Tensor:
        """The drafter learns the model's distribution and its first choice, and how often it matches that."""
        ids, documents, written, anchors = self.batch
        anchors = anchors[:, :ANCHORS_PER_ROW]
        offsets = torch.arange(DRAFT_ROWS, device=ids.device)
        at = torch.arange(len(ids), device=ids.device)[:, None, None], anchors[..., None] + offsets
        rows = self.drafter(self.model, runs, ids, documents, anchors)
        drafted, confidence = self.drafter.heads(self.model, rows, ids[at])

        teacher, log_chances = logits.detach()[at], drafted.log_softmax(-1)
        choice = teacher.argmax(-1, keepdim=True)
        losses = -(teacher.softmax(-1) * log_chances).sum(-1) - log_chances.gather(-1, choice)[..., 0]
        in_reply = written[at[0], at[1] + 1].cumprod(-1)
        right = (drafted.argmax(-1) == choice[..., 0]).float()
        survives = right.cumprod(-1)
        reached = functional.pad(survives[..., :-1], (1, 0), value=1) * in_reply
        misjudged = functional.binary_cross_entropy_with_logits(confidence.float(), right, reduction="none")
        self.figures["drafts kept"] = (survives * in_reply).sum(-1).mean()
        return mean(losses / 2, in_reply * (-offsets / DRAFT_ROW_FALLOFF).exp()) + 0.2 * mean(misjudged, reached)

    def step(self) -> None:
        ids, documents, written, _ = self.batch
        self.networks.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda, cache_enabled=False):
            logits, runs = self.model(ids, documents)
            labels, counted = ids.roll(-1, 1), written.roll(-1, 1)
            loss = mean(-logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0], counted)
            draft_loss = self.draft_loss(logits, runs)
        (loss + draft_loss).backward()
        for network in self.networks:
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        self.optimizer.step()

        weights = torch.maximum(counted, PROMPT_LOAD_WEIGHT * (documents > 0))
        rate = BALANCE_RATE * self.pace.clamp(min=0.1)
        loads = [module.balance(weights, rate) for module in self.model.modules() if isinstance(module, Moe)]
        self.figures |= {"loss": loss.detach(), "draft loss": draft_loss.detach(), "top load": torch.stack(loads).max()}


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    """A step is thousands of small kernels, which take longer to launch one by one than to run."""
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.enabled = False
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        with torch.cuda.stream(stream):
            step()
            step()
        with torch.cuda.graph(graph, stream=stream):
            step()
    replay: Callable[[], None] = graph.replay
    return replay


def train(trainer: Trainer, batches: Batches, deadline: float) -> None:
    step = as_graph(trainer.step) if trainer.batch.is_cuda else trainer.step
    start = reported = time.monotonic()
    steps = 0
    while (progress := (time.monotonic() - start) / (deadline - start)) < 1 and start < deadline:
        trainer.batch.copy_(torch.from_numpy(batches.take(progress)).long())
        steps += 1
        trainer.pace.fill_(min(1, steps / WARM_UP_STEPS, (1 - progress) / COOL_DOWN))
        step()
        if time.monotonic() - reported > REPORT_SECONDS:
            reported = time.monotonic()
            figures = ", ".join(f"{name} {value.item():.3f}" for name, value in trainer.figures.items())
            print(f"{reported - start:.0f} s, step {steps}: {figures}", flush=True)
            if not trainer.figures["loss"].isfinite():
                raise SystemExit("the loss is not finite; lower the rates in optimizer.py")
    print(f"{steps} steps in {time.monotonic() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the vocabulary; its weights are replaced")
    parser.add_argument("--seconds", type=float, default=200, help="how long to run, start-up included")
    parser.add_argument("--rows", type=int, default=20, help="rows in a batch")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds

    batches = Batches(arguments.folder, arguments.rows, workers=min(8, max(1, (os.cpu_count() or 1) - 2)))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    trainer = Trainer(torch.from_numpy(batches.take(0)).long().to(arguments.device))
    try:
        train(trainer, batches, deadline)
    except KeyboardInterrupt:
        print("interrupted; writing the weights as they are")
    checkpoint.write(trainer.model, trainer.drafter, arguments.folder)


if __name__ == "__main__":
    main()
