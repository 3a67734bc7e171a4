"""Side-by-side timing of dlferry and its peers."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

Work = Callable[[], object]
DLFERRY = "dlferry"


@dataclass
class Row:
    """One comparison with a peer. `unit` is "s" for seconds or "B" for bytes."""

    work: str
    dlferry_value: float
    peer: str
    peer_value: float
    unit: str = "s"
    # For a run in a separate process, each of these is a (dlferry, peer) pair.
    first_run: Sequence[float] | None = None
    peak: Sequence[float] | None = None

    @property
    def ratio(self) -> float:
        return self.peer_value / self.dlferry_value


def measure_medians(
    functions: Mapping[str, Work], rounds: int, calls: int, prepare: Work | None
) -> dict[str, float]:
    """Returns each function's median seconds per call. Rounds alternate to spread noise evenly."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    gc.collect()
    for _ in range(rounds + 1):
        for name, work in functions.items():
            if prepare:
                prepare()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            times[name].append((time.perf_counter() - start) / calls)
    # The first round is a warm-up.
    return {name: statistics.median(series[1:]) for name, series in times.items()}


def compare_timings(
    work: str,
    call_dlferry: Work,
    peers: Mapping[str, Work],
    *,
    rounds: int = 11,
    calls: int = 1,
    prepare: Work | None = None,
) -> Iterator[Row]:
    """Times `call_dlferry` against `peers`, and yields one row per peer."""
    times = measure_medians({DLFERRY: call_dlferry, **peers}, rounds, calls, prepare)
    for name in peers:
        yield Row(work, times[DLFERRY], name, times[name])
