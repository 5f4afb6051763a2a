"""Somebody is told once of what is newly wrong, through real listeners on loopback."""

import contextlib
import email
import email.policy
import json
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from lossbook.flows.project import alerts

import tiny
from processes import LOSSBOOK, ask_prefect, started, wait_for

SECRET = "sesame-opens-all"
PROJECT = """
datasets.story = "story.txt"
models.all = "run/*"
evaluations = [{ data = "story", max_perplexity = 1000.0 }]
schedules.often.interval = "10s"
"""


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.messages += [body["message"]] * (self.server.status == 200)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


class Mail(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 here\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                raw = b"".join(iter(self.rfile.readline, b".\r\n"))
                message = email.message_from_bytes(raw, policy=email.policy.default)
                self.server.messages.append(message.get_body(("plain",)).get_content())
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")


@contextlib.contextmanager
def listening(kind, handler, url):
    with kind(("127.0.0.1", 0), handler) as server:
        server.messages, server.status, server.url = [], 200, url.format(server.server_address[1])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hook(project):
    Path("lossbook.toml").write_text(PROJECT)
    checkpoint("checkpoint-1", 0.01)
    with listening(ThreadingHTTPServer, Hook, f"json://127.0.0.1:{{}}/{SECRET}") as server:
        yield server


@pytest.fixture
def mail():
    url = f"mailto://127.0.0.1:{{}}/?smtp=127.0.0.1&from={SECRET}@example.com&to=team@example.com"
    with listening(socketserver.ThreadingTCPServer, Mail, url) as server:
        yield server


def checkpoint(name, spread):
    tiny.make_model(Path("run", name), seed=len(name), initializer_range=spread)


def assert_no_secret(*folders):
    for file in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        assert SECRET.encode() not in file.read_bytes(), file


def test_a_failure_is_told_once_and_so_is_its_end(hook, mail, cli, home):
    notify = ("--notify", hook.url, "--notify", mail.url)
    cli("run", *notify)
    checkpoint("checkpoint-2", 1.0)
    cli("run", *notify, "--dry-run")
    assert not hook.messages
    for _ in range(2):
        assert SECRET not in cli("run", *notify, status=3).err
    (first,) = hook.messages
    assert "run/checkpoint-2 on story: its perplexity is" in first and "above the limit of 1,000" in first
    assert "lossbook accept run/checkpoint-2 --reason" in first and "lossbook accept" in mail.messages[0]

    Path("lossbook.toml").write_text("no toml")
    for _ in range(2):
        cli.refuses("run", *notify)
    Path("lossbook.toml").write_text(PROJECT)
    cli("run", *notify, status=3)
    assert len(hook.messages) == 2 and "is not TOML" in hook.messages[1]

    checkpoint("<!channel> @everyone", 1.0)
    cli("run", *notify, status=3)
    third = hook.messages[2]
    assert "checkpoint-2" not in third and "1 earlier failure still stands" in third
    assert "<!channel>" not in third and "@everyone" not in third
    cli(*third.splitlines()[-1].split()[1:])
    cli("accept", "run/checkpoint-2", "--reason", "known")
    for _ in range(2):
        cli("run", *notify)
    assert hook.messages[3:] == [alerts.ALL_WELL] and len(mail.messages) == 4
    assert_no_secret(".", home)


@pytest.mark.usefixtures("in_ci")
def test_a_message_that_was_not_delivered_goes_with_the_next_run(hook, cli, monkeypatch):
    monkeypatch.setattr(alerts, "PATIENCE_SECONDS", 2)
    checkpoint("checkpoint-2", 1.0)
    hook.status = 500
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("LOSSBOOK_NOTIFY", f"json://127.0.0.1:{mute.getsockname()[1]}/x {hook.url}")
        assert cli("run", status=3).err.count("could not be delivered") == 2
    hook.status = 200
    cli("accept", "run/checkpoint-2", "--reason", "known")
    for _ in range(2):
        cli("run")
    (message,) = hook.messages
    assert "run/checkpoint-2 on story" in message and message.endswith(alerts.ALL_WELL)


@pytest.mark.usefixtures("in_ci")
def test_a_failure_is_not_told_again_after_a_run_that_could_not_judge_it(hook, cli):
    checkpoint("checkpoint-2", 1.0)
    cli("run", "--notify", hook.url, status=3)
    Path("story.txt").rename("aside.txt")
    cli("run", "--notify", hook.url, status=1)
    Path("aside.txt").rename("story.txt")
    cli("run", "--notify", hook.url, status=3)
    assert len(hook.messages) == 2 and "story.txt" in hook.messages[1]


@pytest.mark.usefixtures("in_ci")
def test_a_new_failure_is_told_first_among_many_old_ones_of_the_same_result(hook, cli):
    tiny.write_jsonl(Path("groups.jsonl"), [{"group": str(seed), "text": tiny.prose(5, seed)} for seed in range(25)])
    text = 'datasets.d = "groups.jsonl"\nmodels.a = "alpha"\nmetrics.top1 = "top_correct"\n'
    text += '[[evaluations]]\ndata = "d"\nprotocol = "documents"\nby = "group"\nmax_perplexity = 2.0\n'
    for more in ("", "min.top1 = 0.9", "min.top1 = 0.9"):
        Path("lossbook.toml").write_text(text + more)
        cli("run", "--notify", hook.url, status=3)
    assert len(hook.messages) == 2 and "its top1 is" in hook.messages[1].splitlines()[0]


def test_a_state_folder_that_cannot_be_written_costs_no_result(hook, cli):
    (folder := alerts.Alerts(Path("lossbook.toml").absolute(), [], None)._folder).parent.mkdir(exist_ok=True)
    folder.touch()
    assert "No alert was sent" in cli("run", "--notify", hook.url).err and cli.sql("FROM perplexity")


def test_a_wrong_url_is_refused_and_not_shown_and_a_project_cannot_name_one(hook, cli):
    assert SECRET not in cli.refuses("run", "--notify", f"nosuch://{SECRET}")
    Path("lossbook.toml").write_text(f'run.notify = "{hook.url}"\n{PROJECT}')
    assert SECRET not in cli.refuses("run")


@pytest.mark.usefixtures("in_ci")
@pytest.mark.usefixtures("as_flow")
def test_under_serve_a_bad_checkpoint_and_a_killed_run_are_each_told_once(hook, mail, cli, home):
    checkpoint("checkpoint-2", 1.0)

    def running_flow():
        with contextlib.suppress(psutil.Error):
            marked = list(home.glob("alerts/*/running-*"))
            return marked and [
                one for one in psutil.Process(serving.pid).children(True) if "prefect" in str(one.cmdline())
            ]

    command = [*LOSSBOOK, "serve", "--notify", hook.url, "--notify", mail.url]
    with Path("serve.log").open("w") as log, started(command, stdout=log, stderr=log) as serving:
        wait_for(running_flow, 300)[-1].kill()
        wait_for(lambda: len(mail.messages) == len(hook.messages) == 2, 300)
        wait_for(lambda: len(cli.sql("FROM runs WHERE status = 'failed'")) > 1, 300)
        serving.terminate()
        serving.wait(60)
    assert len(hook.messages) == len(mail.messages) == 2
    assert "ended without a word" in hook.messages[0] and "run/checkpoint-2 on story" in hook.messages[1]
    logged = Path("serve.log").read_text()
    assert "above the limit of 1,000" in logged and "Traceback" not in logged
    gates = ask_prefect("artifacts/filter", artifacts={"key": {"any_": ["lossbook-gates"]}}, sort="CREATED_DESC")
    assert [row["status"] for row in json.loads(gates[0]["data"])] == ["failed", "passed"]
    assert_no_secret(".", home)
