"""The numbers that define a decoder, and what they cost."""

from dataclasses import dataclass

from tinygen.config.schema import Arch

NORM_EPSILON = 1e-5
MLP_RATIO: dict[Arch, int] = {"modern": 2, "gpt2": 4}


@dataclass(frozen=True)
class Shape:
    arch: Arch
    vocab_size: int
    seq_len: int
    layers: int
    heads: int
    width: int
    mlp_width: int
    rotary_base: float = 10_000.0  # the slowest rotation takes about this many tokens a radian

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def parameters(self) -> int:
        if self.arch == "modern":
            vectors = self.layers * 2 * (self.width + self.head_size) + self.width
        else:  # biases, norms and learnt positions
            vectors = self.layers * (9 * self.width + self.mlp_width)
            vectors += (2 + self.seq_len) * self.width
        return self.matrix_parameters + vectors

    @property
    def flops_per_token(self) -> int:
        """For training: one pass forward and two passes' worth backward."""
        return 6 * (self.matrix_parameters + self.layers * self.seq_len * self.width)

    @property
    def matrix_parameters(self) -> int:
        mlp_matrices = 3 if self.arch == "modern" else 2
        block = 4 * self.width**2 + mlp_matrices * self.width * self.mlp_width
        return self.layers * block + self.vocab_size * self.width
