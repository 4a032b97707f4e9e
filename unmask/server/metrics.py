"""Prometheus metrics. Those that mean the same as in vLLM have its names, which gateways read without configuration."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from unmask.engine.output.records import RequestOutput
from unmask.entrypoints.async_llm import AsyncLLM

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
TOKENS = (0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64)
LENGTHS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Metrics:
    """The server's metrics. No label takes its value from a request, so none can leak text or grow without end."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._registry = CollectorRegistry()
        self._latency = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self._queued = self._histogram("vllm:request_queue_time_seconds", "From arrival to the first forward's end.")
        self._first = self._histogram("vllm:time_to_first_token_seconds", "From arrival to the first settled token.")
        self._prefill = self._histogram(
            "vllm:request_prefill_time_seconds", "From the first forward to the first token."
        )
        self._decode = self._histogram("vllm:request_decode_time_seconds", "From the first token to the last.")
        self._gaps = self._histogram("vllm:inter_token_latency_seconds", "Between the steps that settle tokens.")
        self._read = self._histogram("vllm:request_prompt_tokens", "A prompt's tokens.", LENGTHS)
        self._written = self._histogram("vllm:request_generation_tokens", "An answer's tokens.", LENGTHS)
        self._longest = self._histogram("vllm:request_max_num_generation_tokens", "Those of the longest.", LENGTHS)
        self._pace = self._histogram("unmask:request_seconds_per_token", "An answer's running time over its tokens.")
        self._yield = self._histogram("unmask:request_tokens_per_forward", "An answer's tokens per forward.", TOKENS)
        self._answers = self._counter("vllm:request_success", "Answers that ended.", "finished_reason")
        self._responses = self._counter("unmask:http_requests", "By outcome; 499 is a disconnect.", "route", "status")

    def watch(self, llm: AsyncLLM) -> None:
        self._registry.register(_EngineCollector(llm, self._model_name))

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(self._model_name, route, status).inc()

    def observe(self, output: RequestOutput) -> None:
        """Records a finished request."""
        times = output.metrics
        for histogram, start, end in (
            (self._latency, times.arrival_time, times.finished_time),
            (self._queued, times.arrival_time, times.first_scheduled_time),
            (self._first, times.arrival_time, times.first_token_time),
            (self._prefill, times.first_scheduled_time, times.first_token_time),
            (self._decode, times.first_token_time, times.finished_time),
        ):
            if start is not None and end is not None:
                histogram.observe(end - start)
        for seconds in times.inter_token_latencies:
            self._gaps.observe(seconds)
        self._read.observe(len(output.prompt_token_ids))
        self._longest.observe(max(len(answer.token_ids) for answer in output.outputs))
        for answer in output.outputs:
            self._written.observe(len(answer.token_ids))
            self._answers.labels(self._model_name, answer.finish_reason).inc()
            if answer.token_ids and times.finished_time and times.first_scheduled_time:
                self._yield.observe(len(answer.token_ids) / max(answer.forwards, 1))
                self._pace.observe((times.finished_time - times.first_scheduled_time) / len(answer.token_ids))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def families(self, http: bool) -> list[Metric]:
        """The metrics as a scrape would read them: with `http` the counts of responses, and otherwise the rest."""
        families = text_string_to_metric_families(self.render().decode())
        return [family for family in families if family.name.startswith("unmask:http_") == http]

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
        return Histogram(name, text, ["model_name"], registry=self._registry, buckets=buckets).labels(self._model_name)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, ["model_name", *labels], registry=self._registry)


class _EngineCollector(Collector):
    def __init__(self, llm: AsyncLLM, model_name: str) -> None:
        self._llm = llm
        self._labels = {"model_name": model_name}
        self._at_start = llm.stats()  # so that the counters leave out the server's own first request

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats()

        def total(name: str) -> int:
            return getattr(stats, name) - getattr(self._at_start, name)

        tokens_per_forward = total("generated_tokens") / max(total("proposing_forwards"), 1)
        for name, text, value in (
            ("vllm:num_requests_running", "Answers in the batch.", stats.running),
            ("vllm:num_requests_waiting", "Answers that wait for a place in it.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "The share of pages held in the fuller pool.", stats.kv_cache_usage),
            ("unmask:tokens_per_forward", "Per answer, since the start.", tokens_per_forward),
        ):
            yield _single(GaugeMetricFamily, name, text, value, self._labels)
        pool = {"block_size": str(self._llm.engine.config.page_size), "num_gpu_blocks": str(stats.num_pages)}
        yield _single(GaugeMetricFamily, "vllm:cache_config_info", "The page size and count.", 1, pool)
        for name, text, value in (
            ("vllm:prompt_tokens", "Prompt tokens, cached or not.", total("prompt_tokens")),
            ("vllm:generation_tokens", "Tokens settled.", total("generated_tokens")),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", total("prompt_tokens")),
            ("vllm:prefix_cache_hits", "Prompt tokens found there.", total("cached_prompt_tokens")),
            ("vllm:num_preemptions", "Answers that gave up their pages, to be recomputed.", total("preemptions")),
            ("unmask:forwards", "Forwards of the model.", total("forwards")),
            ("unmask:rows", "Token positions in those forwards.", total("rows")),
            ("unmask:answer_forwards", "One for each answer that a forward advanced.", total("proposing_forwards")),
        ):
            yield _single(CounterMetricFamily, name, text, value, self._labels)


def _single(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, text: str, value: float, labels: dict[str, str]
) -> Metric:
    family = kind(name, text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
