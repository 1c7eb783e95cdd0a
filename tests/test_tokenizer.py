import json
from itertools import chain

import pytest
import tokenizers
from helpers import INPUTS, corpus_of, documents, prose
from hypothesis import assume, given
from hypothesis import strategies as st

from tinygen.config.schema import TokenizerConfig
from tinygen.data import tokenizer as tokenizer_module
from tinygen.data.kinds import TEXT
from tinygen.data.tokenizer import (
    TextStream,
    Tokenizer,
    read_backend,
    sample_evenly,
    train_tokenizer,
)
from tinygen.data.tokens import chunks_of
from tinygen.errors import TinygenError

SCRIPTS = (INPUTS / "scripts.txt").read_text("utf-8")
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "'s",
    "'",
    "a",
    "the",
    "7",
    ".",
    "，",
    "猫",
    "\xa0",
    "🙂",
]


def trained(kind, text, size=None):
    return train_tokenizer(TokenizerConfig(kind=kind, vocab_size=size), [text], TEXT)


@pytest.fixture(scope="module", params=["bpe", "char"])
def ascii_only(request):
    return trained(request.param, prose(100))


@pytest.fixture(scope="module")
def merges_everything():
    """It has learnt every pair that it may, so a cut in the wrong place shows."""
    pairs = [a + b + c for a in FRAGMENTS for b in FRAGMENTS for c in FRAGMENTS]
    return train_tokenizer(TokenizerConfig(vocab_size=5000), pairs * 2, TEXT)


@given(st.text() | st.sampled_from([SCRIPTS, "<|endoftext|>", "\0\r\ufeff\ufffd"]))
def test_any_text_round_trips(ascii_only, text):
    ids = ascii_only.encode(text)
    assert ascii_only.decode(ids) == text
    assert ascii_only.separator not in ids


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=30, max_size=200), st.integers(1, 50))
def test_chunked_encoding_equals_whole(merges_everything, fragments, block):
    # Every stretch of 64 characters needs one place to cut.
    text = "".join(piece + "a " * (i % 12 == 0) for i, piece in enumerate(fragments))
    blocks = (text[i : i + block] for i in range(0, len(text), block))
    chunks = [chunk.text for chunk in chunks_of(blocks, size=64)]
    assume(len(chunks) > 1)
    assert [*chain(*merges_everything.encode_batch(chunks))] == merges_everything.encode(text)


def test_text_without_spaces_is_cut_at_punctuation(merges_everything):
    text = "猫猫猫，猫猫." * 40
    chunks = [chunk.text for chunk in chunks_of([text], size=20)]
    assert [*chain(*merges_everything.encode_batch(chunks))] == merges_everything.encode(text)


def test_an_unbroken_run_is_cut_small_and_loses_nothing():
    chunks = list(chunks_of(["ACGT" * 250], size=64))
    assert "".join(chunk.text for chunk in chunks) == "ACGT" * 250
    assert max(len(chunk.text) for chunk in chunks) == 64
    assert [chunk.opens for chunk in chunks] == [True] + [False] * 15
    assert max(map(len, trained("bpe", "A" * 5000, size=400).vocab)) <= 256


@given(st.lists(st.integers(0, 256), max_size=40))
def test_streamed_equals_unstreamed_for_any_ids(ascii_only, ids):
    stream = TextStream(ascii_only)
    assert "".join(map(stream.add, ids)) + stream.flush() == ascii_only.decode(ids)


def test_char_gives_a_token_for_each_known_character_and_bytes_for_others():
    tokenizer = trained("char", SCRIPTS + prose(50))
    assert len(tokenizer.encode(SCRIPTS + "this is")) == len(SCRIPTS) + 7
    assert len(tokenizer.encode("ก")) == 3


def test_words_keep_lines_and_punctuation_and_name_the_unknown():
    text = "Well, it's late (very late).\nGood night!"
    tokenizer = trained("word", text + (INPUTS / "marker.txt").read_text())
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.unknown_words("Good morning, Zoë, morning") == ["morning", "Zoë"]
    assert sorted(tokenizer.vocab.values()) == list(range(tokenizer.vocab_size))
    assert not {tokenizer.unknown, tokenizer.separator} & {*tokenizer.encode("<unk><|endoftext|>")}
    assert not tokenizer.lossless


@pytest.mark.parametrize("name", ["poem.txt", "scripts.txt", "marker.txt"])
def test_a_files_tokens_decode_to_the_file(name, folder):
    text, corpus = (INPUTS / name).read_text("utf-8"), corpus_of(INPUTS / name)
    assert documents(corpus) == [text]
    (folder / "saved.json").write_text(corpus.tokenizer.to_json(), "utf-8")
    assert (
        Tokenizer(read_backend(folder / "saved.json")).encode(text)
        == corpus.train.ids[1:-1].tolist()
    )


def test_the_tokenizer_learns_nothing_from_held_out_text(folder):
    (folder / "a.txt").write_text(prose(200) + "zyzzyva " * 100)
    corpus = corpus_of("a.txt", tokenizer__vocab_size=2000)
    assert documents(corpus, "val")[0].count("zyzzyva") == 100
    assert "Ġheron" in corpus.tokenizer.vocab
    assert not [token for token in corpus.tokenizer.vocab if "zy" in token]


def test_the_sample_is_bounded_and_spread_over_the_corpus(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "SAMPLE_CHARS", 1000)
    sample = sample_evenly((f"{i:010}" for i in range(10_000)), 100_000)
    assert len(sample) == pytest.approx(100, abs=1)
    assert {int(text) // 1000 for text in sample} == set(range(10))


def test_tokenize_saves_a_tokenizer_that_another_corpus_can_use(cli, config, folder):
    shown = cli("tokenize", config, "--out", "t.json").out
    assert "vocabulary of 356" in shown
    assert "bytes per token" in shown
    assert "| a|" in shown
    assert "already exists" in cli("tokenize", config, "--out", "t.json", code=2).err
    reused = corpus_of(INPUTS / "scripts.txt", tokenizer__path="t.json")
    assert reused.tokenizer.vocab == Tokenizer(read_backend(folder / "t.json")).vocab
    assert documents(reused) == [SCRIPTS]


def test_tokenize_counts_the_text_as_read(cli):
    result = json.loads(cli("tokenize", INPUTS / "poem-bom-crlf.txt", "--json").out)
    poem = corpus_of(INPUTS / "poem.txt")
    assert (result["documents"], result["bytes"]) == (1, 136)
    assert result["tokens"] == len(poem.train.ids) - 2
    assert result["fingerprint"] == poem.summary.fingerprint
    assert result["fingerprint"] != corpus_of(INPUTS / "marker.txt").summary.fingerprint


def test_a_foreign_tokenizer_neither_truncates_nor_pads_the_corpus(config, folder):
    foreign = tokenizers.ByteLevelBPETokenizer()
    foreign.train_from_iterator([prose(50)], vocab_size=300, show_progress=False)
    foreign.enable_truncation(8)
    foreign.enable_padding(length=5000)
    foreign.save("t.json")
    corpus = corpus_of(config, tokenizer__path="t.json", data__val_fraction=0)
    assert documents(corpus) == [prose(600)]


@pytest.mark.parametrize(("path", "message"), [("book.txt", "not a tokenizer"), ("no", "no file")])
def test_a_wrong_tokenizer_path(config, path, message):
    with pytest.raises(TinygenError, match=message):
        corpus_of(config, tokenizer__path=path)


def test_merges_are_found_behind_a_subword_prefix(config):
    foreign = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {"a": 0, "##b": 1, "ab": 2}, [("a", "##b")], continuing_subword_prefix="##"
        )
    )
    foreign.save("t.json")
    assert corpus_of(config, tokenizer__path="t.json").tokenizer.merges == {2: (0, 1)}


def test_keys_that_contradict_a_ready_tokenizer_are_refused(cli, config):
    cli("tokenize", config, "--out=t.json")
    flags = ("--set=tokenizer.path=t.json", "--set=tokenizer.kind=word")
    assert "it has bpe, and you gave word" in cli("train", config, *flags, code=2).err


def test_a_tokenizer_that_knows_no_word_of_the_corpus_is_refused(cli, config):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "zebra": 1}, "?")).save("t.json")
    assert "knows no word" in cli("train", config, "--set=tokenizer.path=t.json", code=2).err
