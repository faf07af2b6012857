import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opquant import QuantizationError
from opquant.cli.texts import running_text, samples_of

TEXTS = ["A good film, really", '"No" is all I say', "größer; viel größer", "two\nlines", "It costs 1,000.", "not bad"]
ROWS = [[f"doc_{index}", text, index % 2] for index, text in enumerate(TEXTS)]
HEADER = ["id", "text", "label"]


@pytest.fixture
def file(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def written(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def json_lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SPELLINGS = {
    "plain.csv": written([HEADER, *ROWS]),
    "no header.csv": written(ROWS),
    "excel.CSV": "\ufeffsep=;\r\n" + written([HEADER, *ROWS], delimiter=";").replace("o\nl", "o\r\nl"),
    "decimal commas.csv": written([[text, "4,5"] for text in TEXTS], delimiter=";"),
    "quoted.tsv": written([HEADER, *ROWS], delimiter="\t"),
    "padded.csv": written([["Export", "", ""], [], *([*row, "", ""] for row in [HEADER, *ROWS]), ["", "", ""]]),
    "merged header.csv": written([["Details", "", "Values"], HEADER, *ROWS]),
    "joined.csv": written([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "pandas.csv": written([["", 0], *enumerate(TEXTS)]),
    "one column.csv": written([["text"], *zip(TEXTS)]),
    "survey.csv": written([["What did you think of the film?", "Stars"], *([text, 4] for text in TEXTS)]),
    "other names.csv": written([["Urteil", "Stimmung"], *zip(TEXTS, ["gut", "mies"] * 3, strict=True)]),
    "dates.csv": written([["when", "text"], *([f"{day} March 2024", text] for day, text in enumerate(TEXTS))]),
    "table.txt": written([HEADER, *ROWS]),
    "plain.jsonl": json_lines(RECORDS),
    "records.txt": json_lines(RECORDS),
    "strings.jsonl": json_lines(TEXTS),
    "nested.ndjson": json_lines({"doc": {"body": text}, "vector": [0.5, 1], "ok": True} for text in TEXTS),
    "array.json": json.dumps(RECORDS, indent=1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_table_gives_its_texts_however_it_was_saved(file, name):
    path = file(SPELLINGS[name], name)
    assert samples_of(path, (), False) == list(zip(TEXTS))
    assert running_text(path, ()) == "\n".join(TEXTS) + "\n"


def test_any_cell_survives_quoting(tmp_path):
    @given(st.lists(st.text('ab ,;|\t\n"\u2028', max_size=8), min_size=1, max_size=6), st.sampled_from(",;\t"))
    def check(middles, delimiter):
        texts = [f"x{middle}x" for middle in middles]
        rows = [["text", "label"], *([text, 1] for text in texts)]
        (tmp_path / "data.csv").write_bytes(written(rows, delimiter=delimiter).encode())
        assert samples_of(tmp_path / "data.csv", (), False) == list(zip(texts))

    check()


def test_stray_quotes_in_an_unquoted_tsv_are_text(file):
    texts = ['" so it begins', 'and ends "', '"whole"', "plain words"]
    path = file("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "data.tsv")
    assert samples_of(path, (), False) == list(zip(texts))


@pytest.mark.parametrize(
    ("asked", "pairs", "expected"),
    [
        ((), True, ("who is it", "it is me")),
        (("answer", "Question"), False, ("it is me", "who is it")),
        (("1", "3"), True, ("who is it", "it is me")),
        (("3",), False, ("it is me",)),
    ],
)
def test_columns_by_name_and_number(file, asked, pairs, expected):
    assert samples_of(file("question,score,answer\nwho is it,4.5,it is me\n"), asked, pairs) == [expected]


def test_lines_and_pairs_keep_their_first_line_and_their_punctuation(file):
    lines = ["text", "Well, yes", '"No", she said', "One, two, three"]
    assert samples_of(file("\n".join(lines), "data.txt"), (), False) == list(zip(lines))
    pairs = [("hello", "bonjour"), ('"Ten" past', "dix heures"), ("thank you", "merci bien")]
    assert samples_of(file("\n".join(map("\t".join, pairs)), "data.txt"), (), True) == pairs


def test_commas_in_sentences_and_numbers_make_no_columns(file):
    lines = ["A good, long film", "Bad, sad, long film", "What a day it was"]
    assert samples_of(file("\n".join(lines)), (), False) == list(zip(lines))
    lines = [f"It costs {thousands},000" for thousands in range(1, 5)]
    assert samples_of(file("\n".join(lines), "data.txt"), (), False) == list(zip(lines))


def test_running_text_stays_whole_and_columns_are_joined(file):
    code = "def f():\n\tif a:\n\t\treturn 1, 2\n\n\treturn 3\t# no, never\n"
    assert running_text(file(code, "code.txt"), ()) == code
    chat = {"messages": [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}]}
    assert running_text(file(json_lines([chat]), "chat.jsonl"), ()) == "Hi there\nHello\n"
    assert running_text(file("prompt,input,output\nAdd one,,Two\n"), ("1", "2", "3")) == "Add one\nTwo\n"


def test_a_cell_may_hold_a_document(file):
    limit = csv.field_size_limit()
    assert samples_of(file(f"text,label\n{'a ' * limit}a,1\n"), (), False) == [("a " * limit + "a",)]
    assert csv.field_size_limit() == limit


def test_rows_without_text_are_named(file, capsys):
    assert samples_of(file("text,label\n,1\nsome words,0\n"), (), False) == [("some words",)]
    assert "a text is missing: line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "asked", "message"),
    [
        ("a.csv", "title,body\nA b,C d\n", (), r"1 'title' \('A b'\), 2 'body' \('C d'\).*--column.*--pairs"),
        ("a.csv", "id,label\n1,0\n", (), "not clear which column"),
        ("a.csv", "text,text\na b,c d\n", ("text",), "more than one column 'text'"),
        ("a.csv", "text,label\na b,1\n", ("0",), "no column '0'"),
        ("a.csv", "text,label\na b,1\n", ("1", "1", "1"), "once, or twice"),
        ("a.csv", "text,label\na b,1\nwell, no,0\n", (), "Line 3 .* has 3 cells"),
        ("a.csv", 'text,label\na b,1\n"cut sh', (), "quotes .* line 3"),
        ("a.csv", "text,label\n", (), "no text below its header"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', (), "line 3 .* no valid JSON"),
        ("a.jsonl", "[" * 100_000, (), "no valid JSON"),
        ("a.xlsx", "PK", (), "export it as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(file, name, text, asked, message):
    with pytest.raises(QuantizationError, match=message):
        samples_of(file(text, name), asked, False)
