"""Tables as people save them give the clean file's rows, or a message that names the line."""

import csv
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import cotan
import pytest

COLUMNS = ["review", "topic", "price"]
ROWS = [["Late, and wet", "delivery", 1234.5], ['Café "Ünï"\nagain', "food", -0.25], ["a; b", "other", 3.0]]
CLEAN = 'review,topic,price\n"Late, and wet",delivery,1234.5\n"Café ""Ünï""\nagain",food,-0.25\na; b,other,3\n'
GERMAN = 'review;topic;price\nLate, and wet;delivery;1.234,5\n"Café ""Ünï""\nagain";food;-0,25\n"a; b";other;3\n'
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def load(tmp_path):
    def load(contents, name="t.csv", **options):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return cotan.load_table(tmp_path / name, **options)

    return load


def rows_of(table):
    return [table.row(index) for index in range(len(table))]


def numbers_of(table, name):
    column = table.column(name)
    return [table.number(row[column], index, column) for index, row in enumerate(rows_of(table))]


def written(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


SAVED = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": GERMAN,
    "tabs": written([COLUMNS, *ROWS], delimiter="\t"),
    "bars": written([COLUMNS, *ROWS], delimiter="|"),
    "all quoted": written([COLUMNS, *ROWS], quoting=csv.QUOTE_ALL),
    "stated separator": "sep=;\n" + GERMAN,
    "title": "Reviews,,\n,,\n" + CLEAN,
    "title that is a column's name": "Review\n\n" + GERMAN,
    "comments": "# Exported: today\n# Source: a, b, c\n" + CLEAN + "# end\n",
    "empty rows": CLEAN.replace("a; b", "\n  \n,,\na; b") + ",,\n\n",
    "empty columns": written([["", *row[:2], "", row[2], ""] for row in [COLUMNS, *ROWS]]),
    "separator after each row": HEADER + "\n" + written([[*row, ""] for row in ROWS]),
    "spaces and case": " Review , TOPIC,Pri_ce \n" + BODY.replace(",food,", ", food , "),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("-0.25", "\u22122.5E-01"),
    "spaced thousands": GERMAN.replace("1.234", "1\u00a0234"),
    "totals": CLEAN + "Total,,1237.25\n",
    "totals and notes": GERMAN + "\nSumme:;;1.237,25\nPrices in euros;;\nSource: us\n",
    "notes": CLEAN + "\nSource: a survey,,\n",
    "header again": CLEAN.replace("a; b", "\ufeff" + HEADER + "\na; b"),
}


@pytest.mark.parametrize("expected", [[], ["review", "topic"]])
@pytest.mark.parametrize("name", SAVED)
def test_a_sheet_gives_the_clean_rows(load, name, expected):
    table = load(SAVED[name], "t.CSV", expected=expected)
    assert [table.column(column) for column in COLUMNS] == [0, 1, 2] and len(table.columns) == 3
    assert [row[:2] for row in rows_of(table)] == [row[:2] for row in ROWS]
    assert numbers_of(table, "price") == [row[2] for row in ROWS]
    assert bool(table.remarks) == name.startswith(("title", "comments", "totals", "notes", "header again"))


def test_the_expected_names_find_the_header_below_a_full_row(load):
    table = load("Details,More,Values\n" + CLEAN, expected=["topic"])
    assert table.columns == COLUMNS and table.place(2).endswith("t.csv, line 6")


def test_a_label_is_not_taken_for_a_header(load):
    assert load("text,kind\na,spam\nb,ham\nc,spam\n", expected=["spam"]).columns == ["text", "kind"]


def test_a_single_column_keeps_its_commas(load):
    assert rows_of(load('text\nwet, late\n"a\nb"\nx;y\nfine\n')) == [["wet, late"], ["a\nb"], ["x;y"], ["fine"]]


def test_numbers_are_names_if_they_count_from_zero_or_stand_beside_an_expected_one(load):
    assert load("0,1,y\n5,6,7\n").columns == ["0", "1", "y"]
    assert load("400.5,401,y\n5,6,7\n", expected="y").columns == ["400.5", "401", "y"]


def test_an_index_is_a_column_without_a_name(load):
    assert load(",text\n0,a\n1,b\n").columns == ["", "text"]


def test_unlabelled_rows_after_a_gap_are_no_notes_to_one_who_needs_only_their_text(load):
    assert len(load("text,label\na,x\n\nb,\n", expected=["text"])) == 2


def test_a_quote_amid_a_cell_is_text(load):
    assert rows_of(load('a,b\n5" nails,"x\ny"\n')) == [['5" nails', "x\ny"]]


@pytest.mark.parametrize("before", [0, 200])
def test_tsv_need_not_quote(load, before):
    rows = [["plain", "x"]] * before + [['"Great" film', "x"], ['"open', "y"], ["last, really", "z"]]
    assert rows_of(load("".join("\t".join(row) + "\n" for row in [["a", "b"], *rows]), "t.tsv")) == rows


def test_excels_unicode_text_is_a_sheet(load):
    table = load(SAVED["tabs"].encode("utf-16"), "t.txt", encoding="utf-16", expected=["review"])
    assert table.columns == COLUMNS


def test_random_cells_come_back(load):
    rng = random.Random(0)
    rows = [["x" + "".join(rng.choices('a,;\t"\n é', k=rng.randrange(9))) + "x" for _ in "abc"] for _ in range(300)]
    for separator in ",;\t":
        assert rows_of(load(written([COLUMNS, *rows], delimiter=separator))) == rows


COUNTED = "x,y\n" + "".join(f"{n},{2 * n}\n" for n in range(12))
REFUSED = [
    ("t.csv", "", "it is empty"),
    ("t.csv", "5.1,3,setosa\n4.9,3,setosa\n", 'line 1: "5.1" is a number, where the columns'),
    ("t.csv", HEADER, "a header, but no rows"),
    ("t.csv", CLEAN + "wet, cold,food,1\n", 'line 6: the row that starts with "wet" has 4 cells'),
    ("t.csv", "a,b,c\n1,x,\n2,y,\nwet, cold,z,\n", "line 4: .* has 4 cells"),
    ("t.csv", CLEAN + "cut short", "line 6: .* has 1 cell,"),
    ("t.csv", CLEAN + '"open,food,1\nb,food,2\n', "line 6: a quote opens a cell, and is never closed"),
    ("t.csv", CLEAN + '"Great" food,food,1\n"b",food,2\n', "line 6: a cell opens with a quote"),
    ("t.csv", CLEAN + "Total,,7\n", 'line 6: the last row says "Total", but is not the sum'),
    ("t.csv", COUNTED + "66,132\n", "line 14: the last row is the sum"),
    ("t.csv", CLEAN.replace("\n", "\r").encode("cp1252"), "line 3: the byte 0xE9 is not UTF-8.*--encoding"),
    ("t.csv", CLEAN.encode("utf-16"), "line 1: the byte 0xFF is not UTF-8.*--encoding"),
    ("t.csv", CLEAN.encode("utf-16-le"), "line 1: a NUL byte.*--encoding"),
    ("t.csv", b"PK\3\4\0\0", "but a zip archive"),
    ("t.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ("t.csv", "a" + "," * 70_000, "limit of 65536"),
    ("t.xlsx", CLEAN, "a table is a .csv"),
    ("t.jsonl", '{"a": 1}\n\n{"a": 1,}\n', "line 3: it is not valid JSON"),
    ("t.jsonl", '{"a": 1} {"a": 2}\n', "line 1: it is not valid JSON"),
    ("t.jsonl", '{"a": 1, "a": 2}\n', 'line 1: it has "a" twice'),
    ("t.json", '[\n {"a": 1}\n]\n', "line 1: .*jq -c"),
    ("t.jsonl", '{"a": ' + "[" * 100_000, "line 1: .*nest past the limit"),
]


@pytest.mark.parametrize(("name", "contents", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_fault_is_named(load, name, contents, message):
    with pytest.raises(cotan.Error, match=message):
        load(contents, name)


def test_a_column_is_named_or_refused(load):
    table = load("Text,text,Stars\na,b,1\n")
    assert [table.find(name) for name in ("Text", "text", "stars", "other")] == [0, 1, 2, None]
    with pytest.raises(cotan.Error, match="rename one of them"):
        table.find("TEXT")
    with pytest.raises(cotan.Error, match='no column "Star" in its header, line 1; did you mean "Stars"'):
        table.column("Star")


@pytest.mark.parametrize(
    ("contents", "result"),
    [
        ("x,y\n1.234,1\n", 1.234),
        ("x;y\n1.234;0.5\n", 1.234),
        ("x;y\n1.234;0,5\n", 1234),
        ("x;y\n1,234;1\n0,5;1\n", 1.234),
        ('x,y\n"1,234",0.5\n', 1234),
        ("x;y\n1'234;1\n", 1234),
        ("x;y\n1.234;1\n", r'line 2: the column "x" has "1.234", which could be 1.234 or 1234; write 1.2340'),
        ('x,y\n"1,234",1\n', "could be 1.234 or 1234"),
        ('x,y\n1.234,"1,2"\n', "could be 1.234 or 1234"),
        ("x;y\n1.234;1\n0.5;1\n0,5;1\n", "could be 1.234 or 1234"),
        ("x,y\n,1\n", 'line 2: the column "x" is empty'),
        *(
            (f"x;y\n{cell};1\n", "not a plain number")
            for cell in ["nan", "inf", "1e999", "(5)", "5%", "1,23,4", "0x10", "-"]
        ),
    ],
)
def test_a_number_is_read_by_the_files_decimal_mark_or_not_at_all(load, contents, result):
    if isinstance(result, str):
        with pytest.raises(cotan.Error, match=result):
            numbers_of(load(contents), "x")
    else:
        assert numbers_of(load(contents), "x")[0] == result


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16be", "gb18030"])
def test_characters_and_line_ends_may_straddle_blocks(load, encoding):
    rows = [["\U0001f600é" * (n % 29) + "x", str(n)] for n in range(9000)]
    contents = written([["a", "b"], *rows])
    table = load(contents.encode(encoding), encoding="" if encoding == "utf-8" else encoding)
    assert rows_of(table) == rows and table.place(8999).endswith("line 9001")
    assert table.fingerprint == load(contents, "same.csv").fingerprint != load(contents + "y,1", "more.csv").fingerprint


def test_a_wrong_encoding_is_named(load):
    with pytest.raises(cotan.Error, match="line 3: it is not ascii text"):
        load(CLEAN, encoding="ascii")
    with pytest.raises(cotan.Error, match='no encoding "klingon"'):
        load(CLEAN, encoding="klingon")


def test_json_lines_are_rows_of_all_their_keys(load):
    table = load(
        '\ufeff{"a": " x\\n", "n": 1.234}\r\n\n{"n": 2, "b": [1, {"c": "\\"", "d": null}], "a": null}', "t.jsonl"
    )
    assert table.columns == ["a", "n", "b"] and table.place(1).endswith("line 3")
    assert rows_of(table) == [[" x\n", "1.234", ""], ["", "2", '[1, {"c": "\\"", "d": null}]']]
    assert numbers_of(table, "n") == [1.234, 2]


def test_a_conversation_is_read_whole_or_refused(load):
    def read(*messages):
        table = load(json.dumps({"messages": messages}), "t.jsonl")
        return table.messages(table.row(0)[0], 0)

    user = {"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "role": "User"}
    assert read(user, {"role": "assistant", "content": "\tc", "tool_calls": None}) == [
        ("user", "ab"),
        ("assistant", "\tc"),
    ]
    for message, fault in [
        ({"from": "gpt", "value": "a"}, "it is not of the form"),
        ({"role": "gpt", "content": "a"}, 'its role is "gpt"'),
        ({"role": "assistant", "content": None}, '"content" is null'),
        ({"role": "assistant", "content": "", "tool_calls": [{}]}, '.*"tool_calls"'),
        ({"role": "assistant", "content": "a", "weight": 0}, '.*"weight"'),
        ({"role": "user", "content": [{"type": "image"}]}, "a part of its content is not text"),
    ]:
        with pytest.raises(cotan.Error, match="line 1: message 2: " + fault):
            read(user, message)


@pytest.mark.parametrize(
    "text", ["A line.\n\n  Another é.\n" * 900, "word " * 3000, "é" * 9000, "\n" * 9000 + "a"], ids=len
)
def test_a_text_is_cut_into_pieces_that_make_the_whole(load, text):
    pieces = rows_of(load(text, "t.txt"))
    assert len(pieces) > 2 and "".join(piece for (piece,) in pieces) == text
    assert rows_of(load(text.replace("\n", "\r\n"), "t.md")) == pieces


def test_threads_read_rows_at_once_until_the_file_changes(load):
    table = load(COUNTED)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(table.row, list(range(12)) * 20)) == rows_of(table) * 20
    table.path.write_text("x,y\n")
    with pytest.raises(cotan.Error, match="it changed"):
        table.row(11)
