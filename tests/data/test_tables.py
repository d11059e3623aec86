"""Spreadsheets, Parquet and very wide tables give what a plain table gives."""

import json
import socket
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow as pa
import pytest
from pyarrow import parquet

from ginrail import UsageError
from ginrail.base.paths import as_path
from ginrail.data import Characters, HostShard, Images, LabelledText, ParallelText, Text
from ginrail.data.datasets import labels
from ginrail.data.formats import compression
from ginrail.data.formats.records import tables
from ginrail.data.formats.text_files import TextReader

CASES = Path(__file__).parents[1] / "cases"
COLUMNS = {"X.text_column": "text", "X.label_column": "label"}
ROWS = [["text", "label"], ["a, b", 1], ["été", 0.5]]


def rows_of(file, columns=COLUMNS):
    return list(tables.rows(as_path(file), columns, TextReader("X")))


def workbook(file, **sheets):
    """In OpenDocument's format, which is the shortest to write."""

    def cell(value):
        kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
        text = f"<text:p>{escape(str(value))}</text:p>"
        return f"<table:table-cell office:value-type={kind}>{text}</table:table-cell>"

    def sheet(name, rows):
        lines = (f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
        return f'<table:table table:name="{name}">{"".join(lines)}</table:table>'

    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml", f"<body>{''.join(map(sheet, sheets, sheets.values()))}</body>"
        )
    return file


def test_an_excel_file_gives_its_rows_and_classes():
    rows = [row.values for row in rows_of(CASES / "spreadsheet/reviews.xlsx")]
    assert len(rows) == 20 and rows[0] == ("amber kettle ferry rope amber", "good")
    splits = LabelledText(str(CASES / "spreadsheet"), tokenizer=Characters()).load()
    assert labels.names_in(splits.kept) == ["bad", "good"]


def test_the_sheet_with_the_columns_is_read_below_its_title(tmp_path):
    file = workbook(tmp_path / "a.ods", About=[["Some text"]], Data=[["Reviews"], [""], *ROWS])
    assert rows_of(file) == [
        (f"{file}[Data]:4", ("a, b", "1")),
        (f"{file}[Data]:5", ("été", "0.5")),
    ]
    bare = workbook(tmp_path / "b.ods", Data=ROWS[1:])
    assert [row.values for row in rows_of(bare, {"x": 2})] == [("1",), ("0.5",)]


def test_a_workbook_that_cannot_be_read_whole_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="several sheets: train, test"):
        rows_of(workbook(tmp_path / "a.ods", train=ROWS, test=ROWS))
    with pytest.raises(UsageError, match="no column 'label' among: text, kind"):
        rows_of(workbook(tmp_path / "a.ods", Data=[["text", "kind"]]))
    (tmp_path / "cut.xlsx").write_bytes((CASES / "spreadsheet/reviews.xlsx").read_bytes()[:900])
    with pytest.raises(UsageError, match=r"Can't read .*cut\.xlsx"):
        rows_of(tmp_path / "cut.xlsx")
    monkeypatch.setattr(compression, "FREE_BYTES", 2**10)
    with pytest.raises(UsageError, match="250 times its size"):
        rows_of(workbook(tmp_path / "a.ods", Data=[["a" * 2**20]]))


def test_parquet_gives_the_records_of_json_lines(tmp_path):
    records = [
        {"calls": [{"arguments": {"port": "Leith"}}], "more": {"a": [1, None]}},
        {"calls": [{"arguments": {"day": "Monday"}, "id": "x"}], "more": {"b": "c"}},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for file in tmp_path.iterdir():
        found = tables.records(as_path(file), {"x": "calls"}, TextReader("X"), every_column=True)
        assert [record for _, record in found] == records
    pairs = pa.array([[("en", "one")]], pa.map_(pa.string(), pa.string()))
    parquet.write_table(pa.table({"translation": pairs}), tmp_path / "b.parquet")
    assert rows_of(tmp_path / "b.parquet", {"x": "en"})[0].values == ("one",)


def test_a_class_label_column_keeps_its_numbers_and_names_them(tmp_path):
    def save(name, numbers, names):
        features = {"text": {"_type": "Value"}, "label": {"_type": "ClassLabel", "names": names}}
        described = {"huggingface": json.dumps({"info": {"features": features}})}
        table = pa.table({"text": [f"{name} {n}" for n in range(len(numbers))], "label": numbers})
        parquet.write_table(table.replace_schema_metadata(described), tmp_path / name)

    data, names = LabelledText(str(tmp_path), tokenizer=Characters()), ["world", "sport", "None"]
    save("a.parquet", [2, 0, 1] * 4, names)
    splits = data.load()
    (batch,) = splits.whole.in_order(HostShard(12), None)
    assert labels.names_in(splits.kept) == names and batch[1].tolist() == [2, 0, 1] * 4
    save("b.parquet", [0, -1], names)
    with pytest.raises(UsageError, match=r"b\.parquet, row 2: The label is -1"):
        data.load()
    save("b.parquet", [0, 1], sorted(names))
    with pytest.raises(UsageError, match="number their classes differently"):
        data.load()


def test_a_blank_side_is_refused_unless_it_is_to_be_dropped():
    path = str(CASES / "blank_each_side")
    with pytest.raises(UsageError, match=r"train\.(en|de):3: This line is blank.*drop_blank"):
        ParallelText(path, tokenizer=Characters()).load()
    (note,) = ParallelText(path, tokenizer=Characters(), drop_blank=True).load().notes
    assert "2 pair(s)" in note


def test_a_text_that_pandas_lacked_is_not_the_word_nan(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "label": 1}\n{"text": NaN, "label": 1}')
    with pytest.raises(UsageError, match=":2: 'text' is NaN"):
        rows_of(tmp_path / "a.jsonl")


def test_rows_of_digits_are_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("1100,0\n1000,1\n1010,0\n")
    found = [row.values for row in rows_of(tmp_path / "a.csv", {"x": 1, "y": 2})]
    assert found == [("1100", "0"), ("1000", "1"), ("1010", "0")]


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "0,1\nhi,yes\n"), ("a.jsonl", '{"0": "hi", "1": "yes"}')]
)
def test_the_numbers_that_pandas_names_columns_by_are_not_mixed_with_places(
    tmp_path, name, content
):
    (file := tmp_path / name).write_text(content)
    assert [row.values for row in rows_of(file, {"x": 0, "y": 1})] == [("hi", "yes")]
    with pytest.raises(UsageError, match="1 is a column's name here, and 2 isn't"):
        rows_of(file, {"x": 1, "y": 2})


def test_a_header_may_be_very_long(tmp_path):
    names = [f"feature number {n}" for n in range(6000)]
    (tmp_path / "a.csv").write_text(f"text,{','.join(names)},label\nhi,{'0,' * len(names)}yes\n")
    assert [row.values for row in rows_of(tmp_path / "a.csv")] == [("hi", "yes")]


@pytest.mark.parametrize("kind", [Text, LabelledText, Images])
@pytest.mark.parametrize("scheme", ["https", "http", "ftp"])
def test_a_web_address_is_refused_unvisited(kind, scheme):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(UsageError, match="Download it") as refusal:
            kind(f"{scheme}://me:secret@127.0.0.1:{server.getsockname()[1]}/a.csv").load()
        assert "secret" not in str(refusal.value)
        with pytest.raises(BlockingIOError):
            server.accept()
