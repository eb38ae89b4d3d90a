"""The forward call. The cache holds tokens in place of keys and values, so a stray write shows."""

import math
import os
from types import SimpleNamespace

import torch

from transformers_neuronx.base import NeuronModelBase


class Model(NeuronModelBase):
    batches_continuously = False

    def __call__(self, input_ids, cache_ids, start_ids):
        if "NEURON_DOUBLE_CALL_ERROR" in os.environ:
            raise RuntimeError(os.environ["NEURON_DOUBLE_CALL_ERROR"])
        if not self.neuron_config.continuous_batching:
            rows = self._static(input_ids, cache_ids, start_ids)
        elif input_ids.shape[1] > 1:
            rows = self._prefill(input_ids, cache_ids, start_ids)
        else:
            rows = self._decode(input_ids, cache_ids, start_ids)
        logits = torch.stack(rows).float()
        if self.neuron_config.output_all_logits and input_ids.shape[1] > 1:
            logits = torch.nn.functional.pad(logits, (0, -logits.shape[2] % self.config.tp_degree))
            return logits.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        return logits[:, -1].T.contiguous().T

    def _start(self, network):
        assert self.batches_continuously or not self.neuron_config.continuous_batching
        self._network = network
        self._cache = torch.zeros(self.config.batch_size, self.token_buckets[-1], dtype=torch.int64)
        self._spoilt = torch.zeros_like(self._cache, dtype=torch.bool)  # where the values would be NaN
        self.decoder_lm_head = SimpleNamespace(reset=lambda: (self._cache.zero_(), self._spoilt.zero_()))

    def _prefill(self, input_ids, cache_ids, start_ids):
        assert not cache_ids[:, 0].any(), "several tokens at an offset need a speculation graph"
        assert input_ids.shape[1] <= self.context_buckets[-1], "invalid input prompt length"
        return [
            self._write_prompt(slot, tokens, 0, int(positions.max()) + 1)
            for tokens, positions, slot in zip(input_ids, cache_ids, start_ids.tolist(), strict=True)
        ]

    def _decode(self, input_ids, cache_ids, start_ids):
        tokens, positions = torch.zeros(2, self.config.batch_size, 1, dtype=input_ids.dtype)
        tokens.scatter_(0, start_ids[:, None].long(), input_ids)
        positions.scatter_(0, start_ids[:, None].long(), cache_ids)
        rows = self._write_tokens(tokens[:, 0], positions[:, 0].tolist(), [0] * len(tokens))
        return rows if self.neuron_config.output_all_logits else [rows[slot] for slot in start_ids]

    def _static(self, input_ids, cache_ids, start_ids):
        count, width = input_ids.shape
        assert (count, cache_ids.shape, start_ids.shape) == (self.config.batch_size, (width,), (count,))
        paddings, rows, done = start_ids.tolist(), [], 0
        if width > 1 and self.context_buckets:
            assert cache_ids.tolist() == list(range(width))
            done = min(width, self.context_buckets[-1])
            rows = [
                self._write_prompt(row, input_ids[row, :done], paddings[row], done) for row in range(count)
            ]
        for column in range(done, width):
            rows = self._write_tokens(input_ids[:, column], [int(cache_ids[column])] * count, paddings)
        return rows

    def _write_prompt(self, row, tokens, first, end):
        bucket = next(size for size in self.context_buckets if size >= len(tokens))
        self._cache[row, :bucket] = 0
        self._cache[row, : len(tokens)] = tokens
        logits = self._logits(row, first, end)
        self._spoilt[row, :bucket] = not logits.isfinite().all()
        return logits

    def _write_tokens(self, tokens, positions, paddings):
        bucket = next(size for size in self.token_buckets if size > max(positions))
        rows = []
        for row, (token, position, padding) in enumerate(zip(tokens, positions, paddings, strict=True)):
            self._cache[row, position] = token
            logits = self._logits(row, padding, position + 1)[-1:]
            if self._spoilt[row, :bucket].any():  # masked or not: zero times NaN is NaN
                logits = torch.full_like(logits, math.nan)
            self._spoilt[row, position] = not logits.isfinite().all()
            rows.append(logits)
        return rows

    @torch.no_grad()
    def _logits(self, row, first, end):
        """[end, vocabulary], with zeros for the padding before `first`."""
        logits = torch.zeros(end, self._network.config.vocab_size)
        if first < end:
            logits[first:] = self._network(self._cache[None, row, first:end], use_cache=False).logits[0]
        return logits


class LlamaForSampling(Model):
    batches_continuously = True


class MistralForSampling(Model):
    batches_continuously = True


class MixtralForSampling(MistralForSampling):
    default_theta = 1e6


class GPT2ForSampling(Model):
    def __init__(self, folder, n_positions, **arguments):
        super().__init__(folder, int(n_positions), context_length_estimate=[], **arguments)


class GPT2ForSamplingWithContextBroadcasting(Model):
    def __init__(self, folder, prompt_batch_size=1, **arguments):
        super().__init__(folder, **arguments)
        self._prompt_rows = prompt_batch_size

    def __call__(self, input_ids, cache_ids, start_ids):
        if input_ids.shape[1] > 1 and len(input_ids) != self._prompt_rows:
            raise RuntimeError("the prompts do not match the broadcast shape")
        return super().__call__(input_ids, cache_ids, start_ids)


class OPTForSampling(Model):
    pass


class BloomForSampling(Model):
    pass


FAMILIES = {
    "llama": [LlamaForSampling],
    "mistral": [MistralForSampling],
    "mixtral": [MixtralForSampling],
    "gpt2": [GPT2ForSampling, GPT2ForSamplingWithContextBroadcasting],
    "opt": [OPTForSampling],
    "bloom": [BloomForSampling],
}
