"""The training recipe: optimizers, the schedule, the start, and what varies a batch."""

import numpy as np
import pytest
import torch
from helpers import corpus_of, prose, random_decoder, resolved, same_bits, trainer_of
from torch.nn import functional as F

import tinygen
from tinygen.data.batches import PADDING, BpeDropout, TrainingBatches
from tinygen.model import init
from tinygen.model.decoder import Decoder
from tinygen.training.optimizer import AdamW, Muon, Optimizer, Schedule, orthogonalise


@pytest.mark.parametrize("warmup", [0, 3, 10, 50])
def test_the_rate_is_positive_at_every_step(warmup):
    factors = [Schedule(20, 30, warmup).factor(step) for step in range(20, 30)]
    assert all(0 < factor <= 1 for factor in factors)
    if warmup == 3:
        assert factors == pytest.approx([1 / 3, 2 / 3, 1, *(n / 7 for n in range(7, 0, -1))])


def test_adamw_matches_torchs(config):
    settings = resolved(config, train__optimizer="adamw", train__lr=0.01, train__weight_decay=0.3)
    ours, theirs = random_decoder("gpt2"), random_decoder("gpt2")
    optimizer = Optimizer(ours, settings)
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim == 2)} for p in theirs.parameters()]
    reference = torch.optim.AdamW(groups, lr=0.005, betas=(0.9, 0.95), eps=1e-10)
    for step in range(1, 6):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step(step, lr_factor=0.5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_muon_steps_along_orthogonalised_nesterov_momentum():
    weight = torch.nn.Parameter(torch.zeros(32, 8))
    muon, momentum, expected = Muon({"w": weight}, {}, torch.float32), 0, 0
    for gradient in torch.randn(4, 32, 8, generator=torch.Generator().manual_seed(0)):
        weight.grad = gradient.clone()
        with torch.no_grad():
            muon.step(lr=0.1)
        momentum = 0.85 * momentum + gradient
        squares = (gradient + 0.85 * momentum).view(4, 8, 8)
        expected -= 0.1 * orthogonalise(squares).view(32, 8)
    torch.testing.assert_close(weight.data, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(3, 16, 48), (3, 48, 16)])
def test_muon_keeps_directions_and_evens_out_their_sizes(size):
    matrices = torch.randn(size, generator=torch.Generator().manual_seed(0)) * 1e-4
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    in_that_basis = u.mT @ orthogonalise(matrices) @ vh.mT
    assert (in_that_basis - torch.eye(16)).abs().max() < 0.35
    assert torch.equal(orthogonalise(torch.zeros(size)), torch.zeros(size))


def test_each_row_of_an_embedding_steps_equally_far_along_its_own_gradient():
    weight = torch.nn.Parameter(torch.zeros(2, 2))
    weight.grad = torch.tensor([[1.0, 7.0], [-1e-3, 1e-3]])
    with torch.no_grad():
        AdamW({"w": weight}, (0.6, 0.99), by_rows=True).step(lr=0.1, step=1)
    torch.testing.assert_close(weight.data, torch.tensor([[-0.02, -0.14], [0.1, -0.1]]))


def started_embedding(corpus, width=16):
    noise = torch.Generator().manual_seed(0)
    embedding = 0.05 * torch.randn(corpus.tokenizer.vocab_size, width, generator=noise)
    init.start_from_bigrams(embedding, corpus.train.ids)
    return embedding


@pytest.mark.parametrize("limits", [{}, {"MAX_PAIRS": 3000, "MAX_TOKENS": 30, "MAX_CONTEXTS": 25}])
def test_words_that_fit_the_same_places_start_close(config, limits, monkeypatch):
    for name, limit in limits.items():
        monkeypatch.setattr(init, name, limit)
    corpus = corpus_of(config, tokenizer__kind="word")
    embedding = started_embedding(corpus)
    words = corpus.tokenizer.encode("heron kettle badger watches follows paints")
    unit = F.normalize(embedding[words])
    alike = (unit @ unit.T).view(2, 3, 2, 3).mean(dim=(1, 3))  # nouns and verbs
    assert alike.diagonal().min() > 0.55  # a third, if they were random
    assert alike[0, 1] < 0.1
    assert embedding.std().item() == pytest.approx(0.05, rel=0.4)


@pytest.mark.parametrize("text", ["a" * 99, "ab" * 99, "abcdefgh" * 99, prose(50)], ids=len)
def test_the_start_is_steady_however_symmetric_the_text(folder, text, monkeypatch):
    (folder / "a.txt").write_text(text)
    corpus = corpus_of("a.txt", tokenizer__kind="char")
    first = started_embedding(corpus, width=64)
    monkeypatch.setattr(init, "PRIOR_COUNT", 0.5 + 1e-7)
    torch.testing.assert_close(started_embedding(corpus, width=64), first, atol=1e-4, rtol=0)


def test_training_starts_from_the_bigrams(config):
    trainer = trainer_of(config)
    expected = Decoder(trainer.decoder.spec)
    init.draw_weights(expected, seed=0)
    init.start_from_bigrams(expected.embedding.weight, trainer.corpus.train.ids)
    assert torch.equal(trainer.decoder.embedding.weight, expected.embedding.weight)


@pytest.mark.parametrize("rate", [0, 0.3, 1])
@pytest.mark.parametrize("format", ["text", "lines"])
def test_bpe_dropout_respells_a_row_and_keeps_its_text_and_its_records(config, format, rate):
    corpus = corpus_of(config, data__format=format)
    tokenizer, before = corpus.tokenizer, TrainingBatches(corpus.train, 32, 40, seed=0)[0]
    after = BpeDropout(tokenizer, seed=0)(before, step=3, probability=rate)
    assert (after.inputs[:, 0] == before.inputs[:, 0]).all()
    counted = after.loss_mask
    for row in range(40):
        old, new = (
            tokenizer.decode(b.targets[row, b.loss_mask[row]].tolist()) for b in (before, after)
        )
        assert old.startswith(new)
        assert len(new) > len(old) / 4
    assert np.array_equal(after.targets, before.targets) == (rate == 0)
    if format == "lines":
        assert ((after.segments == PADDING) == ~counted).all()
        opens = after.segments[:, 1:] != after.segments[:, :-1]
        assert (opens == (after.inputs[:, 1:] == tokenizer.separator))[counted[:, 1:]].all()


def test_bpe_dropout_splits_its_share_and_afresh_at_each_step(config):
    corpus = corpus_of(config)
    batch, respell = TrainingBatches(corpus.train, 2, 5000, 0)[0], BpeDropout(corpus.tokenizer, 0)
    first, second = (respell(batch, step, 0.3).targets[:, 0] for step in (0, 1))
    is_merged = np.isin(batch.targets[:, 0], list(corpus.tokenizer.merges))
    assert (first != batch.targets[:, 0])[is_merged].mean() == pytest.approx(0.3, abs=0.03)
    assert (first != second).any()


def test_bpe_dropout_leaves_words_alone(config):
    words = {"tokenizer.kind": "word"}
    runs = [tinygen.train(config, words | {"train.bpe_dropout": rate}) for rate in (0, 1)]
    assert same_bits(runs[0].latest, runs[1].latest)


@pytest.mark.parametrize(("seq_len", "short"), [(32, 8), (30, 15), (31, 31)])
def test_short_windows_come_early_and_between_whole_rows(config, seq_len, short):
    trainer, lengths = trainer_of(config, model__seq_len=seq_len, train__short_window_steps=6), []
    trainer.decoder.embedding.register_forward_hook(
        lambda _, ids, __: lengths.append(ids[0].size(1))
    )
    for _ in range(8):
        trainer.step()
    assert lengths == [seq_len, short, short, short, seq_len, short, seq_len, seq_len]


@pytest.mark.parametrize("key", ["train.short_window_steps", "train.bpe_dropout"])
def test_it_changes_the_run_and_resumes_exactly(config, key):
    settings = {key: 15 if "steps" in key else 0.3}
    unbroken = tinygen.train(config, settings)
    assert not same_bits(unbroken.latest, tinygen.train(config).latest)
    resumed = tinygen.resume(tinygen.train(config, settings, stop_at=6))
    assert same_bits(resumed.latest, unbroken.latest)


def test_bpe_dropout_fades_with_the_learning_rate(config):
    wide = {"model__seq_len": 2, "train__batch_size": 4000, "train__warmup_steps": 0}
    trainer, shares = trainer_of(config, **wide, train__bpe_dropout=0.4, train__steps=4), []
    for step in range(4):
        trainer.step()
        whole = trainer.batches[step].targets[:, 0]
        is_merged = np.isin(whole, list(trainer.corpus.tokenizer.merges))
        shares.append((trainer.batch.targets[:, 0] != whole)[is_merged].mean())
    assert shares == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=0.03)


def test_muon_gives_grouped_keys_and_values_a_full_step_each(config):
    decoder = random_decoder("modern", kv_heads=2)
    qkv, optimizer = decoder.blocks[0].attention.qkv.weight, Optimizer(decoder, resolved(config))
    qkv.grad = torch.randn(64, 32) * torch.tensor([1.0] * 48 + [1e-3] * 16)[:, None]
    before = qkv.detach().clone()
    optimizer.config = optimizer.config.model_copy(update={"weight_decay": 0})
    optimizer.step(1, lr_factor=1)  # no other weight has a gradient
    _, keys, values = (qkv.detach() - before).split([32, 16, 16])
    assert values.norm().item() == pytest.approx(keys.norm().item(), rel=0.2)
