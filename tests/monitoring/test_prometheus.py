"""A real Prometheus scrapes the front, and answers the dashboards' queries and the alert rules."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fronts import http_client, running_front
from tests.support.peers import peer
from tests.support.replicas import running_replicas
from tests.support.servers import ROOT, free_port, launched, wait_for

pytestmark = pytest.mark.slow

MONITORING = ROOT / "deploy/monitoring"
VARIABLES = {"$job": "ours", "$__rate_interval": "5m", "$service": "ours"}


@pytest.fixture(scope="module")
def scraped(tiny_model, tmp_path_factory):
    """A client of Prometheus's API, once it has scraped before and after some traffic, and the replicas."""
    program, folder, port = peer("prometheus/bin/prometheus"), tmp_path_factory.mktemp("data"), free_port()
    with running_replicas(tiny_model(), 2, speculate=3) as replicas:
        sockets = tuple(replica.socket_path for replica in replicas)
        with running_front(sockets[0], tiny_model(), replica_sockets=sockets) as front:
            target = {"targets": [front.base_url.netloc.decode()], "labels": {"container": "ours"}}
            config = {
                "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
                "rule_files": [str(MONITORING / "alerts.yml")],
                "scrape_configs": [{"job_name": "ours", "static_configs": [target]}],
            }
            (folder / "config.yml").write_text(json.dumps(config))
            flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
            with (
                launched(program, *flags, f"--web.listen-address=127.0.0.1:{port}") as process,
                http_client(f"http://127.0.0.1:{port}/api/v1") as prometheus,
            ):
                process.wait_for_log("ready to receive web requests")
                for _ in range(2):  # a rate needs two values
                    sent = send_traffic(front)
                    wait_for(lambda sent=sent: values(prometheus, "tgi_request_count") == [sent], "a scrape")
                yield prometheus, replicas


def send_traffic(front):
    """Returns the count of all requests so far."""
    bodies = [{"inputs": "1234 " * 15, "parameters": {"max_new_tokens": 20 + 9 * n}} for n in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda body: front.post("/generate", json=body), [*bodies, {}]))
    return float(re.search(r"^tgi_request_count (.+)", front.get("/metrics").text, re.MULTILINE)[1])


def values(prometheus, query):
    for variable, value in VARIABLES.items():
        query = query.replace(variable, value)
    reply = prometheus.get("/query", params={"query": query}).raise_for_status()
    numbers = [float(each["value"][1]) for each in reply.json()["data"]["result"]]
    return [number for number in numbers if math.isfinite(number)]


def empty_panels(prometheus, dashboard):
    panels = json.loads(dashboard.read_text())["panels"]
    queries = [(panel["title"], each.get("expr")) for panel in panels for each in panel.get("targets", ())]
    assert len(queries) > 10
    return {title for title, query in queries if query and not values(prometheus, query)}


def rules(prometheus):
    return {rule["name"]: rule for rule in prometheus.get("/rules").json()["data"]["groups"][0]["rules"]}


def test_every_panel_of_our_dashboard_has_data(scraped):
    assert empty_panels(scraped[0], MONITORING / "dashboard.json") == set()


def test_tgis_dashboard_lacks_only_the_time_to_concatenate_caches(scraped):
    empty = empty_panels(scraped[0], peer("src/tgi/assets/tgi_grafana.json"))
    assert empty == {"Batch Concat quantiles", "Batch Concat latency"}


def test_the_rules_load_name_real_metrics_and_notice_a_dead_replica(scraped):
    prometheus, replicas = scraped
    wait_for(lambda: all(rule["health"] == "ok" for rule in rules(prometheus).values()), "the rules")
    for name in re.findall(r"\b(?:tgi|neuron_shard)_\w+", (MONITORING / "alerts.yml").read_text()):
        assert values(prometheus, name), name
    assert rules(prometheus)["NeuronShardReplicaDown"]["state"] == "inactive"
    replicas[1].server.stop(None).wait()
    [alert] = wait_for(lambda: rules(prometheus)["NeuronShardReplicaDown"]["alerts"], "the alert")
    assert alert["annotations"]["summary"].startswith("Replica 1 of")
