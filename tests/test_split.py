import random

import pytest
from helpers import corpus_of, documents, prose

from tinygen.data import split
from tinygen.data.tokens import CHUNK_CHARS
from tinygen.errors import TinygenError


def write_books(folder, count, sentences):
    (folder / "books").mkdir()
    texts = [prose(sentences, seed) for seed in range(count)]
    for number, text in enumerate(texts):
        (folder / f"books/{number:03}.txt").write_text(text)
    return texts


def test_a_few_files_each_give_up_their_tail(folder):
    texts, corpus = write_books(folder, 3, 900), corpus_of("books")
    for text, head, tail in zip(texts, documents(corpus), documents(corpus, "val"), strict=True):
        assert head + tail == text
        assert len(tail) / len(text) == pytest.approx(0.1, abs=0.002)
        assert tail[0].isspace()


def test_of_many_files_some_are_held_out_whole(folder):
    texts, corpus = write_books(folder, 60, 10), corpus_of("books")
    assert sorted(documents(corpus) + documents(corpus, "val")) == sorted(texts)
    assert len(documents(corpus, "val")) in (6, 7)


@pytest.mark.parametrize("seed", range(100, 104))
def test_short_files_beside_a_long_one_give_only_their_share(folder, seed):
    short = write_books(folder, 30, 3)
    (folder / "books/long.txt").write_text(long := prose(3000, seed))
    *held_out, tail = documents(corpus_of("books"), "val")
    assert set(held_out) <= set(short)
    assert len(held_out) in (3, 4)
    assert len(tail) == pytest.approx(len(long) / 10, rel=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_files_of_unequal_size_do_not_overshoot_the_share(folder, seed):
    (folder / "books").mkdir()
    for number in range(60):
        sentences = 150 if number % 4 == 0 else 20
        (folder / f"books/{number}.txt").write_text(prose(sentences, 100 * seed + number))
    corpus = corpus_of("books")
    assert corpus.summary.val_bytes / corpus.text_bytes == pytest.approx(0.1, rel=0.11)


@pytest.mark.parametrize(("count", "format"), [(1, "text"), (30, "text"), (30, "lines")])
def test_the_held_out_part_is_capped(count, format, folder, monkeypatch):
    monkeypatch.setattr(split, "MAX_HELD_OUT_BYTES", 5000)
    write_books(folder, count, 6000 // count)
    assert corpus_of("books", data__format=format).summary.val_bytes == pytest.approx(5000, rel=0.3)


def test_duplicate_records_stay_on_one_side_in_any_order(folder):
    records = [f"name {number % 700}" for number in range(2000)]
    (folder / "a.txt").write_text("\n".join(records))
    (folder / "b.txt").write_text("\n".join(random.Random(0).sample(records, len(records))))
    a, b = (corpus_of(name, data__format="lines") for name in ("a.txt", "b.txt"))
    train, val = documents(a), documents(a, "val")
    assert sorted(train + val) == sorted(records)
    assert not set(train) & set(val)
    assert len(val) == pytest.approx(200, rel=0.3)
    assert sorted(documents(b, "val")) == sorted(val)


def test_validation_files_and_copies_are_left_out_of_training(folder, caplog):
    texts = write_books(folder, 3, 20)
    (folder / "books/copy of 0.txt").write_text(texts[0])
    (folder / "books/copy of 2.txt").write_bytes(texts[2].replace("\n", "\r\n").encode())
    corpus = corpus_of("books", data__val_source="books/002.txt")
    assert (documents(corpus), documents(corpus, "val")) == (texts[:2], texts[2:])
    assert "Left out 3 files" in caplog.text


def test_records_of_the_validation_file_are_left_out_of_training(folder, caplog):
    (folder / "a.txt").write_text("shared\n" + "a training record of some length\nshared\n")
    (folder / "v.txt").write_text("shared\nother\n")
    corpus = corpus_of("a.txt", data__val_source="v.txt", data__format="lines")
    assert documents(corpus) == ["a training record of some length"]
    assert "2 records" in caplog.text


def test_validating_on_the_training_file_is_refused(config):
    with pytest.raises(TinygenError, match=r"0 bytes.*data.val_source"):
        corpus_of(config, data__val_source="book.txt")


def test_a_lone_record_is_always_trained_on(folder):
    for seed in range(8):  # half of these hash to the held-out side
        (folder / "a.txt").write_text(record := prose(9, seed).replace("\n", " "))
        assert documents(corpus_of("a.txt", data__format="lines", data__val_fraction=0.5)) == [
            record
        ]


def test_a_long_tail_is_held_out_whole_and_never_trained_on(folder):
    (folder / "a.txt").write_text(text := prose(4000))
    corpus = corpus_of("a.txt", data__val_fraction=0.4)
    [train], [val] = documents(corpus), documents(corpus, "val")
    assert len(val) > 3 * CHUNK_CHARS
    assert train + val == text
