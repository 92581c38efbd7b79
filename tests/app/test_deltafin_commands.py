"""The command lines of Deltafin's users work, or say what replaces them."""

import json

import pytest
from harness import END_OF_MESSAGE, TINY, chat_ids, id_list, millrace, refusal, run_json
from servers import served

PROMPT = ["--prompt", "The capital of France is", "--max-new", 4]
ARMS = ["--reps", 2, "--arm", "default", "--arm", "cache=1MB"]


def benchmark(model, *arguments):
    return json.loads(millrace("benchmark", "--json", *arguments, env={"DELTAFIN_ROOT": str(model)}).stdout)


@pytest.mark.parametrize("effort", ["low", "high", "max"])
def test_run_takes_every_option(tmp_path, effort):
    routes, events = tmp_path / "routes.jsonl", tmp_path / "events.jsonl"
    process = millrace(
        *["run", "--prompt", "Hi", "--chat", "--max-new", 2, "--reasoning-effort", effort, "--stats"],
        *["--layer-profile", "--router-trace", routes, "--events-jsonl", events],
        *["--device", "cpu", "--spine", "bf16", "--model-root", TINY],
    )
    prompt_tokens = len(chat_ids(TINY, [("user", "Hi")], reasoning_effort=effort))
    assert f"prompt: {prompt_tokens} tokens".encode() in process.stderr
    assert b"layer" in process.stderr
    assert [json.loads(line) for line in routes.read_text().splitlines()]
    assert json.loads(events.read_text().splitlines()[-1])["event"] == "end"


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_a_gpu_that_is_not_there_is_explained(device):
    no_gpu = {"CUDA_VISIBLE_DEVICES": "-1"}
    assert "or use --device cpu" in refusal("run", "--model-root", TINY, *PROMPT, "--device", device, env=no_gpu)
    assert len(run_json(TINY, *PROMPT, "--device", "auto", env=no_gpu)["ids"]) == 4


def test_the_spine_is_prepared_by_the_same_commands(model):
    root = {"DELTAFIN_ROOT": str(model)}
    exact = run_json(model, *PROMPT, "--spine", "bf16")
    assert "convert-spine-int8" in refusal("run", *PROMPT, "--spine", "int8", env=root)
    millrace("pack-spine", env=root)
    millrace("convert-spine-int8", env=root)
    packed = run_json(model, *PROMPT, "--spine", "auto")
    assert (packed["spine"], packed["ids"]) == ("packed", exact["ids"])
    assert run_json(model, *PROMPT, "--spine", "int8")["spine"] == "int8"


def test_shrinking_the_scales_says_what_must_come_first(model, tmp_path):
    root = {"DELTAFIN_ROOT": str(model)}
    assert "run millrace place first" in refusal("convert-experts-scale4", env=root)
    (tmp_path / "drive").mkdir()
    millrace("place", "--drive", f"{tmp_path / 'drive'}=1", env=root)
    assert b"expert scales are" in millrace("convert-experts-scale4", env=root).stderr


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_the_benchmark_times_what_run_would_generate(chat):
    plain = run_json(TINY, *PROMPT, *chat, "--temperature", 0)
    report = benchmark(TINY, *PROMPT, *chat, *ARMS, "--expect-token-ids", id_list(plain["ids"]))
    assert report["ids"] == plain["ids"]
    assert [arm["name"] for arm in report["arms"]] == ["default", "cache=1MB"]
    for arm in report["arms"]:
        assert (arm["prompt"]["tokens"], arm["decode"]["tokens"]) == (len(plain["prompt_ids"]), 4)
        assert len(arm["decode"]["repetition_seconds"]) == 2


def test_the_expected_output_ends_at_a_stop_token(brief):
    expectations = ["--expect-text", "k", "--expect-token-ids", id_list([ord("k"), END_OF_MESSAGE])]
    process = millrace("benchmark", "--model-root", brief, "--prompt", "o", "--max-new", 5, "--reps", 1, *expectations)
    assert b"and the expected output" in process.stdout
    assert b"decode: 5 tokens" in process.stdout


@pytest.mark.slow
def test_a_chats_expected_text_is_its_answer_or_all_of_it(endless):
    chat = ["--prompt", "Hi", "--chat", "--max-new"]
    answer = run_json(endless, *chat, 20)["text"]
    assert answer
    assert len(benchmark(endless, *chat, 20, "--reps", 1, "--expect-text", answer)["ids"]) == 20
    assert benchmark(endless, *chat, 2, "--reps", 1, "--expect-text", "é")["ids"] == list("é".encode())
    assert "is 'é', not the expected ''" in refusal("benchmark", "--model-root", endless, *chat, 2, "--expect-text=")


@pytest.mark.parametrize(
    ("option", "wrong", "actual"), [("--expect-text", "ok", "'k'"), ("--expect-token-ids", "107", "the ids '107,258'")]
)
def test_the_wrong_output_is_invalid(brief, option, wrong, actual):
    line = refusal("benchmark", "--model-root", brief, "--prompt", "o", *ARMS, option, wrong)
    assert f"the output is {actual}, not the expected '{wrong}', so no arm is valid" in line


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--chat"], "--chat needs --prompt"),
        (["--prompt", "a", "--prompt-tokens", 2], "--prompt-tokens"),
        (["--prompt", "a", "--full-depth"], "--prompt does not go with --full-depth"),
        (["--expect-text", "a", "--full-depth"], "--expect-text does not go with --full-depth"),
        (["--expect-token-ids", "1", "--generated-routes"], "changes the output"),
        (["--expect-token-ids", "1,x"], "'x'"),
        (["--arm", "K3_SPEC=0"], "--arm knows cache, read-ahead"),
    ],
)
def test_the_benchmark_refuses_what_cannot_be_checked(arguments, complaint):
    assert complaint in refusal("benchmark", *arguments, status=2, env={"DELTAFIN_ROOT": str(TINY)})


def test_the_benchmark_refuses_an_empty_prompt():
    assert "the prompt is empty" in refusal("benchmark", "--model-root", TINY, "--prompt", "")


def test_serve_takes_its_options_and_its_model_name():
    with served(
        "--host", "127.0.0.1", "--max-tokens", 9, "--queue", 2, "--max-request-bytes", 1024, model=TINY
    ) as server:
        answer = server.chat("Hi", model="deltafin-kimi-k3", max_tokens=100)
    assert (answer["model"], answer["usage"]["completion_tokens"]) == ("deltafin-kimi-k3", 9)
