"""Checks whether this machine could load a pretrained model, without downloading it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, errors, get_hf_file_metadata, get_token, hf_hub_url, try_to_load_from_cache

from hoi_core.errors import InputError, reason_of
from hoi_core.store import locate, require_folder


class Wanted(NamedTuple):
    model: str  # a hub id or a folder
    revision: str | None
    file: str  # one that is gated if the weights are


class Obstacle(NamedTuple):
    finding: str
    remedy: str
    may_work: bool = False


def obstacles_to(wanted: list[Wanted]) -> list[Obstacle | None]:
    with ThreadPoolExecutor() as pool:  # behind a firewall each waits for its timeout
        return list(pool.map(_obstacle_to, wanted))


def unreachable(cause: str) -> Obstacle:
    return Obstacle(f"cannot be fetched ({cause})", "open the hub to the nodes, set HF_ENDPOINT, or fill HF_HOME")


def _obstacle_to(wanted: Wanted) -> Obstacle | None:
    model, revision, file = wanted
    if (folder := Path(model).expanduser()).is_dir():
        return None if (folder / file).exists() else Obstacle(f"has no {file}", "name a folder in the hub's layout")
    try:
        is_cached = isinstance(try_to_load_from_cache(model, file, revision=revision), str)
        get_hf_file_metadata(hf_hub_url(model, file, revision=revision), timeout=8)
        require_folder(locate(constants.HF_HUB_CACHE))
    except errors.HFValidationError:
        return Obstacle("is neither a folder nor a hub id", "mount the folder on every node")
    except errors.GatedRepoError:
        if get_token():
            return Obstacle("is gated, and HF_TOKEN does not open it", f"accept its terms at huggingface.co/{model}")
        return Obstacle("is gated", f"accept its terms at huggingface.co/{model}, and set HF_TOKEN on every node")
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.EntryNotFoundError):
        return Obstacle("is not on the hub", "check its name and revision in the recipe, and HF_TOKEN if it is private")
    except InputError as error:
        return Obstacle(f"has nowhere to go ({error})", "point HF_HOME at a writable disk", is_cached)
    except Exception as error:
        if is_cached:
            return Obstacle("is in the cache, but the hub does not answer", "make sure that the copy is whole", True)
        return unreachable(reason_of(error).strip().splitlines()[0])
    return None
