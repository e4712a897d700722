"""Several models, and the life of the processes that run them."""

import os
import signal
import subprocess

import psutil
import pytest

from halfbyte.options import Options
from halfbyte.runtime import plan_for
from tests.formats import hub
from tests.server.running import HALFBYTE, serving, user, wait_until

ENDLESS = {"messages": [user("Count.")], "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, toy_gguf, toy_folder):
    folder = tmp_path_factory.mktemp("models")
    for name, target in {"a.gguf": toy_gguf, "b": toy_folder, "c.gguf": toy_gguf}.items():
        (folder / name).symlink_to(target)
    (folder / "broken.gguf").write_bytes(b"GGUF")
    return folder


def loaded(server):
    return sorted(model.name for model in server.ollama.ps().models)


def test_models_load_on_demand_and_the_least_recently_used_goes(folder, toy_gguf):
    with serving("--models-dir", folder, "--models-max", "2") as server:
        assert [model.id for model in server.openai.models.list()] == ["a", "c", "b"]
        assert loaded(server) == []
        for name in "abac":
            assert server.chat("Say: moon", model=name) == "moon"
        assert (loaded(server), len(server.children())) == (["a", "c"], 2)

        for name in ("d", str(toy_gguf), "../a.gguf", "broken"):
            reply = server.http.post("/v1/chat/completions", json={"model": name, "messages": [user("Hi")]})
            assert reply.status_code == 404
        assert server.ollama.generate("a", keep_alive=0).done_reason == "unload"
        assert loaded(server) == ["c"]
        server.ollama.generate("c", "Say: moon", keep_alive="100ms")
        wait_until(lambda: not server.children())


def test_memory_is_a_limit_too_and_a_model_in_use_stays(folder, toy_gguf):
    ram = plan_for(toy_gguf, Options(device="cpu", threads=1))[1].ram_bytes * 3 // 2
    with serving("--models-dir", folder, "--ram", ram, "--heartbeat", "0.05") as server:
        with server.http.stream("POST", "/v1/chat/completions", json=ENDLESS | {"model": "a"}) as first:
            wait_until(lambda: loaded(server) == ["a"])
            body = {"model": "c", "messages": [user("Say: moon")], "stream": True}
            with server.http.stream("POST", "/v1/chat/completions", json=body) as second:
                lines = first.iter_lines()
                assert not any("error" in next(lines) for _ in range(200))
                assert (loaded(server), len(server.children())) == (["a"], 1)
                first.close()
                assert b'"content":"moon"' in second.read()
        assert loaded(server) == ["c"]


def test_health_a_crash_and_sigterm(toy_gguf):
    with serving(toy_gguf, ready=False) as server:
        wait_until(server.children)[0].suspend()
        assert server.http.get("/health").status_code == 503
        assert server.http.get("/v1/models").json()["data"][0]["status"] == {"value": "loading"}
        server.children()[0].resume()
        wait_until(lambda: server.http.get("/health").status_code == 200)

        with server.http.stream(
            "POST", "/api/chat", json={**ENDLESS, "options": {"ignore_eos": True}}
        ) as reply:
            server.children()[0].kill()
            assert b'{"error":"the model\'s process' in reply.read()
        assert server.chat("Say: moon") == "moon"

        [child] = server.children()
        with server.http.stream("POST", "/v1/messages", json=ENDLESS) as reply:
            server.process.send_signal(signal.SIGTERM)
            assert b"shutting down" in reply.read()
        assert server.process.wait(30) == 0
        assert not child.is_running()


def test_an_engine_does_not_outlive_a_server_that_is_killed(toy_gguf):
    with serving(toy_gguf, ready=False) as server:
        [child] = wait_until(server.children)
        server.process.kill()
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "set --api-key"),
        (["--api-key", ""], "key is empty"),
        (["--ram", "1MiB"], "1 MiB"),
        (["--keep-alive", "soon"], "a duration such as 5m"),
    ],
)
def test_a_bad_start_is_one_line_and_a_failing_status(toy_gguf, tmp_path, flags, message):
    command = [*HALFBYTE, "serve", toy_gguf, "--port", "0", *flags]
    environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode != 0
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_port_in_use_is_named(toy, toy_gguf):
    port = toy.url.rpartition(":")[2]
    result = subprocess.run([*HALFBYTE, "serve", toy_gguf, "--port", port], capture_output=True, text=True)
    assert (result.returncode, f"cannot listen on 127.0.0.1 port {port}" in result.stderr) == (1, True)


def test_with_no_model_the_server_pulls_one_as_ollama_does(toy_gguf, tmp_path):
    with hub.serving() as mock:
        mock.repositories["ggml-org/gpt-oss-20b-GGUF"] = {"gpt-oss-20b-MXFP4.gguf": toy_gguf.read_bytes()}
        homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"), str(tmp_path))
        with serving(environment=homes | {"HF_ENDPOINT": mock.url, "HF_HUB_OFFLINE": "0"}) as server:
            named = {"model": "", "name": "gpt-oss:20b"}  # as Ollama's command line sends it
            assert server.http.post("/api/show", json=named).status_code == 404
            steps = list(server.ollama.pull("gpt-oss:20b", stream=True))
            assert steps[-1].status == "success"
            assert steps[-2].total >= steps[-2].completed > 0
            assert server.post("/api/show", **named)["details"]["family"] == "gptoss"
            assert [model.model for model in server.ollama.list().models] == ["gpt-oss:20b"]
            assert server.http.request("DELETE", "/api/delete", json=named).status_code == 403
