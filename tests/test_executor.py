"""The executor's one retry policy, in this process; and that Ray streams the same way."""

import time
from collections import Counter
from functools import partial

import pytest

from hoi_core.errors import InputError, ModelError, RunFailed, UnreadableFile
from hoi_core.inputs.stage import InputItem
from hoi_core.tables.rows import ProductRow
from hoi_pipelines.cluster.pools import Pool
from hoi_pipelines.executor import TRIES, Executor, JobStage, RayExecutor, open_executor
from support import recipe_of


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("hoi_pipelines.executor.LONGEST_BACKOFF", 0)


def run(names, *workers, executor=None, **options):
    """Each name's error as (kind, reason), or None."""
    items = [InputItem(ProductRow(id=name, image="")) for name in names]
    stages = [JobStage(lambda worker=worker: worker, Pool(1, 0.5)) for worker in workers]
    results = (executor or Executor(restarts=0)).run(items, lambda _: stages, **options)
    return {item.row.id: error and (error.kind, error.reason) for (item, error), *_ in results}


def failing(errors, calls, item):
    """Raises each of the item's errors in turn."""
    calls[item.row.id] += 1
    if errors.get(item.row.id):
        raise errors[item.row.id].pop(0)
    yield item


def test_an_items_own_error_fails_it_at_once_and_skips_the_later_stages():
    errors = {"a": [InputError("damaged")], "b": [UnreadableFile("locked")], "c": [KeyError("bug")]}
    first, second = Counter(), Counter()
    assert run("abcd", partial(failing, errors, first), partial(failing, {}, second)) == {
        "a": ("bad input", "damaged"),
        "b": ("unreadable", "locked"),
        "c": ("failed", "KeyError: 'bug'"),
        "d": None,
    }
    assert (first, second) == (Counter("abcd"), Counter("d"))


def test_a_retryable_error_gets_three_rounds():
    errors, calls = {"a": [OSError("slow down")] * 2, "b": [OSError("down")] * 9}, Counter()
    assert run("abc", partial(failing, errors, calls), outages_fail_items=True) == {
        "a": None,
        "b": ("retryable", "OSError: down"),
        "c": None,
    }
    assert calls == {"a": TRIES, "b": TRIES, "c": 1}
    with pytest.raises(RunFailed, match=r"1 items met a failing store or machine .* product b: OSError: down"):
        run("bc", partial(failing, errors, calls))
    assert calls["c"] == 2


def test_a_model_that_will_not_load_stops_the_job():
    calls = Counter()
    with pytest.raises(InputError, match="stopped at product b: no weights"):
        run("abc", partial(failing, {"b": [ModelError("no weights")]}, calls))
    assert "c" not in calls


def test_workers_that_only_fail_stop_the_job_before_they_take_the_queue():
    names, calls = [str(number) for number in range(15)], Counter()
    with pytest.raises(RunFailed, match=r"keep failing .* out of memory"):
        run(names, partial(failing, {name: [MemoryError("out of memory")] for name in names}, calls))
    assert calls.total() == 7


def test_one_failing_gpu_stage_stops_the_job_as_soon_among_many_cpu_workers_that_reject_files():
    items, calls = [InputItem(ProductRow(id=str(number), image="")) for number in range(99)], Counter()
    rejects = partial(failing, {item.row.id: [InputError("damaged")] for item in items[::2]}, Counter())
    breaks = partial(failing, {item.row.id: [MemoryError()] for item in items}, calls)
    stages = [JobStage(lambda: rejects, Pool(8, 1)), JobStage(lambda: breaks, Pool(1, 1))]
    with pytest.raises(RunFailed, match="keep failing"):
        list(Executor(restarts=0).run(items, lambda _: stages))
    assert calls.total() == 7


def test_lost_results_end_the_job_unless_work_is_still_being_stored():
    calls = Counter()

    def loses_the_first_nine(item):
        calls["a"] += 1
        return [item] if calls["a"] > 9 else []

    with pytest.raises(RunFailed, match="workers keep dying"):
        run("a", loses_the_first_nine)
    calls.clear()
    assert run("a", loses_the_first_nine, count_stored=calls.total) == {"a": None}


def test_a_name_is_yielded_once_with_all_its_parts_in_any_number_of_waves(monkeypatch):
    monkeypatch.setattr("hoi_pipelines.executor.ITEMS_A_WAVE", 3)
    items, waves = [InputItem(ProductRow(id=name, image="")) for name in "abcabc"], []

    def stages(wave):
        waves.append("".join(item.row.id for item in wave))
        return [JobStage(lambda: lambda item: [item, item], Pool(1, 1))]

    results = Executor(restarts=0).run(items, stages, is_complete=lambda parts: len(parts) == 4)
    assert [[item.row.id for item, _ in parts] for parts in results] == [[name] * 4 for name in "abc"]
    assert waves == ["aabb", "cc"]


def test_an_unknown_executor_is_refused(monkeypatch):
    monkeypatch.setenv("HOI_EXECUTOR", "spark")
    with pytest.raises(InputError, match="must be ray or local"), open_executor(recipe_of()):
        pass


def test_on_ray_a_stage_hands_on_each_result_while_it_is_still_at_work(one_ray, tmp_path):
    def waits_for_the_next_stage(item):
        for number in range(5):
            yield InputItem(item.row.model_copy(update={"image": str(number)}))
            deadline = time.monotonic() + 120
            while not (tmp_path / str(number)).exists():
                assert time.monotonic() < deadline, "it was not handed on"
                time.sleep(0.01)

    def receives(item):
        (tmp_path / item.row.image).touch()
        yield item

    stages = (waits_for_the_next_stage, receives)
    assert run("a", *stages, executor=RayExecutor(0), is_complete=lambda parts: len(parts) == 5) == {"a": None}
    assert len(list(tmp_path.iterdir())) == 5
