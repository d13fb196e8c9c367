"""Maps a function over a stream of jobs with Ray Data, without waiting for the stream's end.

A Ray dataset cannot read from a generator of the driver. So the driver puts a few jobs at a time
into a queue, and the dataset's one source task takes them out.
"""

import collections
import contextlib
import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import ray
import ray.data
from ray.util.queue import Queue

from vllm_logits.dump.blocks import until_failure
from vllm_logits.escaping import printable

Start = Callable[[], Callable[[Any], Any]]

_MOST_TRIES = 6
_BEGINNING = "beginning"
_STARTING = -1  # The actors' starts are counted together, as a job with this number.
_JOBS_FOR_EACH_ACTOR = 2  # The second is ready when the first ends.


class _Tries:
    """Counts the tries since each thing last succeeded. Ray would restart an actor for ever."""

    def __init__(self) -> None:
        self._counts = collections.Counter[int]()

    def count(self, number: int) -> int:
        self._counts[number] += 1
        return self._counts[number]

    def forget(self, number: int) -> None:
        del self._counts[number]


class Actor:
    """Runs the function that `start` returns. Arrow holds jobs and results only as bytes."""

    def __init__(self, start: Start, tries: Any, count: int, kind: str) -> None:
        self._tries, self._kind = tries, kind  # Ray runs a subclass, under a name of its own.
        with self._trying(_STARTING, "starting", count * _MOST_TRIES):
            self._function = start()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        [number], [name], [job] = batch["number"], batch["name"], batch["job"]
        with self._trying(int(number), f"working on {name}", _MOST_TRIES):
            return {"number": [number], "result": [_dumps(self._function(pickle.loads(job)))]}

    @contextlib.contextmanager
    def _trying(self, number: int, doing: str, most: int) -> Iterator[None]:
        if ray.get(self._tries.count.remote(number)) > most:
            raise RuntimeError(
                f"Each {self._kind} dies while {doing}. Look in Ray's log for the cause, such as "
                "lack of memory."
            )
        yield
        ray.get(self._tries.forget.remote(number))


def mapped(
    jobs: Iterable[tuple[str, Any]], actor: type[Actor], start: Start, count: int, **resources: int
) -> Generator[Any, None, None]:
    """Yields each job's result in order, from `count` actors. Ray repeats a lost actor's jobs.

    Each job comes with its name for messages. If taking a job raises an exception, that is raised
    here after the results of the earlier jobs.
    """
    # A job leaves the queue only once, so its source must be on a node that cannot be lost alone.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    queue = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    queue.put(_BEGINNING)
    tries = ray.remote(_Tries).options(num_cpus=0, label_selector=here).remote()
    failures: list[Exception] = []
    named, num_sent, has_ended = until_failure(jobs, failures), 0, False
    sent_once: dict[int, dict[str, Any]] = {}  # These jobs have no result yet.

    def send(most: int) -> None:
        nonlocal num_sent, has_ended
        while num_sent < most and not has_ended:
            if (taken := next(named, None)) is None:
                has_ended = True
                queue.put(None)
            else:
                job = {
                    "number": [num_sent],
                    "name": [printable(taken[0])],
                    "job": [_dumps(taken[1])],
                }
                queue.put(job)
                sent_once[num_sent] = job
                num_sent += 1

    def source(_: Any) -> Iterator[dict[str, Any]]:
        if queue.empty() or queue.get() != _BEGINNING:  # Ray has restarted this task.
            raise RuntimeError("Ray lost the task that hands out work. Run the same command again.")
        yield from iter(queue.get, None)

    dataset = ray.data.from_items([0])
    # Ray would gather small results into larger blocks, and would end the run after 30 minutes
    # without a result, which a shard can take. The command has its own progress bar.
    dataset.context.target_max_block_size = 1
    dataset.context.execution_no_progress_timeout_s = -1
    dataset.context.enable_progress_bars = False
    # Ray fuses stages that ask for the same resources, so the source asks for some memory.
    dataset = dataset.map_batches(source, num_cpus=0, memory=1 << 20, label_selector=here)
    pool = ray.data.ActorPoolStrategy(
        size=count, max_tasks_in_flight_per_actor=_JOBS_FOR_EACH_ACTOR
    )
    arguments = start, tries, count, actor.__name__.lower()
    options = {"batch_size": 1, "fn_constructor_args": arguments, "compute": pool}
    dataset = dataset.map_batches(actor, **options, **resources)

    finished, expected = dict[int, bytes](), 0
    send(ahead := count * _JOBS_FOR_EACH_ACTOR + 1)
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
        for number, result in zip(batch["number"].tolist(), batch["result"], strict=True):
            sent_once.pop(number, None)
            if number >= expected:
                finished.setdefault(number, result)
            # A lost node's jobs wait until Ray has room to restart their actor, which may be only
            # after the last job. So a job that is far behind the others is sent a second time.
            for late in [x for x in sent_once if x < number - 2 * ahead and not has_ended]:
                queue.put(sent_once.pop(late))
        send(expected + len(finished) + ahead)
        while expected in finished:
            yield pickle.loads(finished.pop(expected))
            expected += 1
        if has_ended and expected == num_sent:
            break
    if expected < num_sent or not has_ended:
        raise RuntimeError(f"Ray ended without job {expected}. Run the same command again.")
    if failures:
        raise failures[0]


def _dumps(value: Any) -> bytes:
    """Pickling takes two frames for each level of a nested record, where reading it took one."""
    sys.setrecursionlimit(3 * (limit := sys.getrecursionlimit()))
    try:
        return pickle.dumps(value)
    finally:
        sys.setrecursionlimit(limit)
