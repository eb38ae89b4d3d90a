"""Questions a second, against transformers 4's pipeline: python -m tests.benchmarks.answering

It needs transformers 4.47, so run it in .venv-neuron-image. The two take turns on the same questions, in
float32. Ours pays for HTTP and its clients. The pipeline is called in this process, one question after
another, as a worker of the inference toolkit calls it.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.answering.models import REAL
from tests.answering.oracle import assert_same_answers, load_pipeline
from tests.answering.questions import QUESTIONS
from tests.support.fronts import http_client
from tests.support.servers import NEURON_SHARD, launched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--questions", type=int, default=25, help="The last of the thirty are the longest.")
    args = parser.parse_args()
    cases = QUESTIONS[: args.questions]
    command = (*NEURON_SHARD, "serve", "--model-id", REAL, "--backend", "cpu", "--port", 0)
    with launched(*command) as server, ThreadPoolExecutor(args.clients) as pool:
        pipeline = load_pipeline(REAL)
        pipeline(question=cases[0][0], context=cases[0][1])
        with http_client(server.wait_for_log(r"curl '(http://\S+)/invocations")[1]) as client:

            def post(case):
                body = {"question": case[0], "context": case[1], "parameters": case[2]}
                return client.post("/invocations", json=body).json()

            sides = {
                "ours": lambda: list(pool.map(post, cases)),
                "pipeline": lambda: [pipeline(question=q, context=c, **more) for q, c, more in cases],
            }
            rates, answers = {name: [] for name in sides}, {}
            for _ in range(args.rounds):
                for name, ask_all in sides.items():
                    started = time.perf_counter()
                    answers[name] = ask_all()
                    rates[name].append(len(cases) / (time.perf_counter() - started))
                assert_same_answers(answers["ours"], answers["pipeline"])
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):.2f} questions/s ({min(each):.2f} to {max(each):.2f})")
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print(f"{args.clients} clients: {statistics.median(ratios):.2f} times the pipeline; the target is 1")


if __name__ == "__main__":
    main()
