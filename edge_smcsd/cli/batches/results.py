"""The file of results. A run finds there what it need not do again, and never loses an answer that is there."""

import json
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ... import files
from ...errors import InputError
from ..output import note
from .job import VERSION, Job, Json

_RESULT_START = '{"id": '


def _read(path: Path) -> list[Json]:
    """Half a line at the end, which a kill may leave, is passed over."""
    foreign = InputError(f"{path} holds something other than a batch's results; choose another")
    lines = files.decode_text(path.read_bytes(), path).split("\n") if path.exists() else []
    results = []
    for number, line in enumerate(lines, 1):
        try:
            result = json.loads(line)
        except (ValueError, RecursionError):
            is_half = number == len(lines) and _RESULT_START.startswith(line[: len(_RESULT_START)])
            if is_half or not line.strip():
                continue
            raise foreign from None
        if not isinstance(result, dict) or not isinstance(result.get("key"), str) or "id" not in result:
            raise foreign
        if result.get("version", 1) not in (1, VERSION):
            raise InputError(f"{path} is of version {result['version']}, and this edge-smcsd reads up to {VERSION}")
        results.append(result)
    return results


def _write(path: Path, results: Sequence[Json]) -> None:
    content = "".join(json.dumps(result) + "\n" for result in results).encode()
    if path.exists() and path.read_bytes() == content:
        return
    with files.replacing(path) as unfinished:
        unfinished.touch()
        if path.exists():
            shutil.copymode(path, unfinished)
        unfinished.write_bytes(content)


class ResultsFile:
    """New results are appended as they come, and put in order at the end.

    Answers to lines that have since changed move to a second file, from which they come back if the lines do.
    """

    def __init__(self, path: Path, jobs: Sequence[Job]) -> None:
        self._path = path
        self._aside = path.with_name(f"{path.name}.old")
        self._jobs = jobs
        self._places = {id(job): place for place, job in enumerate(jobs)}
        self._results: dict[int, Json] = {}  # by the place of their job
        self.was_rewritten = False
        present = _read(path)
        self._check_that_related(present)
        earlier = _read(self._aside)
        self._unused = self._claim([result for result in present + earlier if not result.get("error")])
        self._newly_unused = len(set(map(id, present)) & set(map(id, self._unused)))

    def _check_that_related(self, results: list[Json]) -> None:
        ours = {name for job in self._jobs for name in (job.key, job.first_key, json.dumps(job.id))}
        if results and not any(one["key"] in ours or json.dumps(one["id"]) in ours for one in results):
            raise InputError(f"{self._path} holds the results of other prompts; choose another")

    def _claim(self, answers: list[Json]) -> list[Json]:
        """Each job takes the answer that has its id, or else any to the same request. Gives those that are left."""
        by_key: dict[str, dict[str, deque[Json]]] = defaultdict(lambda: defaultdict(deque))  # and then by id
        for answer in answers:
            by_key[answer["key"]][json.dumps(answer["id"])].append(answer)
        for place, job in enumerate(self._jobs):
            for key in filter(None, [job.key, job.first_key]):
                own = by_key[key][json.dumps(job.id)]
                if own and place not in self._results:
                    self._results[place] = own.popleft() | job.labels
        left = {key: deque(one for same_id in by_id.values() for one in same_id) for key, by_id in by_key.items()}
        for place, job in enumerate(self._jobs):
            if place not in self._results and left[job.key]:
                self._results[place] = left[job.key].popleft() | job.labels
        return [answer for same_key in left.values() for answer in same_key]

    @property
    def missing(self) -> list[Job]:
        return [job for place, job in enumerate(self._jobs) if place not in self._results]

    def add(self, job: Job, result: Json) -> None:
        if not self.was_rewritten:
            self.tidy()
        with self._path.open("a", encoding="utf-8", newline="") as file:
            print(json.dumps(result), file=file)
        self._results[self._places[id(job)]] = result

    def tidy(self) -> None:
        """An answer is in its new file before it leaves the other."""
        if self._unused:
            taken_back = list(self._results.values()) if self._aside.exists() and not self.was_rewritten else []
            _write(self._aside, self._unused + taken_back)
        _write(self._path, [result for _, result in sorted(self._results.items())])
        if self._unused:
            _write(self._aside, self._unused)
        else:
            self._aside.unlink(missing_ok=True)
        if self._newly_unused and not self.was_rewritten:
            note(f"{self._newly_unused} results are of lines or settings that have changed; {self._aside} keeps them.")
        self.was_rewritten = True


@contextmanager
def results_file(given: Path, jobs: Sequence[Job]) -> Iterator[ResultsFile]:
    """For one run at a time. One that fails before its first result leaves the file as it was."""
    from filelock import FileLock, Timeout

    path = given.resolve()
    if not path.parent.is_dir():
        raise InputError(f"cannot write {given}: there is no folder {given.parent}")
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another batch is writing {given}; wait for it, or choose another file") from None
    try:
        results = ResultsFile(path, jobs)
        try:
            yield results
        finally:
            if results.was_rewritten or not results.missing:
                results.tidy()
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
