import json

import pytest

from tests.support.fronts import running_front
from tests.support.shards import scripted_shard

pytestmark = pytest.mark.slow


def test_a_sweep_has_no_failed_request(run_tool, tiny_model, tmp_path):
    report = tmp_path / "report.json"
    shard = scripted_shard(tiny_model(), "Hello", max_input_tokens=512, max_total_tokens=600)
    with shard as socket_path, running_front(socket_path, tiny_model()) as client:
        run_tool(
            "guidellm",
            "run",
            *("--backend", f"kind=openai_http,target={client.base_url}"),
            *("--profile", "kind=sweep,sweep_size=3,max_concurrency=4"),
            *("--constraint", "kind=max_requests,count=6"),
            *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=12"),
            *("--tokenizer", f"kind=huggingface_auto,model={tiny_model()}"),
            *("--output", f"kind=json,path={report}"),
        )
    stages = [benchmark["requests"] for benchmark in json.loads(report.read_text())["benchmarks"]]
    assert [(len(each["successful"]), len(each["errored"])) for each in stages] == [(6, 0)] * 3
    assert {request["output_tokens"] for each in stages for request in each["successful"]} == {12}
