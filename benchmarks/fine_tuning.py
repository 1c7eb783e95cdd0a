"""How soon tinygen reaches the held-out loss of five minutes of `transformers` with `peft`.

Both fine-tune on the first nine tenths of each text, as whole processes. `peft` then loads each
one's adapter, and scores it in fp32 on windows from all through the last tenth.

python benchmarks/fine_tuning.py TEXT...
"""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import processes
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tinygen.config.load import HUB_PREFIX, load_config

CONFIG = processes.HERE.parent / "configs/finetune.yaml"
MODEL = str(load_config(CONFIG).model.pretrained).removeprefix(HUB_PREFIX)
PEER_LR = 1e-3
OUR_MINUTES = (3, 3.8, 5)  # tried in turn, until one is as good as the peer
WINDOWS, WINDOW = 20, 512


@torch.inference_mode()
def bits_per_byte(adapter: Path | None, text: str) -> float:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    ids = torch.tensor(tokenizer(text).input_ids)
    starts = torch.linspace(0, len(ids) - WINDOW, WINDOWS).long()
    windows = [ids[None, start : start + WINDOW] for start in starts]
    nats = sum(float(model(each, labels=each).loss) * (WINDOW - 1) for each in windows)
    size = sum(len(str(tokenizer.decode(each[0, 1:])).encode()) for each in windows)
    return nats / math.log(2) / size


def compare(source: Path, scratch: Path) -> None:
    text = source.read_text("utf-8")
    cut = text.index("\n", int(0.9 * len(text)))
    (train := scratch / "train.txt").write_text(text[:cut], "utf-8")
    before = bits_per_byte(None, text[cut:])
    processes.print_row(source.name, "untouched", "", "", f"{before:.4f}", "")

    def report(name: str, adapter: Path | None, seconds: float, tokens: int) -> float:
        after = bits_per_byte(adapter, text[cut:])
        cells = f"{seconds:.0f}", f"{tokens:,}", f"{after:.4f}", f"{1 - after / before:.1%}"
        processes.print_row("", name, *cells)
        return after

    peer = processes.HERE / "peft_peer.py", MODEL, train, "peer", f"--lr={PEER_LR}"
    tokens, seconds = processes.timed(*peer, folder=scratch)
    target = report("`peft`", scratch / "peer", seconds, int(tokens))
    for minutes in OUR_MINUTES:
        settings = f"data.source={train}", f"train.minutes={minutes}"
        result, run = processes.tinygen(CONFIG, scratch, *settings)
        trained_on = sum(row.tokens for row in run.metrics)
        if report(f"tinygen, {minutes} minutes", run.best, result.seconds, trained_on) <= target:
            break


if __name__ == "__main__":
    processes.print_heading("text", "run", "seconds", "tokens", "bits per byte", "lower by")
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(name), Path(folder))
