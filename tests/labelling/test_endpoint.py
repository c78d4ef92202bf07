"""Tests of the endpoint client against a mock server with reasoning models and faults."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from analysis.families.concepts import Rater
from dictlearn import UserError
from dictlearn.labelling.endpoint import Endpoint
from dictlearn.labelling.model_labels import Case, label_by_model

REASONING = "Okay, 7 is no answer"
# The message of a reasoning model, as (truncated, complete).
REASONING_FORMATS = {
    "field": ({"content": None, "reasoning": REASONING}, {"content": "3", "reasoning": REASONING}),
    "hidden": ({"content": ""}, {"content": "3"}),
    "tags": ({"content": f"<think>{REASONING}"}, {"content": f"<think>{REASONING}</think>\n3"}),
    "opening tag in the prompt": ({"content": REASONING}, {"content": f"{REASONING}</think>3"}),
    "parts": (
        {"content": [{"type": "thinking", "thinking": REASONING}]},
        {"content": [{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": "3"}]},
    ),
}


class MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        status, body = self.server.respond(request)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *arguments):
        pass


def build_response(content=None, finish_reason="stop", **fields):
    return 200, {"choices": [{"message": {"content": content, **fields}, "finish_reason": finish_reason}]}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def connect(server, tmp_path):
    """A function that sets the server's response function, and returns a new client with the same cache file."""

    def create_endpoint(respond):
        server.respond, server.requests = respond, []
        return Endpoint(f"http://127.0.0.1:{server.server_port}/v1", "mock", tmp_path / "answers.jsonl", 2)

    return create_endpoint


@pytest.mark.parametrize(("truncated", "complete"), REASONING_FORMATS.values(), ids=REASONING_FORMATS)
def test_rater_reads_answer_after_reasoning(connect, truncated, complete):
    def respond(request):
        if request["max_tokens"] < 500:
            return build_response(finish_reason="length", **truncated)
        return build_response(**complete)

    assert Rater.from_endpoint(connect(respond)).rate_passages("war", [*"abcd"]).tolist() == [3] * 4


def test_model_without_reasoning_keeps_small_limit(connect, server):
    endpoint = connect(lambda request: build_response("Yes, it", "length" if request["max_tokens"] < 9 else "stop"))
    assert endpoint.request_answers([*"abcd"], 3) == ["Yes, it"] * 4
    assert sorted(request["max_tokens"] for request in server.requests) == [3, 3, 3, 3, 1024]


@pytest.mark.parametrize(
    ("rejected", "expected"),
    [
        (["max_tokens"], {"max_completion_tokens": 3, "temperature": 0}),
        (["max_tokens", "temperature"], {"max_completion_tokens": 3}),
        (["max_tokens", "max_completion_tokens"], {"temperature": 0}),
    ],
)
def test_rejected_parameters_are_replaced_and_remembered(connect, server, rejected, expected):
    def respond(request):
        names = [name for name in rejected if name in request]
        return (400, {"error": {"message": f"Unsupported parameter: {names[0]}"}}) if names else build_response("yes")

    endpoint = connect(respond)
    assert endpoint.request_answers(["a"], 3) == endpoint.request_answers(["b"], 3) == ["yes"]
    assert len(server.requests) == len(rejected) + 2
    assert {name: value for name, value in server.requests[-1].items() if name not in ("model", "messages")} == expected


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((200, {"error": {"message": "upstream error"}}), "upstream error"),
        ((200, {"choices": []}), "expected a chat completion"),
        ((200, {"choices": [{"message": None}]}), "expected a chat completion"),
        ((200, "<html>"), "expected a chat completion"),
        ((400, {"error": {"message": "the prompt has too many tokens"}}), "too many tokens"),
        (build_response(" \n"), "no complete answer"),
        (build_response("Ye", "content_filter"), "content_filter"),
        (build_response(f"<think>{REASONING}", "length"), "truncated"),
        (build_response(REASONING, "length"), "truncated"),
    ],
)
def test_failure_stops_job_early_and_is_not_cached(connect, server, response, message):
    questions = [*map(str, range(1000))]
    with pytest.raises(UserError, match=message):
        connect(lambda request: response).request_answers(questions, 3)
    assert len(server.requests) < len(questions) / 2
    assert connect(None).find_unanswered(questions) == questions


def test_cached_empty_answers_are_requested_again(connect, tmp_path):
    connect(lambda request: build_response("old")).request_answers(["a"], 3)
    path = tmp_path / "answers.jsonl"
    (key,) = json.loads(path.read_text())
    for cached, expected in ("", "new"), ("\n", "new"), ("<think>\nOkay", "new"), ("old", "old"):
        path.write_text(json.dumps({key: cached}))
        assert connect(lambda request: build_response("new")).request_answers(["a"], 3) == [expected]


def test_unusable_answers_are_not_cached(connect):
    cases = [Case(0, "explain", [*"abcdefghij"])]
    with pytest.raises(UserError, match="yes or no"):
        label_by_model(connect(lambda request: build_response("words")), cases)
    with pytest.raises(UserError, match="no number"):
        Rater.from_endpoint(connect(lambda request: build_response("words"))).rate_passages("war", ["a"])
    endpoint = connect(lambda request: build_response("Yes, 3"))
    assert label_by_model(endpoint, cases)[0][0].score == 0.5
    assert Rater.from_endpoint(endpoint).rate_passages("war", ["a"]).tolist() == [3]


def test_rare_failures_are_excluded_from_labels_and_scores(connect, capsys):
    def respond(request):
        question = request["messages"][0]["content"]
        if "filtered" in question:
            return build_response(finish_reason="content_filter")
        return build_response("a label" if question.isdigit() else verdicts[question.count("+")])

    verdicts, tests = ["No.", "Answer: yes"], ["filtered", "+1", "+2", "+3", "+4", *"56789"]
    cases = [Case(column, str(column) if column else "filtered", tests) for column in range(10)]
    labels, _ = label_by_model(connect(respond), cases)
    assert {column: label.score for column, label in labels.items()} == dict.fromkeys(range(1, 10), 1)
    assert "did not answer 1 of" in capsys.readouterr().err
