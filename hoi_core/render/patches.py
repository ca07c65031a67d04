"""The checkpoint of one step: the view of each frame that it made, as a PNG, and the seconds that it took."""

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.store import atomic_write


def write_crops(path: UPath, patches: Frame, seconds: float) -> None:
    pngs = pa.array([cv2.imencode(".png", patch)[1].tobytes() for patch in patches], pa.large_binary())
    table = pa.table({"png": pngs}, metadata={"seconds": str(seconds)})
    with atomic_write(path) as partial:
        pq.write_table(table, partial, compression="none", use_dictionary=False, write_statistics=False)


class RenderedCrops:
    def __init__(self, path: UPath) -> None:
        with path.open("rb") as reader:
            table = pq.ParquetFile(reader).read(use_threads=False)
        self._pngs, self.seconds = table["png"].to_pylist(), float(table.schema.metadata[b"seconds"])

    def __getitem__(self, index: int) -> Frame:
        patch: Frame = cv2.imdecode(np.frombuffer(self._pngs[index], np.uint8), cv2.IMREAD_COLOR)
        return patch
