"""`unmask bench` on an engine in this process reports what that engine really did."""

import json
from dataclasses import replace
from importlib.metadata import version

import pytest
from matplotlib.figure import Figure
from PIL import Image
from safetensors.torch import load_file

from tests.support import DATA, SDAR, tiny_llm
from unmask import LLM, EngineConfig, SamplingParams
from unmask.cli.bench.offline import Offline
from unmask.cli.bench.shapes import SHAPES, model_folder
from unmask.cli.bench.workload import Item, Load, Point, points_of, random_items
from unmask.demo.tasks import TASKS
from unmask.models.loading.build import outline
from unmask.models.loading.folder import ModelFolder

TINY = ("--model", SDAR, "--device", "cpu", "--max-model-len", 256)
FIXED = ("--max-tokens", 8, "--ignore-eos", "--temperature", 0)
STATIC = SamplingParams(max_tokens=8, ignore_eos=True, commit="static", block_size=4, steps=2)


def test_a_sweep_counts_tokens_and_forwards_and_draws_them(bench, tmp_path):
    work = ("--prompt-tokens", 16, "--requests", 6, "--concurrency", "1,6", "--sweep", "commit=static steps=1,4")
    status, report, printed = bench(*TINY, *FIXED, *work, "--plots", tmp_path / "plots")
    assert status == 0 and report["format_version"] == 1
    assert report["machine"]["versions"]["torch"] == version("torch")
    results = report["results"]
    # Each request has two blocks of 4.
    assert [r["engine"]["forwards"] for r in results] == [12, 2, 48, 8]
    assert [r["tokens_per_forward"] for r in results] == [4, 4, 1, 1]
    ceiling = max(report["matmul_flops_per_second"].values())
    for r in results:
        assert (r["prompt_tokens"], r["output_tokens"], r["failed"], r["cache_hit_share"]) == (96, 48, 0, 0)
        assert r["tokens_per_second"] == pytest.approx(48 / r["seconds"])
        assert r["ceiling_share"] == pytest.approx(r["engine"]["matmul_flops"] / r["seconds"] / ceiling)
        assert 0 < r["first_token_seconds"]["p50"] < r["latency_seconds"]["p50"] <= r["seconds"]
        assert f"{r['tokens_per_second']:,.1f}" in printed.out
    assert [path.name for path in (tmp_path / "plots").iterdir()] == ["throughput.png"]


def layout(value, path=""):
    """The path and type of each value in a JSON document, leaving out nulls."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else (("*", item) for item in value)
        return {entry for key, item in items for entry in layout(item, f"{path}/{key}")}
    return set() if value is None else {(path, type(value))}


def test_the_json_has_all_that_the_released_one_had_and_names_logits_processors(bench):
    released = json.loads((DATA / "released" / "bench.json").read_text())
    del released["machine"]["versions"], released["matmul_flops_per_second"]  # their keys vary by machine
    work = ("--device", "cpu", "--tasks", "sort", "--requests", 2, "--sweep", "steps=1", "--profile")
    status, report, _ = bench(*work, "--logits-processors", "unmask.logits_processors:RepetitionPenalty")
    assert status == 0 and layout(released) - layout(report) == set()
    assert report["format_version"] == released["format_version"]
    assert "RepetitionPenalty" in report["engine"]["logits_processors"][0]


def test_accuracy_on_the_demos_tasks_is_that_of_its_answers(bench, tmp_path):
    status, report, _ = bench("--tasks", "sort, split", "--requests", 12, "--sweep", "steps=1", "--plots", tmp_path)
    problems = TASKS["sort"].unseen(6) + TASKS["split"].unseen(6)
    outputs = LLM("demo").chat([[{"role": "user", "content": p.prompt}] for p in problems], SamplingParams(steps=1))
    right = sum(problem.check(output.outputs[0].text) for problem, output in zip(problems, outputs, strict=True))
    assert status == 0 and report["results"][0]["accuracy"] == right / 12 > 0
    assert len(Image.open(tmp_path / "accuracy.png").getcolors(2**16)) > 10


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_result_as_json_lines(bench, tmp_path):
    rows = [("sort 7 3 9 1", "1 3 7 9"), ("reverse planet", "wrong"), ("sort 2 1", "")]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"prompt": p, "answer": a}) + "\n" for p, a in rows))
    (tmp_path / "a.csv").write_bytes(("\ufeffPrompt;Answer\r\n" + "".join(f"{p}; {a} \r\n" for p, a in rows)).encode())
    clean, saved = (bench("--input", tmp_path / name, "--chat")[1]["results"][0] for name in ("a.jsonl", "a.csv"))
    assert clean["accuracy"] == saved["accuracy"] == 0.5
    assert clean["output_tokens"] == saved["output_tokens"] and clean["requests"] == saved["requests"] == 3


def test_a_shared_prefix_is_hit_within_a_run_and_never_across_runs(bench):
    work = ("--prompt-tokens", 16, "--shared-tokens", 32, "--requests", 4, "--concurrency", "4,4")
    _, report, _ = bench(*TINY, *FIXED, *work)
    assert [r["cache_hit_share"] for r in report["results"]] == [3 * 32 / (4 * 48)] * 2


def test_failed_requests_are_reported_and_not_counted(bench, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": [5] * length}) + "\n" for length in (8, 300, 8)))
    status, report, printed = bench(*TINY, *FIXED, "--input", path)
    (result,) = report["results"]
    assert (status, result["failed"], result["output_tokens"], result["prompt_tokens"]) == (1, 1, 16, 16)
    assert "1 of 3 requests failed: This model's maximum context length" in printed.err and "1 of 3" in printed.out

    status, report, printed = bench(*TINY, "--prompt-tokens", 300, "--requests", 2, "--plots", tmp_path / "plots")
    assert status == 1 and report["results"][0]["tokens_per_second"] is None and "tokens/s" not in printed.out
    assert not list((tmp_path / "plots").iterdir())


def test_requests_arrive_at_the_rate_and_latency_includes_their_wait_for_room():
    offline = Offline(tiny_llm().engine)
    items = [replace(item, params=STATIC) for item in random_items([8] * 6, 100)]
    assert offline.run(items, Load(rate=25)).seconds >= 5 / 25
    queued = offline.run(items, Load(concurrency=1, rate=1e6))
    latencies = [outcome.latency for outcome in queued.outcomes]
    assert queued.engine.forwards == 6 * 4 and latencies == sorted(latencies)


def test_flops_are_two_for_each_weight_and_row():
    weights = load_file(SDAR / "model.safetensors")
    layers = sum(tensor.numel() for name, tensor in weights.items() if "_proj" in name)
    run = Offline(tiny_llm().engine).run([Item([5] * 8, params=STATIC)], Load())
    # The prompt, two blocks at two steps each, and the first block once more; the head sees 4, 2, 4 and 2 masks.
    assert run.engine.rows == 8 + 16 + 4
    assert run.engine.matmul_flops == 2 * (28 * layers + 12 * weights["lm_head.weight"].numel())


def test_a_profile_covers_each_stage_and_kernel(bench):
    _, report, printed = bench(*TINY, *FIXED, "--prompt-tokens", 8, "--requests", 2, "--profile")
    (result,) = report["results"]
    shares = {(share["stage"], share["kernel"]): share for share in result["profile"]}
    layers, forwards = json.loads((SDAR / "config.json").read_text())["num_hidden_layers"], result["engine"]["forwards"]
    assert shares["forward", "attend"]["calls"] == layers * forwards
    assert sum(share["flops"] for share in shares.values()) == result["engine"]["matmul_flops"]
    for stage in ("schedule", "pack", "forward", "propose", "commit", "advance"):
        within = sum(share["seconds"] for key, share in shares.items() if key[0] == stage and key[1])
        assert shares[stage, None]["calls"] == forwards and shares[stage, None]["seconds"] > within
    assert "reduce_vocab" in printed.out


def test_measuring_leaves_the_engine_unwrapped():
    engine = tiny_llm().engine
    parts = (engine, engine.kernels, engine.model, engine.runner, engine.scheduler)
    before = [set(vars(part)) for part in parts]
    Offline(engine).run([Item([5] * 8, params=STATIC)], Load())
    assert [set(vars(part)) for part in parts] == before


def test_a_named_shape_runs_on_dummy_weights(bench):
    work = ("--prompt-tokens", 4, "--requests", 1, "--warmup", 0, "--max-tokens", 8, "--block-size", 8, "--steps", 2)
    status, report, _ = bench("--shape", "diffusion-gemma-small", "--device", "cpu", "--quantization", "nvfp4", *work)
    assert status == 0 and report["results"][0]["tokens_per_forward"] == 4


def test_the_26b_shape_is_the_published_one():
    published = json.loads((DATA / "diffusion_gemma" / "config.json").read_text())
    ours = SHAPES["diffusion-gemma-26b"]
    assert ours["canvas_length"] == published["canvas_length"]
    assert ours["text_config"].items() <= published["text_config"].items()


@pytest.mark.parametrize(
    ("name", "billions"),
    [("sdar-small", 0.1), ("sdar-1.7b", 2.03), ("sdar-8b", 8.19), ("llada-8b", 8.02), ("llada2-mini", 16.26)],
)
def test_the_shapes_have_their_models_count_of_weights(tmp_path, name, billions):
    folder = ModelFolder.find(str(model_folder(SHAPES[name], tmp_path)))
    held = outline(folder, EngineConfig(load_format="dummy", max_model_len=8))[1].nbytes
    assert held / 2e9 == pytest.approx(billions, abs=0.005)


def test_sweeps_are_read_as_people_type_them():
    typed = points_of("1, 8", None, ["commit = static  min-tokens-per-step=1, 2"])
    clean = points_of("1,8", None, ["commit=static min_tokens_per_step=1,2"])
    assert [(p.load, p.settings) for p in typed] == [(p.load, p.settings) for p in clean]
    assert (len(clean), clean[-1].settings) == (4, {"commit": "static", "min_tokens_per_step": 2})


def test_one_seed_gives_each_request_its_own():
    items = Point().apply([Item("same")] * 5, SamplingParams(seed=7))
    assert len({item.params.seed for item in items}) == 5


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ("", (), "has no rows"),
        ("\n \n", (), "has no rows"),
        ('{"prompt": "a"}\n{"prompt": \n', (), "on line 2, the line is not valid JSON"),
        ('{"text": "a"}\n', (), "no row has 'prompt' or 'messages'"),
        ('{"prompt": "a", "answer": ["b"]}\n', (), "an answer must be text"),
        ('{"prompt": "a", "tools": []}\n', (), "does not take tools"),
        ('{"prompt": "a"}\n', ("--answer-column", "gold"), "has an answer in 'gold'"),
        ('{"prompt": "a"}\n', ("--requests", 2), "past the 1 rows"),
        ('{"prompt": "a", "steps": 2}\n', ("--sweep", "steps=1,2"), "steps cannot be swept"),
        ('{"prompt": "a"}\n', ("--tasks", "all"), "only one of --input and --tasks"),
        (None, ("--input", "missing.jsonl"), "no such file"),
        (None, ("--tasks", "sum"), "--tasks takes all"),
        (None, ("--concurrency", "0"), "--concurrency takes"),
        (None, ("--rate", "nan"), "--rate takes"),
        (None, ("--sweep", "0.5,0.9"), "names each setting once"),
        (None, ("--sweep", "treshold=0.5"), "did you mean 'threshold'"),
        (None, ("--sweep", "threshold=0.5,2"), "threshold must be"),
        (None, ("--sweep", "steps=1", "--sweep", "commit=static threshold=0.5"), "threshold cannot be honoured"),
        (None, ("--prompt-tokens", "9-3"), "--prompt-tokens is like"),
        (None, ("--prompt-tokens", "999999999"), "tokens in all"),
        (None, ("--shape", "huge"), "--shape must be one of"),
        (None, ("--shape", "sdar-8b", "--model", "other"), "--model cannot be combined"),
        (None, ("--chat",), "--chat needs --input"),
        (None, ("--timeout", 5), "--timeout needs --url"),
        (None, ("--output", "/proc/results.json"), "/proc/results.json"),
        (None, ("--url", ""), "--url is empty"),
        (None, TINY, "say what to send"),
    ],
)
def test_bad_input_gets_one_line_and_no_figures(bench, tmp_path, rows, arguments, message):
    if rows is not None:
        (tmp_path / "rows.jsonl").write_text(rows)
        arguments = ("--input", tmp_path / "rows.jsonl", *arguments)
    status, report, printed = bench(*arguments)
    assert (status, report) == (1, None)
    assert message in printed.err and printed.err.count("\n") == 1 and "tokens/s" not in printed.out


@pytest.mark.parametrize(
    ("flag", "given", "name"),
    [("--output", "a.json", "a.json"), ("--answers", "a.jsonl", "a.jsonl"), ("--plots", "", "accuracy.png")],
)
def test_no_file_is_overwritten(bench, tmp_path, flag, given, name):
    (path := tmp_path / name).write_text("mine")
    status, _, printed = bench("--requests", 1, flag, tmp_path / given)
    assert (status, path.read_text()) == (1, "mine") and f"{flag} would replace {path}" in printed.err


def test_demo_reasoning_gets_its_own_task_and_a_boxed_answer_counts(bench, tmp_path):
    _, report, _ = bench("--model", "demo-reasoning", "--requests", 4)
    assert "arithmetic" in report["workload"] and report["results"][0]["accuracy"] == 1
    (tmp_path / "a.csv").write_text("prompt,answer\n7+5-3*2,6\n7+5-3*2,7\n")
    assert bench("--model", "demo-reasoning", "--input", tmp_path / "a.csv")[1]["results"][0]["accuracy"] == 0.5


def test_a_setting_is_drawn_as_text_and_never_as_a_formula(bench, tmp_path):
    assert bench("--requests", 1, "--sweep", r"stop=$\x$,b", "--plots", tmp_path)[0] == 0
    assert (tmp_path / "accuracy.png").exists()


def test_a_run_in_which_all_failed_has_no_profile(bench):
    status, report, printed = bench(*TINY, "--prompt-tokens", 300, "--requests", 1, "--profile")
    assert (status, report["results"][0]["profile"]) == (1, []) and "Profile" not in printed.out


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each plot, by its name."""
    found = {}
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: found.update({path.stem: figure.axes[0]}))
    return found


def test_a_concurrency_is_reached_or_said_not_to_be(bench, drawn, tmp_path):
    work = (*TINY, "--prompt-tokens", 4, "--max-tokens", 1, "--concurrency", "2,70")
    assert [result["requests"] for result in bench(*work)[1]["results"]] == [70, 70]
    _, _, printed = bench(*work, "--requests", 5, "--plots", tmp_path)
    assert "a concurrency of 70 is never reached" in printed.err
    assert list(drawn["throughput"].lines[0].get_xdata()) == [2, 5]


def test_one_load_is_drawn_as_bars_and_accuracy_ends_at_100_percent(bench, drawn, tmp_path):
    _, report, _ = bench("--tasks", "sort", "--requests", 2, "--sweep", "threshold=0.9,1", "--plots", tmp_path)
    speeds = [result["tokens_per_second"] for result in report["results"]]
    assert [bar.get_width() for bar in drawn["throughput"].patches] == speeds
    assert report["results"][0]["accuracy"] == 1 < drawn["accuracy"].get_ylim()[1] < 1.05
    assert drawn["accuracy"].get_ylim()[0] < report["results"][0]["accuracy_interval"][0] < 0.5


def test_the_results_are_saved_though_they_cannot_be_shown(bench, monkeypatch):
    def closed(_):
        raise OSError("standard output is closed")

    monkeypatch.setattr("unmask.cli.bench.results.results_table", closed)
    status, report, _ = bench("--requests", 1)
    assert (status, report["results"][0]["requests"]) == (1, 1)
