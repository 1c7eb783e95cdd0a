"""What five minutes of fine-tuning gain on the last tenth of a text, which the run never reads.

python benchmarks/fine_tuning.py TEXT [KEY=VALUE]...
"""

import math
import sys
import tempfile
from pathlib import Path

import processes

import tinygen
from tinygen.data.batches import scoring_batches
from tinygen.data.tokens import chunks_of, encode_in_memory
from tinygen.inference.scoring import summed_loss


def bits_per_byte(checkpoint: Path, text: str, window: int) -> float:
    model = tinygen.load(checkpoint, "cpu")
    tokens = encode_in_memory(chunks_of([text]), model.tokenizer, model.kind)
    batches = scoring_batches(tokens, window, batch_size=max(1, 512 // window))
    nats = sum(summed_loss(model.decoder, batch) for batch in batches)
    return nats / math.log(2) / tokens.text_bytes


def main(source: Path, *settings: str) -> None:
    text = source.read_text("utf-8")
    cut = text.index("\n", int(0.9 * len(text)))
    config = processes.HERE.parent / "configs/finetune-gpt2.yaml"
    with tempfile.TemporaryDirectory() as name:
        (train := Path(name, "train.txt")).write_text(text[:cut], "utf-8")
        result, run = processes.tinygen(config, Path(name), f"data.source={train}", *settings)
        tokens = sum(row.tokens for row in run.metrics)
        print(f"{tokens:,} tokens in {result.seconds:.0f} s, in {run.config.train.precision}")
        models = (run.checkpoint_path(0), run.best or run.path)
        processes.print_heading("scored in windows of", "before", "after", "lower by")
        for window in (tinygen.load(run).decoder.spec.seq_len, run.config.model.seq_len):
            before, after = (bits_per_byte(model, text[cut:], window) for model in models)
            processes.print_row(
                window, f"{before:.3f}", f"{after:.3f}", f"{1 - after / before:.2%}"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
