"""The token loop: fill the cache from the contexts, then extend them one token at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tinygen.inference.sampling import ByToken
from tinygen.model import masks
from tinygen.model.decoder import Decoder

Choose = Callable[[ByToken], list[int]]


def decode(decoder: Decoder, prompts: Sequence[list[int]], choose: Choose) -> Iterator[list[int]]:
    """Yield each row's next token, for as long as the caller asks.

    A row that outgrows the context keeps its last half. The other rows keep everything, so each
    comes out as it would alone.
    """
    seq_len = decoder.shape.seq_len
    contexts = [list(prompt) for prompt in prompts]
    while True:
        for tokens in _decode_until_full(decoder, contexts, choose):
            for context, token in zip(contexts, tokens, strict=True):
                context.append(token)
            yield tokens
        contexts = [c[-(seq_len // 2) :] if len(c) > seq_len else c for c in contexts]


@torch.inference_mode()
def _decode_until_full(
    decoder: Decoder, contexts: list[list[int]], choose: Choose
) -> Iterator[list[int]]:
    ids, segments = _pad_left(contexts, decoder)
    cache = decoder.new_cache()
    for keys in range(ids.size(1), decoder.shape.seq_len + 1):
        logits = decoder(
            ids, None if segments is None else segments[:, :keys], cache, last_only=True
        )
        tokens = choose(logits[:, 0].cpu().double().numpy())
        yield tokens
        ids = torch.tensor(tokens, device=decoder.device)[:, None]  # (B, 1)


def _pad_left(contexts: list[list[int]], decoder: Decoder) -> tuple[Tensor, Tensor | None]:
    lengths = [len(context) for context in contexts]
    rows = [[0] * (max(lengths) - len(context)) + context for context in contexts]
    ids = torch.tensor(rows, device=decoder.device)  # (B, T)
    if min(lengths) == max(lengths):
        return ids, None
    return ids, masks.left_padding(lengths, decoder.shape.seq_len).to(decoder.device)
