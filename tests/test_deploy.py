"""The deployment files against the server and each other. `make deploy-check` builds and validates them."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.serve import serve
from support.served import DIRECT, served

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
OBJECTS = {
    each["kind"]: each["spec"]
    for path in DEPLOY.glob("kubernetes/*.yaml")
    for each in yaml.safe_load_all(path.read_text())
}
POD = OBJECTS["Deployment"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
IMAGE_VARIABLES = dict(re.findall(r"(NYBBLE_SERVE_\w+)=(\S+)", DOCKERFILE))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(write_checkpoint(tmp_path_factory.mktemp("model")), "--device=cpu", "--api-keys=k") as server:
        yield server


def settings(monkeypatch, variables):
    """What `serve` makes of them, in the image."""
    for name, value in (IMAGE_VARIABLES | variables).items():
        monkeypatch.setenv(name, value)
    return serve.make_context("serve", []).params


def healthcheck(**variables):
    command = [sys.executable, "-IS", DEPLOY / "healthcheck.py"]
    return subprocess.run(command, env=IMAGE_VARIABLES | variables, capture_output=True, text=True)


def test_the_pod_fits_its_server(monkeypatch):
    given = settings(monkeypatch, {each["name"]: each.get("value", "k") for each in CONTAINER["env"]})
    assert given["api_keys"] and given["host"] == "0.0.0.0"
    assert given["tp"] == CONTAINER["resources"]["limits"]["nvidia.com/gpu"]
    assert CONTAINER["ports"] == [{"name": "http", "containerPort": given["port"]}]
    pause = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert POD["spec"]["terminationGracePeriodSeconds"] >= pause + given["grace_period"] + 5
    assert f"USER {POD['spec']['securityContext']['runAsUser']}:" in DOCKERFILE
    labels = POD["metadata"]["labels"]
    assert OBJECTS["Service"]["selector"] == labels
    for kind in ("Deployment", "PodMonitor", "PodDisruptionBudget"):
        assert OBJECTS[kind]["selector"] == {"matchLabels": labels}


@pytest.mark.parametrize("name", ["cuda", "cpu"])
def test_compose_fits_its_server_and_publishes_on_loopback(monkeypatch, name):
    defaults = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", (DEPLOY / "compose.yaml").read_text())
    service = yaml.safe_load(defaults)["services"][name]
    given = settings(monkeypatch, {key: str(value) for key, value in service["environment"].items() if value})
    assert given["device"] == name
    assert service["ports"] == [f"127.0.0.1:{given['port']}:{given['port']}"]
    assert int(service["stop_grace_period"].removesuffix("s")) >= given["grace_period"] + 5


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_a_probe_needs_no_key(server, probe):
    with server.open(CONTAINER[probe]["httpGet"]["path"]) as response:
        assert response.status == 200


def test_the_autoscalers_metrics_come_from_a_scrape(server):
    (endpoint,) = OBJECTS["PodMonitor"]["podMetricsEndpoints"]
    keys = next(each for each in CONTAINER["env"] if each["name"] == "NYBBLE_API_KEYS")
    assert endpoint["authorization"]["credentials"] == keys["valueFrom"]["secretKeyRef"]
    scrape = urllib.request.Request(server.url + endpoint["path"], headers={"Authorization": "Bearer k"})
    with DIRECT.open(scrape) as response:
        names = [family.name for family in text_string_to_metric_families(response.read().decode())]
    (rule,) = yaml.safe_load((DEPLOY / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    selected = [name for name in names if re.fullmatch(rule["seriesQuery"].split('"')[1], name)]
    renamed = {
        re.sub(rule["name"]["matches"], rule["name"]["as"].replace("${1}", r"\1"), n) for n in selected
    }
    assert renamed == {
        each["pods"]["metric"]["name"] for each in OBJECTS["HorizontalPodAutoscaler"]["metrics"]
    }


def test_the_health_check_follows_the_variables(server):
    port = server.url.rpartition(":")[2]
    assert healthcheck(NYBBLE_SERVE_PORT=port).returncode == 0
    mistaken = healthcheck(NYBBLE_SERVE_PORT=port, NYBBLE_SERVE_SSL_CERTFILE="cert.pem")
    assert mistaken.returncode == 1 and f"No answer on port {port}: [SSL" in mistaken.stderr


def test_the_health_check_fails_on_an_error_status():
    class Stalled(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503, f"stalled at {self.path}")

    with HTTPServer(("127.0.0.1", 0), Stalled) as stalled:
        threading.Thread(target=stalled.handle_request, daemon=True).start()
        checked = healthcheck(NYBBLE_SERVE_PORT=str(stalled.server_port))
    assert checked.returncode == 1 and "503" in checked.stderr and "stalled at /health" in checked.stderr


def test_the_build_arguments_choose_extras():
    requirement = runpy.run_path(DEPLOY / "requirement.py")["requirement"]
    assert requirement("cpu", "") == "."
    assert requirement("cpu", "ray") == ".[ray]"
    assert requirement("cuda13", "Ray, cublas") == ".[cuda13,ray,cublas13]"
    for variant, extras in [("cuda11", ""), ("cpu", "cublas"), ("cuda12", "cublas13"), ("cuda12", "rey")]:
        with pytest.raises(SystemExit, match=f"'{extras or variant}'"):
            requirement(variant, extras)


def test_a_build_is_sent_every_source_and_no_secret(tmp_path):
    if not shutil.which("buildah") or os.geteuid():
        pytest.skip("this needs Buildah, and root")
    context, output = tmp_path / "context", tmp_path / "output"
    sent = ["pyproject.toml", "models/formats/awq.py", "server/page/chat.js", "bake/config.json"]
    kept = [
        ".env",
        ".git/config",
        "gpu/__pycache__/a.pyc",
        "models/llama/a.safetensors",
        "bake/a.safetensors",
    ]
    for name in (*sent, *kept):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).touch()
    (context / ".dockerignore").write_text((ROOT / ".dockerignore").read_text())
    (context / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
    buildah = ["buildah", "--storage-driver=vfs", f"--root={tmp_path}/storage"]
    subprocess.run([*buildah, "build", "--isolation=chroot", f"--output={output}", context], check=True)
    assert {str(path.relative_to(output)) for path in output.rglob("*") if path.is_file()} == set(sent)


def test_every_source_folder_is_allowed_into_a_build():
    for folder in re.findall(
        r'^"nybble[.\w]*" = "(\w+)', (ROOT / "pyproject.toml").read_text(), re.MULTILINE
    ):
        assert f"!{folder}" in (ROOT / ".dockerignore").read_text().split()
