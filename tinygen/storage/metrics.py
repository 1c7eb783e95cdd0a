"""`metrics.jsonl`: one row for each step."""

import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from tinygen import files

Scores = dict[str, float | None]  # the val_* fields, which a row shares with a checkpoint


class Row(BaseModel):
    step: int
    loss: float
    lr: float
    tokens: int
    seconds: float
    val_loss: float | None = None
    val_bits_per_byte: float | None = None
    val_unknown_rate: float | None = None
    preview: str | None = None

    @property
    def scores(self) -> Scores:
        return {name: value for name, value in self if name.startswith("val_")}

    def line(self) -> str:
        return self.model_dump_json(exclude_none=True) + "\n"


class Metrics:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Row]:
        """The whole rows. A crash can tear the last."""
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            try:
                yield Row.model_validate_json(line)
            except ValueError:
                continue

    def append(self, row: Row, durable: bool) -> None:
        with self.path.open("ab") as file:
            file.write(row.line().encode())
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def replace_with(self, source: "Metrics", last_step: int) -> None:
        files.write_text(self.path, "".join(row.line() for row in source if row.step <= last_step))
