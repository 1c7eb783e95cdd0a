"""Models as other people save them."""

import json
from pathlib import Path

import tokenizers
import torch
from helpers import prose
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel


def gpt2_tokenizer():
    """Laid out as GPT-2's, with the separator last."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([prose(100)], vocab_size=299, show_progress=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizers.Tokenizer.from_str(tokenizer.to_str())


def save_gpt2(folder, dtype=torch.float32, shard="1GB", spread=0.2, **options):
    """A random GPT-2, saved by `transformers`. Returns it in fp32, rounded as the files are."""
    sizes = {"vocab_size": 300, "n_positions": 48, "n_embd": 24, "n_layer": 2, "n_head": 3}
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=299, eos_token_id=299, **sizes | options))
    for name, weight in model.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        torch.nn.init.normal_(weight, mean=float(is_gain), std=spread)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    gpt2_tokenizer().save(f"{folder}/tokenizer.json")
    return model.float().eval()


def edit_tensors(folder, edit):
    path = Path(folder) / "model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_bytes()) | changes))


def in_the_old_style(tensors, prefix=""):
    """With the causal mask among the weights, as the first GPT-2 files have it."""
    old = {prefix + name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    for attention in {name.removesuffix(".c_attn.bias") for name in old if "c_attn.bias" in name}:
        old[f"{attention}.bias"] = torch.ones(1, 1, 48, 48, dtype=torch.uint8).tril()
        old[f"{attention}.masked_bias"] = torch.tensor(-1e4)
    return old
