import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from dataservice.cli.serve import serve
from dataservice.config import files

ROOT = Path(__file__).resolve().parents[1]
KUBERNETES = ROOT / "deploy" / "kubernetes"
KUSTOMIZATION = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())
MANIFESTS = {
    manifest["kind"]: manifest
    for manifest in (yaml.safe_load((KUBERNETES / name).read_text()) for name in KUSTOMIZATION["resources"])
}
POD = MANIFESTS["Deployment"]["spec"]["template"]
CONTAINER = POD["spec"]["containers"][0]
VARIABLES = {parameter.envvar for parameter in serve.params}


def validate(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)


@pytest.mark.parametrize("kind", MANIFESTS)
def test_a_manifest_fits_the_kubernetes_schema(kind):
    validate(MANIFESTS[kind])


def test_the_schema_check_would_catch_a_misspelt_field():
    with pytest.raises(kubernetes_validate.ValidationError):
        validate({**MANIFESTS["Service"], "spec": {"clusterIp": "None"}})


def test_the_manifests_refer_to_one_another():
    labels, service = POD["metadata"]["labels"], MANIFESTS["Service"]["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"] == MANIFESTS["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert service["ports"][0]["targetPort"] == CONTAINER["ports"][0]["name"]
    target = MANIFESTS["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == MANIFESTS["Deployment"]["metadata"]["name"]
    token = next(each for each in CONTAINER["env"] if each["name"] == "DATASERVICE_TOKEN")
    assert token["valueFrom"]["secretKeyRef"]["name"] == MANIFESTS["Secret"]["metadata"]["name"]
    assert not {"data", "stringData"} & MANIFESTS["Secret"].keys()


def test_the_pods_config_loads_and_their_variables_are_flags():
    assert list(files.load(KUBERNETES / "config.yaml").config.loaders) == ["images-train"]
    assert {each["name"] for each in CONTAINER["env"]} <= VARIABLES


def test_the_probes_and_the_images_health_check_pass_only_on_a_live_server(serve):
    server = serve(None, token="secret", workers=1)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.request("GET", CONTAINER[probe]["httpGet"]["path"], headers={"Authorization": ""}).is_success

    def check():
        environment = {**os.environ, "DATASERVICE_PORT": str(server.port)}
        return subprocess.run([sys.executable, ROOT / "deploy/healthcheck.py"], env=environment, capture_output=True)

    assert check().returncode == 0
    server.kill()
    assert check().returncode == 1


def test_compose_sets_only_variables_that_are_flags():
    for service in yaml.safe_load((ROOT / "compose.yaml").read_text())["services"].values():
        assert service["environment"].keys() <= VARIABLES


def composed(*flags, **variables):
    command = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(command[0]) or subprocess.run([*command, "version"], capture_output=True).returncode:
        pytest.skip("Docker Compose is not installed")
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables}
    output = subprocess.check_output([*command, *flags, "config", "--format", "json"], cwd=ROOT, env=environment)
    return json.loads(output)["services"]


def test_plain_compose_serves_the_demo_on_loopback():
    (service,) = composed().values()
    data = service["volumes"][0]
    assert shlex.join(service["command"]) == "serve"
    assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
    assert data["read_only"] and Path(data["source"]).is_dir()


def test_compose_serves_a_folder_to_other_machines_from_several_replicas(tmp_path):
    services = composed("--profile", "replicas", DATA=str(tmp_path), BIND="0.0.0.0")
    assert services["replica"]["deploy"]["replicas"] == 3
    for service in services.values():
        assert shlex.join(service["command"]) == "serve /data/"
        assert service["volumes"][0]["source"] == str(tmp_path)
        assert {port["host_ip"] for port in service["ports"]} == {"0.0.0.0"}
