"""What /metrics reports."""

import functools
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from ..api.reply import Stats

_COUNTED = {
    "prompt_tokens": "Prompt tokens, cached or not",
    "cached_tokens": "Prompt tokens taken from the cache",
    "completion_tokens": "Tokens delivered",
    "rounds": "Rounds of decoding",
    "target_rows": "Rows that the target scored in those rounds",
    "prefill_seconds": "Time spent reading prompts, summed over replies",
    "decode_seconds": "Time spent decoding, summed over replies",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = functools.partial(Counter, namespace="edge_smcsd", registry=self.registry)
        self._counters = {name: counter(name, text) for name, text in _COUNTED.items()}
        self._replies = counter("replies", "Replies, by how they ended", ["reason"])
        self.refusals = counter("refusals", "Requests refused, by status", ["status"])

    def watch(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"edge_smcsd_{name}", text, registry=self.registry).set_function(read)

    def count(self, reason: str, stats: Stats | None) -> None:
        self._replies.labels(reason).inc()
        if stats:
            for name, counter in self._counters.items():
                counter.inc(getattr(stats, name))
