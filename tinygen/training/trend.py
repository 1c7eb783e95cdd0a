"""Notices when a run has begun to overfit."""

import logging
import math
from collections.abc import Iterable

from tinygen.storage.metrics import Row

log = logging.getLogger(__name__)

WORSENING_VALIDATIONS = 2


class Trend:
    """Follows the validation loss, and speaks once when it has risen twice past its best."""

    def __init__(self, history: Iterable[Row]) -> None:
        self.best_step, self.best, self.worst_since, self.rises = 0, math.inf, math.inf, 0
        for row in history:
            self._add(row)

    def follow(self, row: Row) -> None:
        if self._add(row) and self.rises == WORSENING_VALIDATIONS:
            log.warning(
                "Validation keeps getting worse: the model may be memorising its corpus. The best "
                f"checkpoint, step {self.best_step:,}, is kept. More text would help most."
            )

    def _add(self, row: Row) -> bool:
        """Whether it is a new high since the best."""
        if row.val_loss is None:
            return False
        if row.val_loss < self.best:
            self.best_step, self.best, self.worst_since = row.step, row.val_loss, row.val_loss
            self.rises = 0
        is_rise = row.val_loss > self.worst_since
        if is_rise:
            self.worst_since, self.rises = row.val_loss, self.rises + 1
        return is_rise
