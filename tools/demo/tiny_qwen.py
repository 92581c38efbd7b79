"""Makes a tiny Qwen3 with Transformers, and records its logits and token ids for the engine's tests.

It learns the demo's facts for a few seconds, so that the demo model accepts some of its drafts.
"""

import argparse
import json
from pathlib import Path
from random import Random

import torch
from safetensors.torch import save_file
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

from demo import facts

STEPS = 500
BATCH_ROWS, ROW_TOKENS = 8, 48
SAMPLES = [
    "I'm sure they'RE here, and it's John'S; we'll see 'twas 'd.",
    "camelCase HTTPServer x2y 12345 3.14 ٣٤ Ⅷ ½",
    "  two  spaces\t\ttabs \n\n  line\r\n\r\nend   ",
    "é cafe\u0301 A\u030a \u212b \u1112\u1161\u11ab ǆ \u0915\u093f\u0928\u094d",
    "中文和English混合。日本語です、한국어 🙂👍🏽 \u00a0x\u2003y",
    "a<|endoftext|>b <|endoftext|<|endoftext|> <|im_start|>",
    'def f(x):\n    return {"a": [x, -1]}  # ...!\n\n',
    "\x00\x01 \x7f\x85\xad\x1c.\n",
]


def random_texts(random: Random, count: int) -> list[str]:
    alphabet = "".join(SAMPLES)
    return ["".join(random.choices(alphabet, k=random.randint(1, 30))) for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    random = Random(0)
    torch.manual_seed(0)
    texts = [facts.statements(random) for _ in range(1500)]
    samples = SAMPLES + random_texts(random, 150)
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(
        texts + samples * 30, 1200, new_special_tokens=["<|im_start|>"]
    )

    sizes = {"hidden_size": 40, "intermediate_size": 72, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=len(tokenizer) + 9, num_hidden_layers=2, head_dim=16, **sizes)
    config.tie_word_embeddings, config.rope_parameters = True, {"rope_type": "default", "rope_theta": 1e6}
    model = Qwen3ForCausalLM(config)
    stream = torch.tensor(tokenizer.encode(" ".join(texts)))
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
    for _ in range(STEPS):
        batch = stream[torch.randint(len(stream) - ROW_TOKENS, (BATCH_ROWS, 1)) + torch.arange(ROW_TOKENS)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()

    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    lines = (json.dumps({"text": text, "ids": tokenizer.encode(text)}) + "\n" for text in samples)
    folder.with_suffix(".tokens.jsonl").write_text("".join(lines))

    # Loaded anew, since the rotary frequencies were rounded along with the weights.
    model = Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    ids, positions = stream[:300], torch.tensor([0, 1, 127, 128, 129, 299])
    tensors = {"ids": ids.int(), "positions": positions.int(), "logits": model(ids[None]).logits[0, positions]}
    save_file(tensors, folder.with_suffix(".expected.safetensors"))


if __name__ == "__main__":
    main()
