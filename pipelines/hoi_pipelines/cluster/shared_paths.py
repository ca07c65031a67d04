"""Refuses a path that only the driver can see, before hours are spent on results that nobody finds."""

import logging
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayTaskError
from upath import UPath

from hoi_core.errors import InputError, last_line, reason_of
from hoi_core.machine import JOB_UPLOADS
from hoi_core.store import locate, nearest_existing
from hoi_pipelines.cluster.nodes import ask, is_on_one_machine, node_ids
from hoi_pipelines.cluster.ray_internals import can_grow
from hoi_pipelines.cluster.session import is_embedded

log = logging.getLogger(__name__)
REMEDY = "use a URL or a mount that every node has, with the same credentials"
A_FOLDER = -1  # in place of a size


def require_shared(
    folders: Iterable[UPath],
    files: Iterable[str] = (),
    pretrained: Iterable[str] = (),
    worker: dict[str, int] | None = None,
) -> None:
    """Checks that every node with room for a `worker` can write to `folders`, and read the rest as the driver does."""
    if is_embedded():
        return
    nodes, folders, data = node_ids(worker), list(dict.fromkeys(folders)), _sizes(files)
    if trouble_to_come := on_the_drivers_disk(nodes, [*folders, *map(locate, data)]):  # `pretrained` may be in an image
        raise InputError(f"{trouble_to_come}: {REMEDY}")
    for node, trouble in troubles_by_node(nodes, folders, data | _sizes(pretrained)).items():
        if isinstance(trouble, RayTaskError):
            raise InputError(f"node {node} cannot run idit-hoi (see `hoi doctor`): {last_line(trouble)}")
        if isinstance(trouble, Exception):  # a node that is being lost must not stop the job
            log.warning("node %s did not say whether it sees the job's files: %s", node, last_line(trouble))
        elif trouble:
            raise InputError(f"node {node} {trouble}: {REMEDY}")


def troubles_by_node(
    nodes: dict[str, str], folders: list[UPath], sizes: dict[str, int | None]
) -> dict[str, str | Exception | None]:
    with ExitStack() as stack:
        marks = {str(folder): str(stack.enter_context(marked(folder))) for folder in folders}
        return ask(nodes, _first_trouble, marks, sizes)


@contextmanager
def marked(folder: UPath) -> Iterator[UPath]:
    """Writes a probe file that only nodes that share `folder` can see. No folder is made for it."""
    if isinstance(folder, Path):
        folder = nearest_existing(folder)
    mark = folder / f".{uuid.uuid4().hex}.partial"
    mark.write_text("idit-hoi")
    try:
        yield mark
    finally:
        with suppress(OSError):  # `prepare` needs no right to delete
            mark.unlink()


def _first_trouble(marks: dict[str, str], sizes: dict[str, int | None]) -> str | None:
    for folder, mark in marks.items():
        try:
            _size(mark)
            with marked(locate(mark).parent):
                pass
        except FileNotFoundError:
            return f"does not share {folder} with the driver"
        except Exception as error:
            return f"cannot write to {folder} ({reason_of(error)})"
    for url, size in sizes.items():
        try:
            if _size(url) != size:
                return f"has another file at {url} than the driver"
        except FileNotFoundError:
            return f"does not see {url}"
        except Exception as error:
            return f"cannot read {url} ({reason_of(error)})"
    return None


def _sizes(urls: Iterable[str]) -> dict[str, int | None]:
    """The size of every file on a disk, and of one in each bucket. What cannot be opened fails as an item, later."""
    found: dict[object, tuple[str, int | None]] = {}
    for url in dict.fromkeys(urls):
        with suppress(InputError, OSError, ValueError):
            place = url if isinstance(locate(url), Path) else urlsplit(url)[:2]
            found[place] = found.get(place) or (url, _size(url))
    return dict(found.values())


def _size(url: str) -> int | None:
    path = locate(url)
    if isinstance(path, Path):
        return A_FOLDER if path.is_dir() else path.stat().st_size
    info = path.fs.info(path.path)
    return A_FOLDER if info["type"] == "directory" else info["size"]


def on_the_drivers_disk(nodes: dict[str, str], paths: list[UPath]) -> str | None:
    """Names a path on the driver's own disk, if an autoscaler has yet to add the nodes that could be asked."""
    if set(nodes.values()) - {ray.get_runtime_context().get_node_id()} or is_on_one_machine():
        return None
    local = (path for path in paths if isinstance(path, Path) and JOB_UPLOADS not in str(path))
    own = next((path for path in local if nearest_existing(path).stat().st_dev == Path("/").stat().st_dev), None)
    return f"{own} is on the driver's own disk, which new nodes will not see" if own and can_grow() else None
