"""Whatever an id is, it names one file of its own inside the folder."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hoi_core.tables.pairs import RESULTS, REVIEW, STATE, file_name

IDS = st.text(st.sampled_from("a./\\%2Ff :\0\n手\udcff"), min_size=1, max_size=6) | st.text(min_size=1, max_size=400)


@given(st.sets(IDS, max_size=60))
@example({"..", ".", "a/b", "a%2Fb", "/etc/passwd", "s3://x", STATE, RESULTS, REVIEW, "手" * 99, "手" * 100})
def test_ids_become_distinct_plain_names(tmp_path_factory, ids):
    folder = tmp_path_factory.mktemp("names")
    for name in ids:
        (folder / f"{file_name(name)}.mp4").touch()
        (folder / file_name(name)).mkdir()
    names = {path.name for path in folder.iterdir()}
    assert len(names) == 2 * len(ids)
    assert not [name for name in names if name.startswith(".") or name in (STATE, RESULTS, REVIEW)]


@pytest.mark.parametrize("name", ["00123", "_DSC0001", "Tag 1 (手)", "v1.2"])
def test_ordinary_ids_stay_as_typed(name):
    assert file_name(name) == name
