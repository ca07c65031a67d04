import csv
import io
import json
import re
import zipfile
from datetime import date, time, timedelta

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hoi_core.errors import InputError
from hoi_core.tables.rows import ProductRow, VideoRow, read_table
from hoi_core.tables.sources import list_videos

CELLS = {"id": "00123", "video": "clips/é 1.mp4", "box": [1, 2, 30, 40], "at": 1.5}


def expected(folder):
    return [VideoRow(**CELLS | {"video": str(folder / CELLS["video"])})]


@pytest.mark.parametrize(
    "text",
    [
        'id,video,box,at\n00123,clips/é 1.mp4,"1,2,30,40",1.5\n',
        "\ufeffID;Video;Box;At\r\n00123;clips/é 1.mp4;1,2,30,40;1,5\r\n;;;;\r\n",
        "Spring shoot\n\nid\tvideo\tbox\tat\tmask\n00123\t clips/é 1.mp4 \t[1 2 30 40]\t1.5\t\n",
        "sep=;\r\nid;video;box;at\r\n\r\n00123;clips\\é 1.mp4;1,0 2,0 30 40;0:01,5\r\n",
    ],
)
def test_csv_as_spreadsheets_save_it(folder, text):
    (folder / "clips.CSV").write_bytes(text.encode())
    assert list_videos(folder / "clips.CSV") == expected(folder)


@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "cp1252"), ("a.csv", "utf-16"), ("a.txt", "utf-16")])
def test_excels_encodings(folder, name, encoding):
    (folder / name).write_bytes("id\tvideo\ttext\r\nvídeo\ta.mp4\tGröße à 5 €\r\n".encode(encoding))
    assert [(row.id, row.text) for row in list_videos(folder / name)] == [("vídeo", "Größe à 5 €")]


def test_other_columns_are_kept_as_text_under_their_names(folder):
    (folder / "a.csv").write_text("id,video,Text,SKU Code,extra,Note,Note,\na,a.mp4,red mug,007,1.50,,late,\n")
    [row] = list_videos(folder / "a.csv")
    assert (row.text, row.extra) == ("red mug", {"SKU Code": "007", "extra": "1.50", "Note": "", "Note (2)": "late"})
    (folder / "a.jsonl").write_text('\ufeff{"id": 7.0, "video": "a.mp4", "Tags": ["é", 2], "n": 3, "no": null}')
    [row] = list_videos(folder / "a.jsonl")
    assert (row.id, row.extra) == ("7", {"Tags": '["é", 2]', "n": "3", "no": ""})


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        ("1:05", 65),
        ("00:01:05.5", 65.5),
        ("90:00", 5400),
        ("2:00:01", 7201),
        ("65,25", 65.25),
        ("1,250.5", 1250.5),
        ("1.250,5", 1250.5),
    ],
)
def test_times(folder, cell, seconds):
    (folder / "a.tsv").write_text(f"id\tvideo\tat\tstart\na\ta.mp4\t{cell}\t{cell}\n")
    [row] = list_videos(folder / "a.tsv")
    assert row.at == row.start == seconds


def workbook(path, column, value, number_format=None):
    """A title, a header and one row, on the second sheet."""
    book = openpyxl.Workbook()
    sheet = book.create_sheet()
    row = {"id": "a", "video": "a.mp4"} | {column: value}
    for cells in (["Spring shoot"], [], list(row), list(row.values())):
        sheet.append(cells)
    if number_format:
        sheet.cell(4, list(row).index(column) + 1).number_format = number_format
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("column", "value", "number_format", "read"),
    [
        ("id", "00123", None, "00123"),
        ("id", 123, "00000", "00123"),
        ("id", 123456, "00000", "123456"),
        ("id", 123, '"SKU"\\-000-000', "SKU-000-123"),
        ("id", 123.0, None, "123"),
        ("id", date(2025, 3, 1), None, "2025-03-01"),
        ("at", 1.5, "00", 1.5),
        ("at", 1234, "#,##0", 1234),
        ("at", time(0, 1, 5, 500_000), "mm:ss.0", 65.5),
        ("end", timedelta(hours=25, seconds=5), "[h]:mm:ss", 90_005),
        ("Price", "#N/A", None, "#N/A"),
    ],
)
def test_xlsx_cells(folder, column, value, number_format, read):
    [row] = list_videos(workbook(folder / "a.XLSX", column, value, number_format))
    assert (row.extra | row.model_dump())[column] == read


@pytest.mark.parametrize(("saved", "group"), [(b"><f>A1</f><v>7</v>", "7"), (b' t="str"><f>A1</f><v></v>', None)])
def test_a_formula_gives_its_saved_result(folder, saved, group):
    path = workbook(folder / "new.xlsx", "group", "=A1")
    with zipfile.ZipFile(path) as new, zipfile.ZipFile(folder / "a.xlsx", "w") as calculated:
        for name in new.namelist():
            calculated.writestr(name, re.sub(rb"><f>A1</f><v ?(/>|></v>)", saved, new.read(name)))
    assert list_videos(folder / "a.xlsx")[0].group == group


def test_a_merged_cell_holds_for_all_its_rows(folder):
    book = openpyxl.load_workbook(workbook(folder / "a.xlsx", "group", "kitchen"))
    book.worksheets[1].append(["b", "b.mp4"])
    book.worksheets[1].merge_cells("C4:C5")
    book.save(folder / "a.xlsx")
    assert [row.group for row in list_videos(folder / "a.xlsx")] == ["kitchen", "kitchen"]


@pytest.mark.parametrize(
    ("value", "number_format", "cause"),
    [
        (time(1, 5), "h:mm", "the spreadsheet took 01:05 for hours and minutes"),
        ("=1+1", None, "its formula has no saved result"),
        ("#REF!", None, "the cell shows #REF!"),
    ],
)
def test_a_doubtful_xlsx_cell_is_refused(folder, value, number_format, cause):
    with pytest.raises(InputError, match=f"row 4: start: {cause}"):
        list_videos(workbook(folder / "a.xlsx", "start", value, number_format))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.xlsx", "not an xlsx workbook"),
        ("a.parquet", "not Parquet"),
        ("a.jsonl", "not JSON"),
        ("a.xls", "not a table"),
    ],
)
def test_a_file_of_another_kind_is_refused(folder, name, cause):
    (folder / name).write_text("id,video\na,a.mp4\n")
    with pytest.raises(InputError, match=cause):
        read_table(folder / name, VideoRow)


def test_json_lines_and_parquet(folder):
    (folder / "clips.jsonl").write_text(json.dumps(CELLS | {"box": ["1", 2, 30, 40]}) + "\n\n")
    pq.write_table(pa.Table.from_pylist([CELLS | {"end": float("nan")}]), str(folder / "clips.parquet"))
    assert list_videos(folder / "clips.jsonl") == list_videos(folder / "clips.parquet") == expected(folder)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id,video,box\na,a.mp4,1,2,3,4\n", "row 2 has more cells than the header"),
        (b"id,video\na,a.mp4\na,b.mp4\n", "the id 'a' 2 times"),
        (b"id,video,at\na,a.mp4,soon\n", "row 2: at: .*'soon'"),
        (b"id,video,start,end\na,a.mp4,5,2\n", "end 2 is not after start 5"),
        (b"id,file\na,a.mp4\n", "no line names the columns id and video"),
        (b"id,video\n", "has no rows"),
        (b"", "is empty"),
        (b"id;video;start;end\na;a.mp4;0,5;1.500\n", "row 2: end: 1.500 could be 1,500 or 1500 seconds"),
        (b'id,video,at\na,a.mp4,"1,500"\n', "could be 1.500 or 1500 seconds"),
        (b"id,video,at\na,a.mp4,1:75\n", "needs seconds, such as 65.5, or a time"),
        (b"id,video,box\na,a.mp4,1 2 3\n", "box: needs 4 numbers"),
        (b"id,video,at,AT\na,a.mp4,1,2\n", "two columns named at"),
        (b"id,video\na,C:\\clips\\a.mp4\n", "is a path on a Windows drive"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(folder, content, cause):
    (folder / "clips.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        list_videos(folder / "clips.csv")


def test_a_column_may_be_spelt_in_words(folder):
    (folder / "clips.csv").write_text("Id,Video,Keep Mask,Shop Name\na,a.mp4,keep.mp4,Ann's")
    (row,) = list_videos(folder / "clips.csv")
    assert (row.keep_mask, row.extra) == (str(folder / "keep.mp4"), {"Shop Name": "Ann's"})


def products(folder, name, text):
    (folder / name).write_text(text)
    return read_table(folder / name, ProductRow)


def test_a_column_may_have_the_name_of_its_option(folder, caplog):
    (folder / "clips.csv").write_text("id,video,keep,bbox,Shop\na,a.mp4,keep.mp4,1 2 3 4,Ann's")
    assert list_videos(folder / "clips.csv")[0].keep_mask == str(folder / "keep.mp4")
    assert products(folder, "a.csv", "id,image,product-box\na,a.png,1 2 3 4")[0].box == (1, 2, 3, 4)
    assert caplog.messages == [
        f"table {folder / 'clips.csv'}: the column 'bbox' has no effect; if it means box, name it so"
    ]


@pytest.mark.parametrize(
    "second",
    [
        "id,image,rotate,scale\nb,b.png,5,1.5\n",
        '\ufeff"Rotate","Note","Scale","Image","ID"\r\n5,new,1.5,b.png,b\r\n',
        "rotate;scale;id;image\n5;1,5;b;b.png\n",
    ],
)
def test_joined_tables_are_each_read_by_their_own_header(folder, second):
    rows = products(folder, "a.csv", f"id,image,scale,rotate\na,a.png,1.5,5\n{second}")
    assert [(row.id, row.scale, row.rotate) for row in rows] == [("a", 1.5, 5), ("b", 1.5, 5)]


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize(
    "titles",
    [['"Sunrise mug', "Cup", 'Pan 14"'], ['"Sunrise" mug', '"Cup', "Pan"], ['"Mug', '"Cup', '12" or 14"']],
)
def test_quotes_that_are_plain_text_lose_no_row(folder, delimiter, titles):
    lines = ["id|title|image", *(f"{number}|{title}|{number}.png" for number, title in enumerate(titles))]
    rows = products(folder, "a.txt", "\n".join(lines).replace("|", delimiter))
    assert [(row.extra["title"], row.image) for row in rows] == [
        (title, str(folder / f"{number}.png")) for number, title in enumerate(titles)
    ]


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("columns", [("id", "image", "about"), ("about", "id", "image")])
@pytest.mark.parametrize(
    "about", ['A 14" pan\nbig, shiny, new\n\nSee shop.com', "one\ttwo", "A" * 200_000], ids=["lines", "tab", "long"]
)
def test_quoted_text_of_any_length_stays_one_cell(folder, delimiter, columns, about):
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, delimiter=delimiter)
    writer.writeheader()
    writer.writerows({"id": name, "image": "a.png", "about": about} for name in "ab")
    assert [row.extra for row in products(folder, "a.txt", text.getvalue())] == [{"about": about}] * 2


def test_a_stray_quote_that_would_shift_cells_is_refused(folder):
    with pytest.raises(InputError, match="line 2 has a stray quote"):
        products(folder, "a.csv", 'id,title,image,note\na,"Big, red" mug,a.png,\n')


def test_far_cells_of_a_workbook_cost_nothing(folder):
    book = openpyxl.Workbook()
    for cells in (["id", "video"], ["a", "a.mp4"], ["video", "id"], ["b.mp4", "b"]):
        book.active.append(cells)
    book.active["XFD1048576"].number_format = "0.00"
    book.active["XFD900000"] = "a stray note"
    book.active.merged_cells.add("D9:XFC1048576")
    book.save(folder / "a.xlsx")
    assert [row.id for row in list_videos(folder / "a.xlsx")] == ["a", "b"]


def test_a_workbook_over_the_limit_is_refused_before_it_is_unpacked(folder, monkeypatch):
    monkeypatch.setattr("hoi_core.tables.workbooks.MAX_UNPACKED", 1000)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        list_videos(workbook(folder / "a.xlsx", "at", 1))
