"""From a client's prompts and parameters to runs that are ready for the queue."""

from collections.abc import Sequence
from functools import partial
from itertools import product

from launcher.front.core.bodies import Options, Parameters, Prompt
from launcher.front.core.errors import invalid
from launcher.front.core.run import Run
from launcher.front.core.served_model import ServedModel
from launcher.front.core.validation import check_options, reseeded, sampling_of, shard_request
from launcher.front.core.workers import Workers
from launcher.http_config import HttpConfig
from shard.types import Limits

_GRAMMAR_CHARACTERS = 20_000  # the most that writing out a grammar costs, in characters tokenised


class Preparation:
    def __init__(self, config: HttpConfig, model: ServedModel, limits: Limits, workers: Workers) -> None:
        self._config = config
        self._model = model
        self._limits = limits
        self._compute = workers.compute

    def check(self, prompts: Sequence[Prompt], parameters: Parameters) -> int:
        """Makes the checks that cost little, and returns the number of runs."""
        check_options(parameters, self._config, self._limits)
        name = parameters.adapter_id
        if name and not self._model.adapters and not self._model.knows(name):
            raise invalid("`adapter_id` is not supported: the server was started without --lora-adapters")
        parameters.adapter_id = self._model.adapter(name)
        if (count := len(prompts) * _copies(parameters)) > (most := self._config.max_concurrent_requests):
            raise invalid(f"the request needs {count} sequences, and --max-concurrent-requests is {most}")
        return count

    async def runs(self, prompts: Sequence[Prompt], parameters: Parameters, special: bool) -> list[Run]:
        cost = _GRAMMAR_CHARACTERS if parameters.grammar else 0
        sampling = await self._compute(cost, partial(sampling_of, parameters))
        vocabulary = self._model.texts(parameters.adapter_id).vocabulary
        request_for = partial(shard_request, vocabulary, self._limits, parameters, sampling, special)
        requests = [await self._compute(len(prompt), partial(request_for, prompt)) for prompt in prompts]
        seed, copies = parameters.seed, range(_copies(parameters))
        return [
            Run(index, reseeded(request, None if seed is None else seed + copy), length, None)
            for index, ((request, length), copy) in enumerate(product(requests, copies))
        ]


def _copies(parameters: Parameters) -> int:
    return parameters.n if isinstance(parameters, Options) else parameters.best_of
