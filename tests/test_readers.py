import gzip
import json
import random
import re

import pytest
from helpers import INPUTS, corpus_of, documents

from tinygen.data.readers import text as text_files
from tinygen.errors import TinygenError

FIVE = ["Pale ale, dry hopped", "A stout with\ntwo lines", 'She said "one more"', "NA", "007"]
CSV = (INPUTS / "records.csv").read_text()
LONG = "a record that is long enough to train on"


def read(name, content, folder, **settings):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return documents(corpus_of(name, data__val_fraction=0, **settings))


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("poem-bom-crlf.txt", "utf-8"), ("poem-cp1252.txt", "cp1252"), ("poem-utf16.txt", "utf-16")],
)
def test_a_poem_is_the_same_however_it_was_saved(name, encoding):
    clean, saved = corpus_of(INPUTS / "poem.txt"), corpus_of(INPUTS / name, data__encoding=encoding)
    assert saved.train.ids.tolist() == clean.train.ids.tolist()
    assert saved.summary.fingerprint == clean.summary.fingerprint


@pytest.mark.parametrize("name", ["poem-cp1252.txt", "poem-utf16.txt"])
def test_a_wrong_encoding_names_the_file_and_the_key_even_in_a_folder(name, folder):
    (folder / "poems").mkdir()
    (folder / "poems" / name).write_bytes((INPUTS / name).read_bytes())
    for source in (INPUTS / name, "poems"):
        with pytest.raises(TinygenError, match=f"{name}.*data.encoding"):
            corpus_of(source)


def test_a_bad_byte_is_located(folder):
    with pytest.raises(TinygenError, match="at byte 700,000"):
        read("a.txt", b"a" * 700_000 + b"\xe9 and more", folder)


@pytest.mark.parametrize(("name", "found"), [("eleven-bytes.txt", 11), ("empty.txt", 0)])
def test_too_little_text(cli, folder, name, found):
    message = cli("train", INPUTS / name, code=1).err
    assert f"Found {found} bytes" in message
    assert "at least 32 bytes" in message
    assert "data.source" in message
    assert not (folder / "checkpoints").exists()


@pytest.mark.parametrize(
    "name", ["records.csv", "records.jsonl", "records-excel.csv", "records-titled.csv"]
)
def test_the_same_five_records(name):
    corpus = corpus_of(INPUTS / name)
    assert documents(corpus) == FIVE
    assert corpus.summary.fingerprint == corpus_of(INPUTS / "records.csv").summary.fingerprint


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tabs.tsv", 'id\ttext\n1\tPale ale, dry hopped\n2\t"A stout with\ntwo lines"\n'
         '3\tShe said "one more"\n4\tNA\n5\t007'),
        ("spaced.csv", CSV.replace("id,", "id, ").replace(',"', ', "').replace(",NA", ", NA")),
        ("pipes.csv", CSV.replace("id,", "id|").replace(',"', '|"').replace(",N", "|N")
         .replace(",0", "|0")),
        ("hint.csv", "sep=,\n" + CSV),
        ("old-mac.csv", CSV.replace("\n", "\r")),
        ("blank.csv", "\n,\n" + CSV + "\n,\n6,\n7,  \n"),
        ("lone.csv", 'note\nPale ale, dry hopped\n"A stout with\ntwo lines"\n'
         '"She said ""one more"""\nNA\n007\n'),
        ("UPPER.CSV.GZ", gzip.compress(CSV.encode())),
        ("strings.jsonl", "".join(json.dumps(r) + "\n\n" for r in FIVE)),
        ("lone.ndjson", "".join(json.dumps({"note": r}) + "\n" for r in FIVE) + "{}\n"),
        ("case.jsonl", "".join(
            json.dumps({"id": 1, "Text ": r and r.replace("\n", "\r\n")}) + "\n"
            for r in [*FIVE, None]
        )),
    ],
    ids=lambda value: value if len(value) < 15 else "",
)  # fmt: skip
def test_tables_as_people_save_them(name, content, folder):
    assert read(name, content, folder) == FIVE


def test_a_tab_separated_cell_may_open_with_dialogue(folder):
    cells = [LONG, '"Hello," said he.', "after"]
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{c}\n" for c in cells), folder) == cells


def test_utf16_is_not_misread_as_a_single_byte_encoding():
    with pytest.raises(TinygenError, match="utf-16"):
        corpus_of(INPUTS / "poem-utf16.txt", data__encoding="cp1252")


def test_empty_rows_are_counted(folder, caplog):
    assert read("a.txt", f"{LONG}\n\n  \n b\n", folder, data__format="lines") == [LONG, " b"]
    assert "Skipped 2 empty rows" in caplog.text


def test_json_numbers_stay_as_written(folder):
    assert read("a.jsonl", f'"{LONG}"\n{{"text": 1.50}}', folder) == [LONG, "1.50"]


def test_a_field_of_several_megabytes(folder):
    field = 'a "long", line\n' * 200_000
    assert read("a.csv", 'id,text\n1,"' + field.replace('"', '""') + '"\n', folder) == [field]


def test_another_field_can_be_chosen(folder):
    assert read("a.csv", f"Title;text\n{LONG};x\n", folder, data__field="title") == [LONG]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,x\n", "no field 'text'; found 'id', 'body'.*data.field"),
        ("a.csv", "id,kind\n1,text\n2,image\n", "no field 'text'; found 'id', 'kind'"),
        ("a.csv", "text,text\na,b\n", "2 fields are called 'text'"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,stray, comma\n', "a.csv, line 4: .*3 fields"),
        ("a.csv", "id,text\n1,a\n2\n", "a.csv, line 3: .*1 field "),
        ("a.csv", 'id,text\n1,a\n2,"never closed\n3,c\n', "a.csv, line 3: broken row"),
        ("a.csv", "My notes\n\nid,body\n1,x\n", "line 3 looks like the header.*'My notes'"),
        ("a.csv", "My notes\ntext\nx\n", "line 2 looks like the header.*'My notes'"),
        ("a.jsonl", (INPUTS / "records-broken.jsonl").read_text(), "a.jsonl, line 2: not valid"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"title": "b"}\n{"title": "c"}',
            "line 2: this row has no 'text'",
        ),
        ("a.jsonl", '{"a": 1, "b": 2}', "there is no field 'text'; found 'a', 'b'"),
        ("a.jsonl", '{"text": {"a": "b"}}', "line 1: 'text' holds .*not text.*'text.a'"),
        ("a.jsonl", "[" * 100_000, "line 1: .*nested too deeply"),
        ("a.txt", b"%PDF-1.7\n" + b"x" * 100, "is a PDF.*pdftotext"),
        ("a.txt", b"\x7fELF\0\0\0" * 20, "is binary"),
        ("a.rtf", b"{\\rtf1 hello}", "rich text.*plain text"),
        ("a.txt.gz", gzip.compress(bytes(range(32, 127)) * 999, mtime=0)[:-20], "damaged gzip"),
        ("a.txt.gz", b"not compressed at all", "damaged gzip"),
    ],
    ids=lambda value: repr(value[:25]),
)
def test_broken_files_say_where_and_what(name, content, message, folder):
    with pytest.raises(TinygenError, match=message):
        read(name, content, folder)


def test_a_stray_nul_does_not_make_text_binary(folder):
    assert read("a.txt", f"{LONG}\0 and on", folder) == [f"{LONG}\0 and on"]
    with pytest.raises(TinygenError, match="is binary"):
        read("b.txt", random.Random(0).randbytes(4000), folder)


def test_a_record_past_the_limit_is_refused_but_running_text_has_none(folder, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARS", 100)
    text = "short\n" + "x" * 101
    with pytest.raises(TinygenError, match=r"line 2: .*100 characters.*data.format: text"):
        read("a.txt", text, folder, data__format="lines")
    assert read("a.txt", text, folder) == [text]


@pytest.mark.parametrize(
    ("line", "hints"),
    [
        ("name{}\n", ["lines"]),
        ("{},a cell,another\n", ["csv"]),
        ('{{"body": "{}"}}\n', ["json"]),
        ("    a verse, number {}\nand its answer,\n\n", []),
    ],
)
def test_records_read_as_running_text_get_a_hint(line, hints, folder, caplog):
    read("a.txt", "".join(map(line.format, range(50))), folder)
    assert re.findall(r"--set data.format=(\w+)", caplog.text) == hints
