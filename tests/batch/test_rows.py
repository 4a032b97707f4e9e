import asyncio
import datetime
import json
from contextlib import closing, contextmanager

import pyarrow
import pytest
from pyarrow import parquet

from tests.batch.support import batch, by_row, read_jsonl, shuffles, write_jsonl
from tests.support import edited_copy, tiny_llm
from unmask import EngineConfig, GenerationError, SamplingParams
from unmask.batch import rows, worker
from unmask.batch.input.readers import Record
from unmask.batch.job import JobProgress
from unmask.batch.options import RowOptions
from unmask.batch.output.lines import Result, to_line
from unmask.batch.worker import SharedWorker, Worker
from unmask.models.loading.folder import BUILT_IN


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def llm():
    return tiny_llm("demo")


def answered(tmp_path, rows, *flags, status=0):
    output = tmp_path / "out.jsonl"
    assert batch(write_jsonl(tmp_path / "in.jsonl", rows), output, *flags) == status
    return by_row(output)


def test_rows_get_the_answers_of_the_python_api_under_their_own_settings(tmp_path, llm):
    sampled = {"temperature": 2.0, "seed": 3, "n": 3}
    lines = answered(
        tmp_path,
        [
            {"id": "a", "messages": user("reverse planet"), "topic": ["x"], "text": "mine", "input_text": 1},
            {"messages": user("reverse planet"), "max_tokens": 2.0, "ignore_eos": False, "top_p": None},
            {"messages": user("shuffle planet"), "ignore_eos": False, **sampled},
            {"prompt": [104, 105], "logprobs": 1},
        ],
        *("--max-tokens", 12, "--ignore-eos"),
    )
    flags = SamplingParams(max_tokens=12, ignore_eos=True)
    (first,) = llm.chat(user("reverse planet"), flags)
    prompt = len(first.prompt_token_ids)
    assert lines[0] == {
        "id": "a",
        "row": 1,
        "text": first.outputs[0].text,
        "finish_reason": "length",
        "error": None,
        "usage": {"prompt_tokens": prompt, "completion_tokens": 12, "total_tokens": prompt + 12},
        "topic": ["x"],
        "input_input_text": "mine",
        "input_text": 1,
    }
    assert (lines[1]["id"], lines[1]["usage"]["completion_tokens"]) == (2, 2)
    (third,) = llm.chat(user("shuffle planet"), SamplingParams(max_tokens=12, **sampled))
    assert [choice["text"] for choice in lines[2]["choices"]] == [answer.text for answer in third.outputs]
    assert lines[3]["token_ids"] == llm.generate([104, 105], flags)[0].outputs[0].token_ids
    assert [int(next(iter(entry))) for entry in lines[3]["logprobs"]] == lines[3]["token_ids"]


def test_bad_rows_get_error_rows_with_their_lines_and_are_counted_again_after_a_resume(tmp_path, capsys):
    bad = {
        '{"prompt": "cut': "not valid JSON",
        '"text"': "must be a JSON object",
        '{"question": "hi"}': "has no 'prompt'",
        '{"prompt": ""}': "the prompt is empty",
        '{"prompt": 5}': "a prompt is a string",
        '{"prompt": "\\ud800"}': "not valid Unicode",
        '{"prompt": "a", "messages": []}': "both",
        '{"messages": "hi"}': "a conversation is a list",
        '{"prompt": "a", "temperature": "hot"}': "temperature must be",
        '{"prompt": "a", "tools": []}': "tools cannot be honoured",
        '{"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": 1}': "chat_template_kwargs must",
        json.dumps({"messages": user("a"), "chat_template_kwargs": {"chat_template": "{{ 1 / 0 }}"}}): "variables",
        json.dumps({"prompt": "a" * 600}): "maximum context length",
    }
    input, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    input.write_text("\n\n".join(['{"prompt": "first"}', *bad, '{"prompt": "last"}']))
    for _ in range(2):
        assert batch(input, output, "--max-tokens", 2) == 10 + 13
        assert "2 answered, 13 failed" in capsys.readouterr().err
    first, *errors, last = by_row(output)
    assert first["error"] is None and last["error"] is None
    for index, (line, cause) in enumerate(zip(errors, bad.values(), strict=True)):
        assert cause in line["error"]["message"] and line["error"]["line"] == 3 + 2 * index
    assert errors[-1]["error"]["code"] == "context_length_exceeded"


def test_the_exit_status_never_wraps_round_to_success(tmp_path):
    assert len(answered(tmp_path, [{"prompt": ""}] * 246, status=110)) == 246


def test_repeated_ids_and_unused_columns_are_reported_and_every_row_is_answered(tmp_path, capsys):
    given = [{"id": id, "prompt": "a", "max_token": 1} for id in "abcbaa"]
    lines = answered(tmp_path, given, "--max-tokens", 1, "--allow-repeated-ids")
    assert [line["id"] for line in lines] == list("abcbaa")
    log = capsys.readouterr().err
    assert "'b' on lines 2 and 4" in log and "3 with a repeated id" in log
    assert "only copied to the output: 'max_token'" in log


def test_a_bad_flag_stops_the_job_before_any_row(tmp_path, capsys):
    assert answered(tmp_path, [{"prompt": "a"}], "--stop-token-ids", 9999, status=1) == []
    assert "outside the vocabulary" in capsys.readouterr().err


def test_openai_batch_lines_get_openai_batch_responses(tmp_path, llm):
    def line(id, url="/v1/chat/completions", **body):
        return {"custom_id": id, "method": "POST", "url": url, "body": {"model": "mine", **body}}

    hello = user("reverse planet")
    given = [
        line("chat", messages=hello),
        line("two", "/v1/completions", prompt=["ab", "cd"], max_tokens=5),
        line("stream", messages=hello, stream=True),
        line("model", messages=hello, model="other"),
        line("url", "/v1/embeddings", input="a"),
        line("get", messages=hello) | {"method": "GET"},
        "broken",
    ]
    lines = answered(tmp_path, given, "--max-tokens", 3, "--served-model-name", "mine", status=15)
    assert [line["custom_id"] for line in lines] == ["chat", "two", "stream", "model", "url", "get", None]
    assert [line["response"]["status_code"] for line in lines[:6]] == [200, 200, 400, 404, 400, 400]
    assert [line["error"] and line["error"]["line"] for line in lines] == [None] * 6 + [7]
    assert "cannot stream" in lines[2]["response"]["body"]["error"]["message"]
    assert answered(tmp_path, given, "--max-tokens", 3, "--served-model-name", "mine", status=15) == lines
    chat, two = (line["response"]["body"]["choices"] for line in lines[:2])
    assert chat[0]["message"]["content"] == llm.chat(hello, SamplingParams(max_tokens=3))[0].outputs[0].text
    expected = llm.generate(["ab", "cd"], SamplingParams(max_tokens=5))
    assert [choice["text"] for choice in two] == [output.outputs[0].text for output in expected]


@pytest.mark.parametrize(("whole", "name"), [({"prompt": "a"}, "id"), ({"url": "", "body": {}}, "custom_id")])
def test_a_job_resumes_whichever_id_its_release_gave_a_broken_line(tmp_path, whole, name):
    input, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    input.write_text(f'{{"{name}": "a", "pro\n' + json.dumps(whole | {name: "b", "max_tokens": 0}))
    assert batch(input, output) == 12
    broken, last = by_row(output)
    assert (broken[name], broken["error"]["line"]) == (1 if name == "id" else None, 1)
    write_jsonl(output, [broken | {name: "a"}])  # as f32df6c wrote it
    assert batch(input, output) == 12 and by_row(output) == [broken | {name: "a"}, last]


def test_every_format_gives_the_same_lines(tmp_path):
    prompts, flags = ["shuffle planet", "shuffle planet", "sort 3 1 2"], ("--chat", "--seed", 1, "--temperature", 2)
    write_jsonl(tmp_path / "in.jsonl", [{"question": prompt} for prompt in prompts])
    parquet.write_table(pyarrow.table({"question": prompts}), tmp_path / "in.parquet")
    (tmp_path / "in.csv").write_text("\ufeffquestion\r\n" + "\r\n\r\n".join(prompts))
    (tmp_path / "in.txt").write_text("\n" + "\n".join(prompts))
    outputs = set()
    for input in sorted(tmp_path.glob("in.*")):
        output = tmp_path / f"out{input.suffix}.jsonl"
        assert batch(input, output, "--prompt-column", "question", "--ordered", *flags) == 0
        assert [line["id"] for line in read_jsonl(output)] == [1, 2, 3]
        outputs.add(output.read_bytes())
    assert len(outputs) == 1


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "OpenAI"])
def test_a_parquet_row_is_not_shown_the_parameters_of_other_rows_tools(tmp_path, wrapped):
    model = edited_copy(BUILT_IN / "demo", tmp_path / "model")
    (model / "chat_template.jinja").write_text("<tool_call>{{ tools | tojson }}{{ messages | tojson }}")
    tools = [{"function": {"name": "f", "parameters": {name: {"type": "string"}}}} for name in ("city", "day")]
    given = [{"messages": user("hi"), "tools": [tool], "max_tokens": 1} for tool in tools]
    if wrapped:
        given = [{"custom_id": i, "url": "/v1/chat/completions", "body": row} for i, row in enumerate(given)]
    parquet.write_table(pyarrow.Table.from_pylist(given), tmp_path / "in.parquet")
    assert batch(tmp_path / "in.parquet", tmp_path / "out.jsonl", "--model", model) == 0
    usages = [(line["response"]["body"] if wrapped else line)["usage"] for line in by_row(tmp_path / "out.jsonl")]
    prompts = [f"<tool_call>{json.dumps([tool])}{json.dumps(user('hi'))}" for tool in tools]
    assert [usage["prompt_tokens"] for usage in usages] == [len(prompt) for prompt in prompts]  # a token is a byte


def test_a_thought_is_written_beside_the_text(llm):
    row = rows.open_row(Record(1, 1, {"prompt": "a"}), llm.engine.input_processor, RowOptions())
    next(row)
    (output,) = llm.generate("a", SamplingParams(max_tokens=1))
    output.outputs[0].reasoning = "hmm"
    with pytest.raises(StopIteration) as end:
        row.send([output])
    assert end.value.value["reasoning"] == "hmm"


def test_any_carried_value_is_written_as_one_line_of_strict_json():
    text = 'é\u2028\x85\n\ud800"'
    line = to_line({"text": text, "nan": [float("nan")], "bytes": b"\xff", "day": datetime.date(2024, 2, 1)})
    assert len(line.decode().splitlines()) == 1
    assert json.loads(line) == {"text": text, "nan": [None], "bytes": "/w==", "day": "2024-02-01"}
    assert to_line({"map": {b"\xff": 1, datetime.date(2024, 2, 1): 2}}) == b'{"map": {"/w==": 1, "2024-02-01": 2}}\n'


def uneven(count):
    return (Record(n, n, {"prompt": f"{n}", "max_tokens": 8 + n % 3 * 16}) for n in range(1, count + 1))


@contextmanager
def with_four_places(kind):
    """A worker, and the number of requests in each of its forwards."""
    with closing(kind(EngineConfig(device="cpu", max_num_seqs=4), RowOptions(SamplingParams(ignore_eos=True)))) as made:
        schedule, widths = made.engine.scheduler.schedule, []
        made.engine.scheduler.schedule = lambda: widths.append(len(windows := schedule())) or windows
        yield made, widths


@pytest.fixture
def narrow():
    with with_four_places(Worker) as pair:
        yield pair


def test_the_input_is_streamed_and_the_batch_stays_full(narrow):
    made, widths = narrow
    read, done = [], 0
    for results in made.run(read.append(record) or record for record in uneven(40)):
        done += len(results)
        assert len(read) - done <= 12
        assert widths[-1] == 4 or done > 36
    assert done == 40


def test_concurrent_calls_share_the_batch_and_get_their_own_rows():
    async def call_all():
        return await asyncio.gather(*(shared.answer([record]) for record in uneven(8)), shared.answer([]))

    with with_four_places(SharedWorker) as (shared, widths):
        answered = [[result.row for result in results] for results in asyncio.run(call_all())]
    assert answered == [*([n] for n in range(1, 9)), []]
    assert max(widths) == 4


def test_an_engine_that_fails_fails_every_call():
    with with_four_places(SharedWorker) as (shared, _):
        shared.engine.step = lambda: 1 / 0
        for record in uneven(2):
            with pytest.raises(GenerationError, match="ZeroDivisionError"):
                asyncio.run(shared.answer([record]))


def test_a_row_may_take_several_rounds_of_several_requests(narrow, monkeypatch):
    def two_rounds(record, inputs, options):
        outputs = yield [inputs.prepare("a", SamplingParams(max_tokens=n, ignore_eos=True)) for n in (20, 2)]
        outputs += yield [inputs.prepare("b", SamplingParams(max_tokens=3, ignore_eos=True))]
        return {"lengths": [len(output.outputs[0].token_ids) for output in outputs], "usage": None, "error": None}

    monkeypatch.setattr(worker, "open_row", two_rounds)
    results = [result for results in narrow[0].run(uneven(3)) for result in results]
    assert [(json.loads(result.line)["lengths"], result.tokens) for result in results] == [([20, 2, 3], 25)] * 3


def test_rate_and_time_left_count_only_this_run(monkeypatch, capsys):
    monkeypatch.setattr("time.perf_counter", lambda: now)
    now = 0
    with JobProgress(total=1000, done=500) as progress:
        now = 50
        progress.add_rows([Result(row, b"", tokens=10) for row in range(100)])
    assert capsys.readouterr().err == "600 of 1,000 rows (60%), 2.0 rows/s, 20 tokens/s, 0:03:20 left\n"


@pytest.mark.parametrize(
    ("input", "output", "flags", "cause"),
    [
        ("none.jsonl", "out.jsonl", (), "no such file"),
        ("/dev/null", "out.jsonl", (), "not a regular file"),
        ("*.parquet", "out.jsonl", (), "*.parquet: it matches no file"),
        ("in.jsonl", "out.csv", (), "out.csv names no output format"),
        ("in.jsonl", "out.parquet.gz", (), "names no output format"),
        ("in.jsonl", "out.jsonl", ("--delimiter", ";"), "are for CSV"),
        ("in.jsonl", "out.jsonl", ("--template", "{{ promt }}"), "uses 'promt', and the columns are 'id', 'prompt'"),
        ("in.jsonl", "out.jsonl", ("--template", "{{ row['promt'] }}"), "no attribute 'promt'"),
        ("in.jsonl", "out.jsonl", ("--template", "{{ prompt"), "a mistake on line 1"),
        ("in.jsonl", "out.jsonl", ("--template", "prompt.j2"), "uses no column"),
        ("in.jsonl", "out.jsonl", ("--template", "@none.j2"), "--template cannot be read"),
        ("in.jsonl", "out.jsonl", ("--template", "{{ prompt.__class__.__mro__ }}"), "unsafe"),
        ("in.jsonl", ".", (), "must be a regular file"),
        ("in.jsonl", "no/out.jsonl", (), "there is no folder"),
        ("in.jsonl", "out.jsonl", ("--prompt-column", "q"), "the columns are 'id', 'prompt'"),
        ("in.jsonl", "out.jsonl", ("--cpus-per-replica", 1), "needs --replicas"),
    ],
)
def test_a_mistake_in_the_command_is_named(tmp_path, capsys, input, output, flags, cause):
    shuffles(tmp_path / "in.jsonl", 1)
    assert batch(tmp_path / input, tmp_path / output, *flags) == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


DECISION = {"state": "sort 2 1", "questions": {"task": {"type": "choice", "criteria": {"sort": None, "add": None}}}}


def test_flags_that_a_decision_lacks_apply_to_the_prompts_beside_it(tmp_path, capsys):
    wrapped = {"custom_id": "x", "url": "/v1/systemone", "body": DECISION}
    given = [DECISION, wrapped, {"prompt": "hi"}, DECISION | {"temperature": 1}, DECISION | {"tools": [{}]}]
    flags = ("--temperature", 0.5, "--max-tokens", 2, "--ignore-eos", "--seed", 1, "--no-thinking")
    decision, line, prompt, *refused = answered(tmp_path, given, *flags, status=12)
    assert decision["answers"]["task"]["choice"] and line["response"]["body"]["answers"] == decision["answers"]
    assert prompt["usage"]["completion_tokens"] == 2
    assert [row["error"]["message"].split("'")[1] for row in refused] == ["temperature", "tools"]
    assert "not to the 4 decisions: --max-tokens, --temperature, --ignore-eos\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (DECISION, "--temperature cannot be honoured"),
        ({"questions": "why?"}, "with --prompt-column"),
        ({"custom_id": 1, "url": "/v1/completions", "body": {"model": "other", "prompt": "a"}}, "--served-model-name"),
    ],
)
def test_a_file_in_which_every_row_would_fail_alike_is_refused(tmp_path, capsys, row, cause):
    assert batch(write_jsonl(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl", "--temperature", 1) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out.jsonl").exists()


def test_each_way_in_which_a_row_switches_thinking_comes_before_the_flag(tmp_path):
    turn, off = {"messages": user("7+5-3*2")}, {"chat_template_kwargs": {"enable_thinking": False}}
    given = [turn, turn | {"thinking": False}, turn | off]
    given += [{"custom_id": i, "url": "/v1/chat/completions", "body": row} for i, row in enumerate(given, 4)]
    lines = answered(tmp_path, given, "--model", "demo-reasoning", "--thinking")
    messages = lines[:3] + [line["response"]["body"]["choices"][0]["message"] for line in lines[3:]]
    thought = tiny_llm("demo-reasoning").chat(turn["messages"])[0].outputs[0].reasoning
    assert thought and [message.get("reasoning") for message in messages] == [thought, None, None] * 2
