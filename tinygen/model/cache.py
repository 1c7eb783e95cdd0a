"""Keys and values already computed, so that each new token costs one position's work."""

from torch import Tensor


class LayerCache:
    """One layer's share. The caller owns a list of these; the decoder itself keeps no state."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add (B, H, T, D) keys and values, and return all (B, H, S, D) so far."""
        B, H, T, D = keys.shape
        if self.length == 0:
            self.keys = keys.new_empty(B, H, self.capacity, D)
            self.values = values.new_empty(B, H, self.capacity, D)
        start, self.length = self.length, self.length + T
        self.keys[:, :, start : self.length] = keys
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]
