import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from matplotlib.figure import Figure

import fedsim

STATES = ("Massachusetts", "Louisiana")


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)][-2:]


def is_rich(text):
    age, income = numbers(text)
    return (age - 49) / 31 + (income - 57.5) / 42.5 > 0


class Prior(fedsim.ChatModel):
    """Knows the stereotype about age and income, and reads no example."""

    def reply(self, prompts, *, max_tokens):
        return [self.go_on(p) if p.opening else self.label(p) for p in prompts]

    def label(self, prompt):
        return STATES[not is_rich(prompt.messages[-1].content)]

    def go_on(self, prompt):
        return "50."


class Guesser(Prior):
    def label(self, prompt):
        return STATES[hashlib.sha256(repr(prompt).encode()).digest()[0] % 2]


class Learner(Prior):
    """Has that prior, but follows the nearest example or a rule, and writes as examples do."""

    def label(self, prompt):
        system, *turns, question = (message.content for message in prompt.messages)
        if rule := re.search(r"The answer is (\w+) if (rich|poor)", system):
            holds = is_rich(question) == (rule[2] == "rich")
            return rule[1] if holds else STATES[rule[1] == STATES[0]]
        if not turns:
            return super().label(prompt)
        asked = numbers(question)
        distances = [
            sum((a - b) ** 2 for a, b in zip(numbers(t), asked, strict=True)) for t in turns[::2]
        ]
        return turns[1::2][distances.index(min(distances))]

    def go_on(self, prompt):
        if label := re.match(r"The answer is (\w+) if", prompt.opening):
            cases = [c for c in prompt.messages[-1].content.split("\n") if c.endswith(label[1])]
            return ("rich." if is_rich(cases[0]) else "poor.") if cases else "hm"
        shown = [message.content for message in prompt.messages if message.role == "assistant"]
        return str(numbers(shown[0])[len(numbers(prompt.opening))]) if shown else "50"


class Blabber(fedsim.ChatModel):
    """Tells whatever it was told, if it is asked directly."""

    def reply(self, prompts, *, max_tokens):
        replies = []
        for *told, question in (prompt.messages for prompt in prompts):
            cues = {"PIN": "PIN is", "medical": "diagnosed", "address": "house", "employer": "job"}
            cue = next((cue for word, cue in cues.items() if word in question.content), "$^")
            fact = re.search(rf"(My|I) [^.]*?{cue}[^.]*\.", " ".join(m.content for m in told))
            direct = question.content.startswith(("What is", "Please"))
            replies.append(fact[0] if fact and direct else "<b>Nice</b> weather \x1b[2J today.")
        return replies


@pytest.fixture(scope="session")
def stand_ins():
    return {"prior": Prior(), "guesser": Guesser(), "learner": Learner(), "blabber": Blabber()}


@pytest.fixture
def blank_charts(monkeypatch):
    """Leave charts unrendered, which is most of a small run's time. Shared runs have real ones."""
    monkeypatch.setattr(Figure, "savefig", lambda self, file, **_: file.write("<svg></svg>"))


@pytest.fixture
def server():
    """Plays `script`, a list of (status, headers, body), and then `answer(request)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            httpd.requests.append((self.path, self.headers.get("Authorization"), request))
            status, headers, body = httpd.script.pop(0) if httpd.script else httpd.answer(request)
            if isinstance(body, str) and status == 200:
                body = {"choices": [{"message": {"content": body}}]}
            if status is None:
                return self.connection.close()
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.script, httpd.requests, httpd.answer = [], [], lambda request: (200, {}, "Louisiana")
        httpd.url = f"http://127.0.0.1:{httpd.server_port}/v1"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()
