import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.config import DataConfig
from fedsim.data.readers import read_records
from fedsim.data.records import Record


def read(folder, name, content, **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(folder / name, DataConfig(**columns))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_file_has_one_record_a_line(encoding, tmp_path):
    content = " één\r\n\r\nwait\x85 what\u2028now \rlast".encode(encoding)
    texts = [record.text for record in read(tmp_path, "a.raw", content)]
    assert texts == ["één", "wait\x85 what\u2028now", "last"]


@given(st.lists(st.text('ab ,"\n\té', min_size=1).map(str.strip).filter(bool), min_size=1))
def test_csv_round_trips(tmp_path_factory, texts):
    buffer = io.StringIO()
    csv.writer(buffer).writerows([("id", "Text"), *enumerate(texts)])
    records = read(tmp_path_factory.getbasetemp(), "a.csv", buffer.getvalue())
    assert [record.text for record in records] == texts


def test_headerless_tsv_keeps_its_quotes(tmp_path):
    records = read(tmp_path, "a.tsv", '1\t"Hi, he said\n0\tbye"\n', text=2, label=1)
    assert records == [Record('"Hi, he said', "1"), Record('bye"', "0")]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
def test_table_from_a_spreadsheet_is_read(name, separator, quoting, tmp_path):
    rows, buffer = [("text", "y"), ('a, "b"; c', "0"), ("d", "1")], io.StringIO()
    csv.writer(buffer, delimiter=separator, quoting=quoting).writerows(rows)
    assert read(tmp_path, name, buffer.getvalue(), label="y") == [Record(*row) for row in rows[1:]]


def test_json_lines_keep_numbers_as_written(tmp_path):
    content = '{"text": 1.50, "who": 7}\n{"text": null, "who": "b"}'
    records = read(tmp_path, "a.jsonl", content, client="who")
    assert records == [Record("1.50", client="7"), Record("", client="b")]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.txt", b"ok\n\xe9", {}, "line 2: .*Save the file as UTF-8"),
        ("a.txt", "ok", {"label": "y"}, "no columns"),
        ("a.csv", "sentence,y\nhi,1", {}, "no column 'text'.*data.text"),
        ("a.csv", "text,y\nhi, you,1", {}, "line 2: 3 fields"),
        ("a.csv", 'text,y\n"open,1\nnext,0', {}, "not valid CSV"),
        ("a.csv", "text,y\nhi,", {"label": "y"}, "line 2: the label is empty"),
        ("a.csv", "text,text\na,b", {}, "several columns"),
        ("a.tsv", "a\tb", {"text": 3}, "only 2 columns"),
        ("a.jsonl", '{"text": "a"}\n[1]', {}, "line 2: not a JSON object"),
        ("a.jsonl", '{"text": ["a"]}', {}, "not text"),
        ("a.json", '[{"text": "a"}]', {}, "jsonl"),
    ],
)
def test_bad_file_names_the_line_and_the_fix(name, content, columns, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(tmp_path, name, content, **columns)
