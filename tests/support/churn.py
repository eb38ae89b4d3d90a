"""Clients that keep asking while adapters come and go, and the judgement of their answers by peft."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from shard.text import Vocabulary
from tests.support.adapters import adapter_oracle
from tests.support.models import oracle

# Each is longer than two blocks, so that a stale prefix would be found.
PROMPTS = [f"The tide turns at six, and the boats come in with it. Boat {n} brings" for n in range(3)]


def load(client, name, path, **more):
    return client.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more})


def unload(client, name):
    return client.post("/v1/unload_lora_adapter", json={"lora_name": name})


def listed(client):
    return [each["id"] for each in client.get("/v1/models").json()["data"] if "parent" in each]


def ask(client, name, prompt=PROMPTS[0], count=5):
    parameters = {"adapter_id": name, "max_new_tokens": count, "details": True}
    return client.post("/generate", json={"inputs": prompt, "parameters": parameters})


def is_answer_of(model, folder, reply, prompt=PROMPTS[0]):
    """Whether peft, or with no folder transformers, gives these logprobs, and finds each token the best."""
    assert reply.status_code == 200, reply.text
    tokens, ids = reply.json()["details"]["tokens"], Vocabulary.load(model).encode(prompt)
    reference = adapter_oracle(model, str(folder)) if folder else oracle(model)
    rows = reference.logprobs(ids + [each["id"] for each in tokens])[len(ids) - 1 : -1]
    given, own = (
        [each["logprob"] for each in tokens],
        [row[t["id"]] for row, t in zip(rows, tokens, strict=True)],
    )
    return np.allclose(given, [own, rows.max(axis=1)], rtol=0, atol=1e-3)


@dataclass
class _Meaning:
    """A name may stand for a folder from the call that loads it to the reply that ends it."""

    folder: object  # None while it is not loaded
    since: float
    until: float = float("inf")


@dataclass
class Churn:
    """`folders` lie in the server's root. It has room for all `names`, and none is loaded yet."""

    client: object
    model: object
    folders: list
    names: tuple = ("a", "b")
    answers: list = field(default_factory=list)

    def __post_init__(self):
        self.history = {name: [_Meaning(None, 0)] for name in self.names}

    def current(self, name):
        return self.history[name][-1].folder

    def change(self, name, folder):
        history, since = self.history[name], time.monotonic()
        reply = load(self.client, name, folder, load_inplace=True) if folder else unload(self.client, name)
        assert reply.status_code == 200, reply.text
        history[-1].until = time.monotonic()
        history.append(_Meaning(folder, since))

    def run(self, changes, seed, clients=4):
        """Seeded loads, replacements and unloads, each followed by some answers."""
        choose, is_over = random.Random(seed), threading.Event()
        with ThreadPoolExecutor(clients) as pool:
            asking = [
                pool.submit(self._keep_asking, random.Random(seed + n + 1), is_over) for n in range(clients)
            ]
            try:
                for _ in range(changes):
                    name = choose.choice(self.names)
                    self.change(
                        name, choose.choice([f for f in (*self.folders, None) if f != self.current(name)])
                    )
                    self._ask(name, PROMPTS[0], 3)
            finally:
                is_over.set()
            for each in asking:
                each.result()

    def judge(self):
        """Returns the folders that have answered, with None for the base."""
        verdicts, seen = {}, set()
        for name, prompt, reply, sent, received in self.answers:
            meanings = self.history.get(name, [_Meaning(None, 0)])
            possible = [each.folder for each in meanings if each.since <= received and sent <= each.until]
            if name and reply.status_code != 200:
                assert None in possible and "is not served" in reply.text, reply.text
                continue
            for folder in possible:
                if (key := (folder, prompt, reply.text)) not in verdicts:
                    verdicts[key] = is_answer_of(self.model, folder, reply, prompt)
            matches = {f for f in possible if verdicts[f, prompt, reply.text] and (f or not name)}
            assert matches, f"{name} gave the answer of none of {possible}"
            seen |= matches
        return seen

    def _keep_asking(self, choose, is_over):
        while not is_over.wait(0.01):
            self._ask(choose.choice([*self.names, None]), choose.choice(PROMPTS), choose.choice([2, 20]))

    def _ask(self, name, prompt, count):
        sent = time.monotonic()
        self.answers.append((name, prompt, ask(self.client, name, prompt, count), sent, time.monotonic()))
