import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hoi_core.errors import InputError
from hoi_core.media.tables import VideoRow, read_video_table

CELLS = {"id": "00123", "video": "clips/é 1.mp4", "box": [1, 2, 30, 40], "at": 1.5}


def expected(folder):
    return [VideoRow(**CELLS | {"video": str(folder / CELLS["video"])})]


@pytest.mark.parametrize(
    "text",
    [
        'id,video,box,at\n00123,clips/é 1.mp4,"1,2,30,40",1.5\n',
        "\ufeffID;Video;Box;At\r\n00123;clips/é 1.mp4;1,2,30,40;1,5\r\n;;;;\r\n",
        "Spring shoot\n\nid\tvideo\tbox\tat\tmask\n00123\t clips/é 1.mp4 \t[1 2 30 40]\t1.5\t\n",
    ],
)
def test_csv_as_spreadsheets_save_it(folder, text):
    (folder / "clips.CSV").write_bytes(text.encode())
    assert read_video_table(folder / "clips.CSV") == expected(folder)


def test_json_lines_and_parquet(folder):
    (folder / "clips.jsonl").write_text(json.dumps(CELLS) + "\n\n")
    pq.write_table(pa.Table.from_pylist([CELLS | {"end": float("nan")}]), str(folder / "clips.parquet"))
    assert read_video_table(folder / "clips.jsonl") == read_video_table(folder / "clips.parquet") == expected(folder)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id,video,box\na,a.mp4,1,2,3,4\n", "row 2 has more cells than the header"),
        (b"id,video\na,a.mp4\na,b.mp4\n", "the id 'a' 2 times"),
        (b"id,video,at\na,a.mp4,soon\n", "row 2: at: .*'soon'"),
        (b"id,video,start,end\na,a.mp4,5,2\n", "end 2 is not after start 5"),
        (b"id,file\na,a.mp4\n", "no line names the columns id and video"),
        (b"id,video\n", "has no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(folder, content, cause):
    (folder / "clips.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_video_table(folder / "clips.csv")
