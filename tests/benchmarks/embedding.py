"""Texts a second, against sentence-transformers' encode: python -m tests.benchmarks.embedding

The two take turns on the same texts of mixed lengths, in float32 on the CPU. Ours pays for HTTP, JSON and its
clients. `encode` gets all the texts in one call, so that it can sort them by length, at its best batch size.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from sentence_transformers import SentenceTransformer

from tests.answering.questions import ALL
from tests.support.fronts import http_client
from tests.support.servers import serving


def mixed_texts(count, most_words):
    """From a query's few words to a whole passage."""
    words, draw = ALL.split(), random.Random(0)
    lengths = [round(3 * (most_words / 3) ** draw.random()) for _ in range(count)]
    starts = [draw.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L12-v2")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--words", type=int, default=100, help="In the longest text.")
    parser.add_argument("--each", type=int, default=32, help="Texts in a request.")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    texts, model = mixed_texts(args.texts, args.words), SentenceTransformer(args.model, device="cpu").float()
    requests = [texts[start : start + args.each] for start in range(0, len(texts), args.each)]
    with (
        serving(args.model, "--backend", "cpu") as server,
        http_client(server.url) as client,
        ThreadPoolExecutor(args.clients) as pool,
    ):

        def embed(some):
            reply = client.post("/v1/embeddings", json={"input": some, "truncate": True})
            return [each["embedding"] for each in reply.json()["data"]]

        sides = {"ours": lambda: np.concatenate(list(pool.map(embed, requests)))}
        sides |= {
            f"encode, batches of {size}": partial(model.encode, texts, batch_size=size)
            for size in (16, 32, 64)
        }
        rates = {name: [] for name in sides}
        for _ in range(1 + args.rounds):
            vectors = []
            for name, embed_all in sides.items():
                started = time.perf_counter()
                vectors.append(embed_all())
                rates[name].append(len(texts) / (time.perf_counter() - started))
            np.testing.assert_allclose(vectors[0], vectors[1], 0, 1e-4)
    ours, *theirs = (each[1:] for each in rates.values())  # the first round warms up
    for name, each in zip(rates, (ours, *theirs), strict=True):
        print(f"{name}: {statistics.median(each):.1f} texts/s ({min(each):.1f} to {max(each):.1f})")
    ratios = [one / other for one, other in zip(ours, max(theirs, key=statistics.median), strict=True)]
    print(f"{statistics.median(ratios):.2f} times encode at its best; the target is 1.2")


if __name__ == "__main__":
    main()
