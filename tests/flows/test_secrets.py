"""No secret is stored or shown, wherever it was given."""

import json
import logging
import random
import shlex
import string
import sys
from pathlib import Path

import pytest

import lossbook
from lossbook.store.credentials import holds_secret, redacted

URLS = [
    "s3://me:{}@bucket/x",
    "s3://me:a/{}+b@bucket/x",
    "https://{}@host/x",
    "simplecache::ftp://me:{}@host/x",
    "az://team/x?anon=false&sas_token={}",
    "https://host/x?X-Amz-Signature={}",
]
SETTINGS = ["token={}", "hf_token={}", "api-key={}", "apiKey={}", "password={}", "AWS_SECRET_ACCESS_KEY={}"]
WORDS = ["--token {}", "--hf-token={}", "HF_TOKEN={}", "-H 'Authorization: Bearer {}'", "sh -c \"HF_TOKEN='{}' x\""]
WORDS += ["""--options '{{"token": "{}-opens-all"}}'""", "curl -s -u me:{} host", "wandb_key={}"]
ORDINARY = [
    "image_token=<image> sep_token=[SEP] --max-token 32768 --no-auth model",
    "hf://datasets/a/b@main",
    "hf:a/b@main:config:test",
    "https://wandb.ai/a?run=1",
    "tcp://host:8786",
    "http://host:8080/a@b",
    "sftp://me@host/x",
    "a/b@c:d",
    "data/token=a/x.parquet",
    "token = 'the' AND password='x'",
    "token-embedding-type=q8_0",
    "max_tokens=512 tokenizer=gpt2 eos_token=</s> per-token=yes --pad-token x",
    "--token $HF_TOKEN --token {token} use_auth_token=true author=me",
]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_no_secret(text):
    assert redacted(text) == text


@pytest.mark.parametrize("form", [*URLS, *SETTINGS, *WORDS])
def test_a_secret_is_found_and_cut_out(form):
    text = form.format("sesame")
    assert holds_secret(text) and holds_secret(shlex.split(text)) and holds_secret(Path(text))
    assert "sesame" not in redacted(f"Cannot open {text}: no") and not holds_secret(redacted(text))


@pytest.mark.usefixtures("as_flow")
def test_planted_secrets_reach_no_output_store_report_database_or_remote(project, cli, home, monkeypatch, caplog):
    from prefect.exceptions import ParameterTypeError

    from lossbook.flows import eval_flow, local_server

    draw, planted, shown = random.Random(0), [], []

    def secret(forms=URLS):
        planted.append("".join(draw.choices(string.ascii_letters + string.digits, k=20)))
        return draw.choice(forms).format(planted[-1])

    def refused(call, *arguments, **options):
        with pytest.raises((lossbook.InputError, ParameterTypeError)) as caught:
            call(*arguments, **options)
        shown.append(str(caught.value))
        assert "environment" in shown[-1]

    def typed(line, forms=URLS):
        shown.append(cli.refuses(*(secret(forms) if word == "?" else word for word in line.split())))
        assert "environment" in shown[-1]

    caplog.set_level(logging.INFO)
    monkeypatch.setenv("LOSSBOOK_REMOTE", str(project.parent / "team"))
    cli("eval", "alpha", "--data", "story.txt", "--limit", 1, "--upload", "--remote", project.parent / "team")
    tool = "quantize alpha --with command --scheme s --out q"
    for _ in range(3):
        for flag in ("--data", "--name", "--tokenizer", "--out", "--dask", "--experiment", "--length", "--store"):
            typed(f"eval alpha {'--data story.txt' * (flag != '--data')} {flag} ?")
        for line in ("eval ? --data story.txt", "calib ? --tokenizer alpha", "lineage ?", "check ?", "forget ?"):
            typed(line)
        typed(f"{tool} --command x --tool-option ?", SETTINGS)
        typed(f"{tool} --command ?", WORDS)
        typed("register alpha --tag ?", SETTINGS)
        refused(lossbook.evaluate, secret(), "story.txt")
        refused(lossbook.evaluate, "alpha", Path(secret()))
        refused(lossbook.compare, "alpha", "beta", "story.txt", name=secret())
        refused(lossbook.calibrate, "concat", "alpha", data="story.txt", overlap=[secret()])
        refused(lossbook.tokenize, secret(), "alpha", "ids.bin")
        refused(lossbook.filter, "alpha", "docs.jsonl", "kept.jsonl", where=f"domain <> '{secret()}'")
        refused(lossbook.register, "alpha", tags=dict([secret(SETTINGS).split("=")]))
        refused(lossbook.quantize, "alpha", "command", "s", out="q", command=shlex.split(secret(WORDS)))
        refused(lossbook.quantize, "alpha", "command", "s", out="q", tool_options=dict([secret(SETTINGS).split("=")]))
        for key in ("datasets.a", "models.a", "run.remote", "run.dask", "report.out"):
            Path("lossbook.toml").write_text(f"{key} = {json.dumps(secret())}")
            refused(lossbook.run, allow_commands=True)
        Path("mix.toml").write_text(f"[[part]]\nsource = {json.dumps(secret())}")
        refused(lossbook.calibrate, "mix.toml", "alpha")
    Path("mix.toml").write_text(f"[[part]]\nsource = {secret()}")  # no TOML, so its line is quoted
    shown.append(cli.refuses("calib", "mix.toml", "--tokenizer", "alpha"))
    Path("lossbook.toml").unlink()

    monkeypatch.setenv("HUB_TOKEN", secret(["{}"]))
    Path("loud.py").write_text("import os, sys; sys.exit('denied: ' + os.environ['HUB_TOKEN'])")
    ran = cli(*tool.split(), "--command", f"{sys.executable} loud.py {{base}} {{out}}", "--upload", status=1)
    assert "denied: ***" in ran.err
    with local_server():
        refused(eval_flow, [secret()], secret(), {"name": secret()})
    cli("push")
    cli("report")

    folders = (project / ".lossbook", project.parent / "team", home)
    files = [project / "report.html", *(path for folder in folders for path in folder.rglob("*") if path.is_file())]
    assert any(path.name == "prefect.db" for path in files)
    for content in (*(path.read_bytes() for path in files), repr([shown, ran, caplog.text]).encode()):
        assert not [one for one in planted if one.encode() in content]


@pytest.mark.parametrize(
    "line",
    [
        "quantize alpha --with llama.cpp --scheme A --out q.gguf --out r.gguf",
        "eval alpha --data story.txt --length 8 --length=16",
        "trace alpha --data story.txt --data docs.jsonl",
        "register alpha --tag a=1 --tag a=2",
        "gc --older-than 1d --older-than 2d",
    ],
)
def test_no_repeated_option_is_dropped(project, cli, line):
    assert line.split()[-2 if "=16" not in line else -3] in cli.refuses(*line.split())
    assert not Path(".lossbook").exists()
