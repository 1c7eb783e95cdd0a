"""A fine-tuning run's first checkpoint: the pretrained model itself, with its score.

With it, the run needs nothing outside itself, and the user can see what fine-tuning gained.
"""

import logging
import time

from tinygen.planning.plan import Plan
from tinygen.planning.pretrained import Pretrained
from tinygen.storage import hugging_face
from tinygen.storage.checkpoint import Checkpoint
from tinygen.storage.run import Run
from tinygen.storage.weights import read_decoder
from tinygen.training.validation import held_out_scores
from tinygen.training.world import World

log = logging.getLogger(__name__)


class StepZero:
    def __init__(self, plan: Plan, pretrained: Pretrained) -> None:
        self.decoder = read_decoder(pretrained.folder).to(plan.recipe.device).eval()
        if plan.corpus.val:
            log.info("Scoring the pretrained model on the held-out text.")
        started = time.monotonic()
        self.scores = held_out_scores(self.decoder, plan.corpus, World())
        self.seconds = time.monotonic() - started

    def save(self, run: Run, plan: Plan) -> None:
        model = hugging_face.model_files(self.decoder, plan.corpus.tokenizer, plan.sample_rules)
        Checkpoint.write(run.checkpoint_path(0), plan.manifest(0, 0, self.scores), model)
