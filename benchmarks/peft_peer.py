"""Fine-tuning as it is usually done: `transformers` with `peft`, rank 16 on every matrix.

It is given every advantage that a careful user would give it: bf16 weights where the CPU computes
them natively, packed sequences, a bare loop with no validation, and a schedule that ends exactly
at the deadline, which counts from the start of the process.

python benchmarks/peft_peer.py MODEL TEXT OUT --minutes 5 --lr 1e-3
"""

import argparse
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tinygen.model.devices import cpu_has_bf16

SEQ_LEN = 512
WARMUP_SHARE = 0.1


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("model", "text", "out"):
        parser.add_argument(name)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--tokens", type=int, help="train on this many, however long it takes")
    options = parser.parse_args()

    torch.manual_seed(0)
    dtype = torch.bfloat16 if cpu_has_bf16() else torch.float32
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model: Any = get_peft_model(base, lora).train()
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], options.lr)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(Path(options.text).read_text("utf-8")).input_ids)
    sequences = ids[: len(ids) // SEQ_LEN * SEQ_LEN].view(-1, SEQ_LEN)
    order = torch.cat([torch.randperm(len(sequences)) for _ in range(100)])

    deadline, started, tokens = (
        psutil.Process().create_time() + 60 * options.minutes,
        time.time(),
        0,
    )
    for indices in order.split(options.batch_size):
        done = (time.time() - started) / (deadline - started)
        if (done := tokens / options.tokens if options.tokens else done) >= 1:
            break
        share = min(done / WARMUP_SHARE + 0.01, (1 - done) / (1 - WARMUP_SHARE))
        optimizer.param_groups[0]["lr"] = options.lr * share
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = model(sequences[indices], labels=sequences[indices], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += sequences[indices].numel()
    model.save_pretrained(options.out)
    print(tokens)


if __name__ == "__main__":
    main()
