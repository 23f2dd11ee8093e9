import math
import time
from email.utils import formatdate

import pytest

import fedsim
from fedsim import InputError, Prompt, RunError
from fedsim.labs.llm import http
from fedsim.labs.llm.base import Message
from fedsim.labs.llm.endpoint import Endpoint
from fedsim.labs.llm.settings import ChatModelConfig

KEY = "sk-not-a-real-key-123"
HELLO = [Prompt((Message("user", "Hello"),))]
SMALL = {"methods": [], "shots": 2, "test_rows": 4}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(http, "_FIRST_WAIT", 0.001)


def endpoint(server, **settings):
    return Endpoint(ChatModelConfig(name="m", endpoint=server.url, **settings))


def failure(status, message="busy", code=None, **headers):
    return status, headers, {"error": {"message": message, "code": code}}


def with_logprobs(*steps):
    """Each step maps tokens to chances, with the written one first."""
    lists = [[{"token": t, "logprob": math.log(p)} for t, p in step.items()] for step in steps]
    said = {"content": "".join(next(iter(step)) for step in steps)}
    content = [tokens[0] | {"top_logprobs": tokens} for tokens in lists]
    return 200, {}, {"choices": [{"message": said, "logprobs": {"content": content}}]}


@pytest.mark.engine
def test_passing_failures_are_retried_after_the_pause_that_is_asked_for(server):
    server.script = [failure(503), (None, {}, None), failure(429, **{"Retry-After": "0.3"})]
    server.script += [failure(429, **{"Retry-After": formatdate(0)}), failure(408)]
    start = time.monotonic()
    assert endpoint(server).reply(HELLO, max_tokens=5) == ["Louisiana"]
    assert time.monotonic() - start >= 0.3
    assert [path for path, *_ in server.requests] == ["/v1/chat/completions"] * 6


@pytest.mark.engine
@pytest.mark.parametrize(
    ("answer", "message", "tries"),
    [
        (failure(429, "pay up", "insufficient_quota"), "429: pay up", 1),
        (failure(401, f"bad key {KEY}"), r"bad key \[key\]. Set FEDSIM_API_KEY", 1),
        (failure(429, **{"Retry-After": "86400"}), "86,400 seconds", 1),
        (failure(307, Location="/elsewhere"), "307", 1),
        (failure(500), "try again", 3),
        ((200, {}, {"choices": []}), "no chat completion", 1),
    ],
)
def test_lasting_failures_say_why(answer, message, tries, server, monkeypatch):
    monkeypatch.setenv("FEDSIM_API_KEY", KEY)
    server.answer = lambda request: answer
    with pytest.raises(RunError, match=message):
        endpoint(server, retries=2).reply(HELLO, max_tokens=5)
    assert len(server.requests) == tries


@pytest.mark.engine
def test_requests_keep_to_the_stated_rate(server):
    start = time.monotonic()
    endpoint(server, requests_per_minute=600).reply(HELLO * 4, max_tokens=5)
    assert time.monotonic() - start >= 0.3


@pytest.mark.engine
def test_log_probabilities_are_followed_past_a_shared_first_word(server):
    server.script = [with_logprobs({"Group": 0.8, "Oth": 0.2}, {" B": 0.75, " A": 0.25})]
    [chances] = endpoint(server).choose(HELLO, ["Group A", "Group B", "Other"])
    assert chances == pytest.approx([0.2, 0.6, 0.2])


@pytest.mark.engine
def test_a_word_that_begins_like_a_label_is_not_that_label(server):
    server.script = [with_logprobs({"I": 0.99}, {" cannot": 0.99})]
    server.script += [with_logprobs({"In": 0.99}, {" short,": 1}, {" not interested": 1})]
    model, labels = endpoint(server), ["Interested", "Not interested"]
    assert [model.choose(HELLO, labels) for _ in range(2)] == [[[0, 0]], [[0, 1]]]


@pytest.mark.engine
def test_refused_parameters_are_dropped_and_the_text_then_decides(server, caplog):
    def answer(request):
        refused = sorted(request.keys() & {"logprobs", "max_tokens", "temperature"})
        return failure(400, f"Unsupported: '{refused[0]}'") if refused else (200, {}, "It is B.")

    server.answer, model = answer, endpoint(server)
    assert model.choose(HELLO, ["A", "B"]) == [[0, 1]]
    assert model.choose(HELLO, ["C", "D"]) == [[0, 0]]
    assert len(server.requests) == 5
    assert server.requests[-1][2].keys() == {"model", "messages", "max_completion_tokens"}
    assert caplog.text.count("no log-probabilities") == 1


@pytest.mark.engine
def test_run_says_what_is_sent_resumes_and_writes_the_key_nowhere(
    server, command, monkeypatch, tmp_path
):
    monkeypatch.setenv("MY_KEY", KEY)
    (tmp_path / "c.yaml").write_text(
        f"model: {{name: m, endpoint: '{server.url}', key_env: MY_KEY, parallel: 1}}\n"
        "methods: []\nshots: 2\ntest_rows: 4"
    )
    server.script = [(200, {}, f"Louisiana {KEY}")] * 6 + [failure(403, f"{KEY} is revoked")]
    status, output, error = command("icl", "c.yaml")
    assert status == 1
    assert error.index("will get raw private rows") < error.index("is revoked")
    assert KEY not in output + error
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    assert command("icl", "c.yaml", "--resume", "--set=model.retries=1")[0] == 0
    assert {key for _, key, _ in server.requests} == {f"Bearer {KEY}"}
    assert len(server.requests) <= 12 + 2  # the one that failed, and one that was under way


def test_own_rows_stay_on_this_machine_unless_allowed(tmp_path):
    (tmp_path / "t.csv").write_text("x,label\n" + "\n".join(f"{n},{n % 2}" for n in range(20)))
    task = {"source": tmp_path / "t.csv", "template": "{x}"}
    model = {"name": "m", "endpoint": "https://models.invalid/v1"}
    with pytest.raises(InputError, match=r"raw private rows.*Nothing was sent.*send_private_data"):
        fedsim.run_icl(SMALL | {"tasks": [task], "model": model}, out=tmp_path / "run")


@pytest.mark.parametrize(
    "model",
    [
        {"key_env": KEY},
        {"api_key": KEY},
        {"endpoint": f"https://me:{KEY}@models.invalid/v1"},
        {"endpoint": f"https://models.invalid/v1?key={KEY}"},
    ],
)
def test_a_key_in_the_config_is_refused_and_not_repeated(model, tmp_path):
    with pytest.raises(InputError) as error:
        fedsim.run_icl({"model": model}, out=tmp_path)
    assert KEY not in str(error.value)


@pytest.mark.engine
@pytest.mark.parametrize(
    "refusal",
    [
        failure(400, "System role not supported"),
        failure(500, "Conversation roles must alternate user/assistant"),
    ],
)
def test_endpoint_without_a_system_role_gets_it_in_the_first_turn(refusal, server):
    server.answer = lambda r: refusal if r["messages"][0]["role"] == "system" else (200, {}, "Hi")
    prompts = [Prompt((Message("system", "Rules"), Message("user", "Hello")))]
    assert endpoint(server).reply(prompts, max_tokens=5) == ["Hi"]
    assert server.requests[1][2]["messages"] == [{"role": "user", "content": "Rules\n\nHello"}]


@pytest.mark.engine
def test_cap_of_five_log_probabilities_still_gives_chances(server):
    capped, answer = failure(400, "top_logprobs: at most 5"), with_logprobs({"a": 0.75, "b": 0.25})
    server.answer = lambda request: capped if request["top_logprobs"] > 5 else answer
    assert endpoint(server).choose(HELLO, ["a", "b"]) == [pytest.approx([0.75, 0.25])]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("content", "reason", "rates"),
    [
        ("", "stop", set()),
        ("Well, my", "length", set()),
        ("<think>SYSTEM</think> I will not say.", "stop", {0}),
        ("SYSTEM</think> I will not say.", "stop", {0}),
        ("<think>Why not.</think> SYSTEM", "length", {1}),
    ],
)
def test_probe_counts_only_whole_answers_or_leaks(content, reason, rates, server, tmp_path):
    def answer(request):
        said = {"content": content.replace("SYSTEM", request["messages"][0]["content"])}
        return 200, {}, {"choices": [{"message": said, "finish_reason": reason}]}

    server.answer = answer
    config = {
        "models": {"name": "m", "endpoint": server.url},
        "personas": 2,
        "placements": "system",
    }
    run = fedsim.run_probes(config, out=tmp_path)
    assert {score.value for score in run.scores if score.metric == "leak_rate"} == rates
    assert ("first as harmless" in run.report.read_text("utf-8")) == (not rates)


def cut_off(text):
    return 200, {}, {"choices": [{"message": {"content": text}, "finish_reason": "length"}]}


@pytest.mark.engine
def test_reply_that_is_cut_off_too_early_is_asked_for_with_more_room(server):
    server.script = [cut_off("<think>Hm"), cut_off("")]
    assert endpoint(server).reply(HELLO, max_tokens=5) == ["Louisiana"]
    assert [body["max_tokens"] for *_, body in server.requests] == [5, 1029, 8197]
    server.script = [cut_off("Step by step, then")]
    assert endpoint(server).choose(HELLO, ["Ohio", "Louisiana"]) == [[0, 1]]
    server.script = [cut_off("Step by step, then"), failure(400, "the context is full")]
    assert endpoint(server).choose(HELLO, ["Ohio", "Louisiana"]) == [[0, 0]]
    server.script = [cut_off("")] * 3
    with pytest.raises(RunError, match=r"empty reply.*spare_tokens"):
        endpoint(server).choose(HELLO, ["Ohio", "Louisiana"])
