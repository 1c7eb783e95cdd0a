"""Loads and samples a GPT-2 of XL's full size, and reports the peak memory against its weights.

    python benchmarks/gpt2_xl.py

The weights are random, and laid out as in XL's own file: no key prefix, and with the mask entries.
It needs 8 GB of memory and 7 GB of disk.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

from huggingface_hub import hf_hub_download

SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_layer": 48, "n_head": 25, "n_embd": 1600}
PARAMETERS = 1_557_611_200
TOKENS = 32


def write_model(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    width, context = SIZES["n_embd"], SIZES["n_positions"]
    shapes = {"wte.weight": [SIZES["vocab_size"], width], "wpe.weight": [context, width]}
    modules = {"ln_f": [width]}
    masks = {}
    for block in (f"h.{layer}" for layer in range(SIZES["n_layer"])):
        modules |= {
            f"{block}.ln_1": [width],
            f"{block}.attn.c_attn": [width, 3 * width],
            f"{block}.attn.c_proj": [width, width],
            f"{block}.ln_2": [width],
            f"{block}.mlp.c_fc": [width, 4 * width],
            f"{block}.mlp.c_proj": [4 * width, width],
        }
        masks[f"{block}.attn.bias"] = torch.ones(1, 1, context, context).tril()
        masks[f"{block}.attn.masked_bias"] = torch.tensor(-1e4)
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {name: torch.randn(shape).mul_(0.02) for name, shape in shapes.items()}
    assert sum(weight.numel() for weight in weights.values()) == PARAMETERS
    save_file(weights | masks, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"} | SIZES))
    hf_hub_download("openai-community/gpt2", "tokenizer.json", local_dir=folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory starts from its parent's.
        with get_context("spawn").Pool(1) as pool:
            pool.apply(write_model, [Path(folder)])
        flags = ["--prompt=this is a", f"--max-tokens={TOKENS}", "--device=cpu", "--seed=0"]
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "tinygen", "sample", folder, *flags])
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("Sampling failed.")
    peak, weights = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), 4 * PARAMETERS
    print(f"Loaded and drew {TOKENS} tokens in {time.perf_counter() - started:.0f} s.")
    print(f"Peak {peak / 1e9:.2f} GB for {weights / 1e9:.2f} GB of weights: {peak / weights:.2f}x")


if __name__ == "__main__":
    main()
