"""A fine-tuning run's first checkpoint: the pretrained model itself, with its score.

With it, the run needs nothing outside itself, and the user can see what fine-tuning gained.
"""

import logging
import time

from tinygen.inference.scoring import score_of, total_nats
from tinygen.planning.plan import Plan
from tinygen.planning.pretrained import Pretrained
from tinygen.storage import hugging_face
from tinygen.storage.checkpoint import Checkpoint
from tinygen.storage.run import Run
from tinygen.storage.weights import read_decoder

log = logging.getLogger(__name__)


class StepZero:
    def __init__(self, plan: Plan, pretrained: Pretrained) -> None:
        self.decoder = read_decoder(pretrained.folder).to(plan.recipe.device).eval()
        self.score, started = None, time.monotonic()
        if val := plan.corpus.val:
            log.info("Scoring the pretrained model on the held-out text.")
            self.score = score_of(total_nats(self.decoder, val), val, plan.corpus.tokenizer)
        self.seconds = time.monotonic() - started

    def save(self, run: Run, plan: Plan) -> None:
        model = hugging_face.model_files(self.decoder, plan.corpus.tokenizer, plan.sample_rules)
        Checkpoint.write(run.checkpoint_path(0), plan.manifest(0, 0, self.score), model)
