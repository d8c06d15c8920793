"""Real clients from PyPI."""

import json
import random
import subprocess
import sys

import anthropic
import pytest
from harness import MODEL, NAMES, VENV, is_newest, story

import openai

pytestmark = pytest.mark.only.with_args(is_newest)


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_openai_chat_with_tools(fleet, plain):
    schema = {"type": "object", "properties": {"name": {"enum": NAMES}}, "required": ["name"]}
    body = {
        "model": openai_client(fleet).models.list().data[0].id,
        "messages": [{"role": "user", "content": story()}],
        "tools": [{"type": "function", "function": {"name": "greet", "parameters": schema}}],
        "tool_choice": {"type": "function", "function": {"name": "greet"}},
        "temperature": 0,
        "max_completion_tokens": 16,
    }
    ours, theirs = (openai_client(x).chat.completions.create(**body) for x in (fleet, plain))
    calls = [reply.choices[0].message.tool_calls for reply in (ours, theirs)]
    assert [call.function for call in calls[0] or []] == [call.function for call in calls[1] or []]
    assert ours.choices[0].message.content == theirs.choices[0].message.content
    assert ours.usage.total_tokens == theirs.usage.total_tokens


@pytest.mark.quick
def test_openai_responses_are_stored_and_continued(fleet, plain):
    body, prompts = {"model": MODEL, "temperature": 0, "max_output_tokens": 6}, [story(), story()]

    def converse(server):
        responses = openai_client(server).responses
        first = responses.create(input=prompts[0], **body)
        assert responses.retrieve(first.id).output_text == first.output_text
        second = responses.create(input="Again?", previous_response_id=first.id, **body)
        assert second.previous_response_id == first.id
        events = list(responses.create(input=prompts[1], stream=True, **body))
        assert "127.0.0.1" not in f"{first}{second}{events}"
        last = events[-1].response
        assert last.usage.input_tokens_details.cached_tokens <= 32
        return [first.output_text, second.output_text, last.output_text], [x.type for x in events]

    before = fleet.moved()
    assert converse(fleet) == converse(plain)
    assert fleet.moved() > before


@pytest.mark.quick
def test_anthropic_messages(fleet, plain):
    asked = [{"model": MODEL, "messages": [{"role": "user", "content": story()}]} for _ in "ab"]
    sampling = {"max_tokens": 6, "extra_body": {"temperature": 0}}

    def converse(server):
        messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
        whole = messages.create(**asked[0], **sampling)
        with messages.stream(**asked[1], **sampling) as stream:
            streamed = stream.get_final_message()
        with pytest.raises(anthropic.NotFoundError):
            messages.create(**asked[0] | {"model": "no-such-model"}, **sampling)
        assert "127.0.0.1" not in whole.id + streamed.id
        replies = [
            (x.content[0].text, x.stop_reason, x.usage.output_tokens) for x in (whole, streamed)
        ]
        return replies, messages.count_tokens(**asked[0]).input_tokens

    before = fleet.moved()
    assert converse(fleet) == converse(plain)
    assert fleet.moved() > before


def write_tasks(folder):
    rows = [{"story": story(), "names": random.sample(NAMES, 2), "gold": 0} for _ in range(6)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "story",
    }
    tasks = {
        "generation": {
            "output_type": "generate_until",
            "doc_to_target": "{{names[0]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
        "likelihood": {
            "output_type": "multiple_choice",
            "doc_to_choice": "names",
            "doc_to_target": "gold",
            "metric_list": [{"metric": "acc"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def lm_eval(server, folder, model, path, tasks, settings, flags):
    output = folder / str(server.port)
    settings = f"model={MODEL},base_url={server.url}{path},max_length=512,max_retries=1,{settings}"
    argv = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", settings, *flags]
    argv += ["--tasks", tasks, "--include_path", folder, "--output_path", output, "--log_samples"]
    subprocess.run(argv, check=True, timeout=1200)
    files = sorted(output.rglob("samples_*.jsonl"))
    assert len(files) == len(tasks.split(","))
    samples = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    results = [value for sample in samples for value in sample["filtered_resps"]]
    return [float(x[0]) if isinstance(x, list) else x for x in results]


@pytest.mark.parametrize(
    ("model", "path", "tasks", "settings", "flags"),
    [
        ("local-completions", "/v1/completions", "generation,likelihood",
         "num_concurrent=2,tokenizer_backend=huggingface", ["--batch_size", "4"]),
        ("local-completions", "/v1/completions", "generation,likelihood",
         "num_concurrent=2,tokenizer_backend=remote", ["--batch_size", "4"]),
        ("local-chat-completions", "/v1/chat/completions", "generation",
         "num_concurrent=3", ["--apply_chat_template"]),
    ],
    ids=["completions", "remote-tokenizer", "chat"],
)  # fmt: skip
def test_lm_eval_gives_the_same_samples(
    fleet, plain, tmp_path, model, path, tasks, settings, flags
):
    write_tasks(tmp_path)
    ours, theirs = (
        lm_eval(x, tmp_path, model, path, tasks, settings, flags) for x in (fleet, plain)
    )
    assert len(ours) >= 6 and ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_vllm_bench_serve(fleet, tmp_path, backend):
    path = "/v1/chat/completions" if backend == "openai-chat" else "/v1/completions"
    argv = [VENV / "bin/python", "-m", "vllm.entrypoints.cli.main", "bench", "serve"]
    argv += ["--backend", backend, "--base-url", fleet.url, "--endpoint", path, "--model", MODEL]
    argv += ["--dataset-name", "random", "--random-input-len", "48", "--random-output-len", "6"]
    argv += ["--num-prompts", "6", "--max-concurrency", "3", "--ignore-eos", "--save-result"]
    subprocess.run([*argv, "--result-filename", tmp_path / "out.json"], check=True, timeout=600)
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (6, 36)
