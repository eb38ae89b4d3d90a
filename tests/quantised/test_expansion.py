"""Each format's weights, against what its own library makes of them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from shard.checkpoint.quantised import expansion
from shard.checkpoint.tensor_files import TensorFiles
from shard.types import SetupError
from tests.backends.contract import Driver
from tests.support import native
from tests.support.checkpoints import edit_json
from tests.support.cpu import cpu_backend, rewrite, stored_as
from tests.support.quantised import SAMPLED_LLAMA, SCHEMES, bitsandbytes, quantise

OF_MATRICES = [name for name in SCHEMES if name != "mxfp4"]
UP, STACK = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.experts.gate_up_proj"


def assert_expands(twins, stretches=(slice(None), slice(1, 2), slice(3, 45))):
    files, expected = TensorFiles(twins.quantised), load_file(twins.expanded / "model.safetensors")
    assert set(files.names) == set(expected)
    for name, tensor in expected.items():
        for rows in stretches:
            torch.testing.assert_close(
                files.read(name, tensor.shape, rows), tensor[rows], rtol=1e-6, atol=1e-7
            )


def alone(tmp_path, scheme, name, *shape):
    """The twins of a checkpoint with one tensor."""
    (folder := tmp_path / "plain").mkdir()
    (folder / "config.json").write_text("{}")
    torch.manual_seed(0)
    save_file({name: torch.randn(shape)}, folder / "model.safetensors")
    return quantise(folder, tmp_path, scheme)


def restate(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


@pytest.fixture(autouse=True)
def in_several_pieces(monkeypatch):
    monkeypatch.setattr(expansion, "_NUMBERS_AT_ONCE", 1)


@pytest.mark.parametrize("scheme", OF_MATRICES)
def test_a_format_gives_its_library_s_weights_and_their_logits_on_the_cpu(twins, scheme):
    pair = twins(scheme)

    assert_expands(pair)
    Driver(cpu_backend(pair.quantised), pair.expanded).score(0, 12)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", OF_MATRICES)
def test_a_format_gives_those_logits_on_the_emulator(twins, scheme):
    pair = twins(scheme)
    backend = native.load(pair.quantised, num_cores=2, speculate=0, **native.PLAIN_GRAPHS)

    Driver(backend, pair.expanded).score(0, 12)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-blocks", "mxfp4"])
def test_a_stack_is_read_an_expert_at_a_time(tmp_path, scheme):
    assert_expands(alone(tmp_path, scheme, STACK, 3, 64, 40), [slice(None), slice(0, 1), slice(2, 3)])


def test_every_byte_of_mxfp4_means_what_it_does_in_transformers(tmp_path):
    library = pytest.importorskip("transformers.integrations.mxfp4", reason="needs transformers 5")
    folder = alone(tmp_path, "mxfp4", STACK, 2, 64, 8).quantised
    blocks = torch.arange(512).to(torch.uint8).view(2, 8, 2, 16)
    scales = torch.arange(105, 137, dtype=torch.uint8).view(2, 8, 2)
    rewrite(folder, lambda _: {f"{STACK}_blocks": blocks, f"{STACK}_scales": scales})

    ours = TensorFiles(folder, torch.bfloat16).read(STACK, (2, 64, 8))

    assert torch.equal(ours, library.convert_moe_packed_tensors(blocks, scales))


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [("nf4-double", (301, 75)), ("ct-w8a16-channel", (45, 37)), ("ct-w3a16-zeros", (45, 48))],
)
def test_rows_need_not_fill_their_bytes_words_or_blocks(tmp_path, scheme, shape):
    assert_expands(alone(tmp_path, scheme, f"{UP}.weight", *shape))


def test_a_quantised_head_and_embedding_are_read_in_stretches(twins):
    assert_expands(twins("fp8", only="lm_head|embed_tokens"))


def test_gpt2_s_matrices_are_turned_back(tiny_model, tmp_path):
    settings, write = bitsandbytes("nf4")

    def as_linear(name, weight):
        parts, expanded = write(name, weight.T.contiguous())
        return parts, expanded.T

    assert_expands(quantise(tiny_model("gpt2"), tmp_path, (settings, as_linear), only=r"\.c_"))


def test_gptq_s_zeros_wrap_singly_unless_gptqmodel_wrote_them(twins):
    def lowered(words):
        nibbles = words.view(torch.uint8)
        return (((nibbles & 15) - 1) & 15 | ((nibbles >> 4) - 1) << 4).view(torch.int32)

    pair = twins("gptq-v2")
    rewrite(pair.quantised, lambda t: {k: lowered(v) if k.endswith("qzeros") else v for k, v in t.items()})
    restate(pair.quantised, format=None, checkpoint_format=None, meta=None)

    assert_expands(pair)


def test_a_module_of_gptq_may_have_bits_of_its_own(twins):
    pair = twins("gptq-3-bit")
    restate(pair.quantised, bits=8, group_size=32, dynamic={"+:.*_proj": {"bits": 3, "group_size": 16}})

    assert_expands(pair)


def test_compressed_tensors_may_mix_schemes(tiny_model, tmp_path):
    first = quantise(tiny_model(**SAMPLED_LLAMA), tmp_path / "first", "ct-w4a16-zeros", only="mlp")
    pair = quantise(first.expanded, tmp_path, "ct-fp8-channel", only="self_attn")
    packed = {k: v for k, v in load_file(first.quantised / "model.safetensors").items() if "mlp" in k}
    rewrite(pair.quantised, lambda tensors: {k: v for k, v in tensors.items() if "mlp" not in k} | packed)
    groups = {
        name: SCHEMES[name]()[0]["config_groups"]["group_0"] for name in ("ct-w4a16-zeros", "ct-fp8-channel")
    }
    restate(pair.quantised, format="mixed-precision", config_groups=groups)

    assert_expands(pair)


def test_compressed_tensors_may_scatter_a_group_s_columns(tmp_path):
    """As releases with actorder="group" did."""
    pair = alone(tmp_path, "ct-w4a16-zeros", f"{UP}.weight", 8, 64)
    from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

    order, packed = torch.randperm(64), f"{UP}.weight_packed"
    groups = {f"{UP}.weight_g_idx": order.int() // 16}
    rewrite(
        pair.quantised,
        lambda t: t | groups | {packed: pack_to_int32(unpack_from_int32(t[packed], 4, (8, 64))[:, order], 4)},
    )
    rewrite(pair.expanded, lambda t: {name: each[:, order] for name, each in t.items()})

    assert_expands(pair)


def test_16_bits_are_rounded_once_and_take_the_fast_kernels(tiny_model, tmp_path):
    pair = quantise(stored_as(torch.bfloat16, tiny_model(**SAMPLED_LLAMA), tmp_path), tmp_path, "awq")
    narrow, wide = TensorFiles(pair.quantised, torch.bfloat16), TensorFiles(pair.quantised)
    weight = (f"{UP}.weight", (64, 32))

    assert not narrow.wide_matrices and wide.wide_matrices
    assert narrow.read(*weight).dtype == torch.bfloat16
    assert torch.equal(narrow.read(*weight), wide.read(*weight).bfloat16())


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [("scales", torch.nan, "up_proj.weight in .* holds NaN"), ("g_idx", 2, "g_idx names a group that")],
)
def test_numbers_that_no_header_shows_are_checked_as_they_are_read(twins, part, value, words):
    folder = twins("gptq").quantised
    rewrite(folder, lambda t: t | {f"{UP}.{part}": t[f"{UP}.{part}"].index_fill(-1, torch.tensor(31), value)})

    with pytest.raises(SetupError, match=words):
        TensorFiles(folder).read(f"{UP}.weight", (64, 32))
