"""A block that no engine has heard of, in layers that differ, runs wherever the usual ones do."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.cpu import compiled_step
from shard.backends.cpu.loading import load_cpu
from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.native.bindings import bindings
from shard.backends.neuron.native.compiling import compile_graphs
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.loading import load_native
from shard.backends.profiles import PROFILES
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import parameter_count
from shard.families.catalogue import FAMILIES, describe
from shard.families.decoder import Family
from shard.families.tensors import TensorMap
from shard.model.architecture import Layer
from shard.model.blocks.base import Block
from shard.model.blocks.mlp import Mlp
from shard.model.blocks.squared_relu import SquaredRelu
from shard.model.splits import Even, Heads
from shard.model.weights import Matrix, Projection
from shard.verify.reference import StreamedDecoder
from tests.support import native
from tests.support.cpu import edited_model

TOKENS = tuple(range(5, 230, 9))


@dataclass(frozen=True, kw_only=True)
class Bilinear(Block):
    """out(left(x) * right(x) * 0.5 + left(x))"""

    width: int

    def own_weights(self):
        inputs = tuple(Matrix(role, f"mix.{role}", Even(self.width)) for role in ("left", "right"))
        output = (Matrix("out", "mix.out", Even(self.width)),)
        return Projection(inputs, self.hidden_size, True), Projection(output, self.hidden_size, True, True)

    def apply(self, ops, x):
        inputs, output = self.own_weights()
        left, right = ops.project(x, inputs)
        return ops.project(left * right * 0.5 + left, output)[0]


def saved(tiny_model, scratch, layers_of, dtype=torch.float32):
    """A folder of random weights for the tiny Llama with other layers, and its spec."""
    plain = ModelSpec.read(tiny_model())
    model = replace(plain.outline, layers=layers_of(*plain.outline.layers[0].blocks))
    folder, random = edited_model(tiny_model(), scratch), torch.Generator().manual_seed(0)
    shapes = TensorMap(model).shapes()
    tensors = {
        name: 0.2 * torch.randn(shape, generator=random) + ("norm" in name) for name, shape in shapes.items()
    }
    save_file({name: each.to(dtype) for name, each in tensors.items()}, folder / "model.safetensors")
    return folder, replace(plain, outline=model)


def unlike_layers(mixer, mlp):
    bilinear = Bilinear(hidden_size=mlp.hidden_size, norm=mlp.norm, width=37)
    norms = tuple(mixer.norm.like(role, f"self_attn.{role}", 16) for role in ("q_norm", "k_norm"))
    narrow = replace(mixer, num_heads=3, num_kv_heads=1, head_dim=16, window=5, head_norms=norms)
    return Layer(mixer, bilinear), Layer(narrow, None), Layer(replace(mixer, rope=None), mlp)


def reference(folder, spec):
    decoder = StreamedDecoder(spec.outline, folder)
    return decoder.logits(decoder.final_states([TOKENS])[0]).numpy()


def test_the_reference_computes_what_a_block_says(tiny_model, tmp_path):
    folder, spec = saved(tiny_model, tmp_path, lambda mixer, mlp: unlike_layers(mixer, mlp)[:1])
    stored = load_file(folder / "model.safetensors")
    stored["model.layers.0.self_attn.o_proj.weight"].zero_()
    save_file(stored := {name: each.clone() for name, each in stored.items()}, folder / "model.safetensors")

    def normed(x, name):
        return torch.nn.functional.rms_norm(x, (48,), stored[f"model.{name}.weight"], 1e-6)

    def projected(x, role):
        return x @ stored[f"model.layers.0.mix.{role}.weight"].T + stored[f"model.layers.0.mix.{role}.bias"]

    x = stored["model.embed_tokens.weight"][list(TOKENS)]
    left, right = (
        projected(normed(x, "layers.0.post_attention_layernorm"), each) for each in ("left", "right")
    )
    expected = normed(x + projected(left * right / 2 + left, "out"), "norm") @ stored["lm_head.weight"].T
    np.testing.assert_allclose(reference(folder, spec), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("engine", "cores", "stored"),
    [
        ("cpu", 1, torch.float32),
        ("cpu", 1, torch.bfloat16),
        ("native", 1, torch.float32),
        ("native", 4, torch.float32),
    ],
)
def test_every_engine_runs_it(tiny_model, tmp_path, engine, cores, stored):
    folder, spec = saved(tiny_model, tmp_path, unlike_layers, stored)
    config, _ = native.settings(folder, num_cores=cores, **native.PLAIN_GRAPHS)
    backend = BySlot((load_cpu if engine == "cpu" else load_native)(config, spec))

    rows = [*backend.forward([ForwardSpan(1, 0, TOKENS[:20], 20)])]
    assert backend.share(1, 2, 20) == 20
    rows += [*backend.forward([ForwardSpan(2, 20, TOKENS[20:21], 1, True)])]
    rows += [*backend.forward([ForwardSpan(2, 21, TOKENS[21:], 4, True)])]
    np.testing.assert_allclose(rows, reference(folder, spec), atol=5e-4)


def test_doctor_s_sizes_follow_from_it(tiny_model, tmp_path):
    folder, spec = saved(tiny_model, tmp_path, unlike_layers)
    config, _ = native.settings(folder)
    stored = sum(each.numel() for each in load_file(folder / "model.safetensors").values())

    assert parameter_count(spec) == stored == PROFILES["cpu"].memory(spec, config).weights / 4
    # Two layers have 2 KV heads of 12, and one has 1 of 16. The native engine has a spare block.
    for engine, tokens in (("cpu", 256), ("native", 260)):
        assert PROFILES[engine].memory(spec, config).cache == 2 * (24 + 16 + 24) * 4 * tokens


def test_graphs_of_one_block_refuse_another_with_the_same_weights(tiny_model, tmp_path):
    def layers_of(kind):
        return lambda mixer, mlp: (
            Layer(mixer, kind(hidden_size=48, norm=mlp.norm, intermediate_size=8, activation="relu")),
        )

    folder, plain = saved(tiny_model, tmp_path / "plain", layers_of(Mlp))
    _, squared = saved(tiny_model, tmp_path / "squared", layers_of(SquaredRelu))
    config, _ = native.settings(folder, compiled_dir=str(tmp_path / "neffs"), **native.FEWEST_GRAPHS)
    compile_graphs(config, plain, config.compiled_dir, 1, lambda done, total: None)

    with pytest.raises(NeffMismatch, match="blocks Attention Mlp, not Attention SquaredRelu"):
        load_native(config, squared)


@pytest.mark.parametrize("cores", [1, 2, 3, 8, 24])
@pytest.mark.parametrize(("kv_heads", "query_heads"), [(1, 7), (2, 12), (8, 32), (5, 5)])
def test_a_split_places_each_query_head_once_and_beside_its_kv_head(cores, kv_heads, query_heads):
    def placed(split):
        runs = split.runs(cores)
        return {
            (core, target + at): source + at for core, source, target, count in runs for at in range(count)
        }

    queries, keys = Heads(kv_heads, 1, query_heads), Heads(kv_heads, 1)
    group, kv_at = queries.share(cores) // keys.share(cores), placed(keys)
    assert sorted(placed(queries).values()) == list(range(query_heads))
    for (core, place), head in placed(queries).items():
        assert core < cores and kv_at[core, place // group] == head // (query_heads // kv_heads)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m, a, f: {"layers": (Layer(a, replace(f, norm=a.norm)),)}, "two weights with one role"),
        (lambda m, a, f: {"layers": (Layer(replace(a, norm=replace(a.norm, is_centred=True)), f),)}, "RMS"),
        (lambda m, a, f: {"head": replace(m.head, norm=None)}, "RMS"),
        (
            lambda m, a, f: {"head": replace(m.head, projection=replace(m.head.projection, is_biased=True))},
            "bias",
        ),
    ],
)
def test_a_family_that_the_engines_would_get_wrong_is_stopped(tiny_model, monkeypatch, change, words):
    spec = ModelSpec.read(tiny_model())
    model = replace(spec.outline, **change(spec.outline, *spec.outline.layers[0].blocks))
    monkeypatch.setitem(FAMILIES, "llama", Family(FAMILIES["llama"].defaults, lambda _: model))
    with pytest.raises(ValueError, match=words):
        describe(spec.raw)


def test_the_cpu_stops_a_block_that_projects_its_own_output_as_if_it_were_normed(tiny_model, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Twice(Bilinear):
        def apply(self, ops, x):
            return Bilinear.apply(self, ops, Bilinear.apply(self, ops, x) * 1.0)

    folder, spec = saved(
        tiny_model,
        tmp_path,
        lambda mixer, mlp: (Layer(mixer, Twice(hidden_size=48, norm=mlp.norm, width=8)),),
    )
    with pytest.raises(ValueError, match="left_right"):
        BySlot(load_cpu(native.settings(folder)[0], spec)).forward([ForwardSpan(0, 0, TOKENS[:3])])


def test_the_compiled_step_takes_no_field_that_it_does_not_follow(tiny_model):
    model = ModelSpec.read(tiny_model()).outline
    assert compiled_step.takes(model)
    assert not compiled_step.takes(model.with_mixers(lambda _, mixer: replace(mixer, is_causal=False)))
    assert not compiled_step.takes(model.with_mixers(lambda _, mixer: replace(mixer, sum_norm=mixer.norm)))


def test_graphs_are_bound_to_a_block_that_holds_others_and_to_each_of_those(tiny_model):
    config, spec = native.settings(tiny_model("mixtral"))
    mixer, experts = spec.outline.layers[0].blocks
    block = replace(experts, shared=replace(experts.expert, activation="relu"))
    bound = bindings(Layout(replace(spec.outline, layers=(Layer(mixer, block),)), config))
    assert (bound["blocks"], bound["activation"]) == (
        "Attention Experts Router GatedMlp GatedMlp",
        "silu relu",
    )
