"""Finding a checkpoint's weight files, and checking from their headers that they make up its model."""

import importlib.metadata
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from shard.checkpoint.encoder_tensors import check_encoder
from shard.checkpoint.headers import Tensor, names_its_framework, read_header, read_places
from shard.checkpoint.quantised.catalogue import unpack, with_quantisation
from shard.checkpoint.quantised.shelf import Shelf
from shard.checkpoint.source import Source
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import (
    SAVE_AGAIN,
    Anatomy,
    anatomy,
    require_floats,
    require_shape,
    require_tensors,
)
from shard.families.settings import SAVED_CONFIG, Config
from shard.families.tensors import TensorMap
from shard.system.files import is_inside, read_bytes, some
from shard.types import SetupError

SAFETENSORS = "model.safetensors"
SAFETENSORS_INDEX = "model.safetensors.index.json"
NAMED_WEIGHTS = "transformers_weights"  # the key with which a config.json names another file
_PICKLE = "pytorch_model.bin"
_USUAL = (SAFETENSORS, SAFETENSORS_INDEX, _PICKLE, f"{_PICKLE}.index.json")  # in transformers' order
_SPLIT_INDEX = "key_to_filename.json"

# Left on every name by torch.compile, DistributedDataParallel and peft.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.|base_model\.model\.)+")
_GPT2_MASK = ".attn.bias"  # a buffer that old releases saved
_OTHER_FORMATS = {
    r".*\.gguf": "GGUF",
    r".*\.onnx": "ONNX",
    r"tf_model.*\.h5": "TensorFlow",
    r"flax_model.*\.msgpack": "Flax",
    r"consolidated.*\.(pth|safetensors)": "the model maker's own format",
}


@dataclass(frozen=True)
class WeightFiles:
    """One complete set of files in one format. None of them need be downloaded yet."""

    source: Source
    names: tuple[str, ...]
    promised: dict[str, str]  # tensor -> file, as far as an index says

    @property
    def is_safetensors(self) -> bool:
        return all(name.endswith(".safetensors") for name in self.names)


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str  # its name in that file; "" in the split format
    tensor: Tensor


Inventory = dict[str, Stored]  # by the name that transformers gives each tensor


def read_config(source: Source) -> Config:
    return with_quantisation(source.json("config.json"), source.json)


def has_weights(source: Source) -> bool:
    return bool(_sets(source))


def find_weights(source: Source) -> WeightFiles:
    """The set that transformers would load. If that is not whole, another may well be an older model."""
    if sets := _sets(source):
        if len(sets) > 1:
            raise SetupError(
                f"{source.name} has {len(sets)} sets of weights, and no index says which is the model: "
                f"{some([each[0] for each in sets])}",
                "move the others out of the folder.",
            )
        return _whole(source, sets[0])
    names = source.names()
    for pattern, kind in _OTHER_FORMATS.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            raise SetupError(
                f"{source.name} has weights only in {kind} ({some(found)})",
                "use the model's transformers checkpoint, with safetensors or pytorch_model.bin.",
            )
    offline = source.snapshot is not None and source.snapshot.offline
    raise SetupError(
        f"{source.name} has no weights ({SAFETENSORS}, {_PICKLE} or their shards); "
        f"it holds {some(names, 8) or 'nothing'}",
        "start once with the hub in reach." if offline else SAVE_AGAIN,
    )


def _sets(source: Source) -> list[list[str]]:
    """Those with an equal claim to be the model. Each is an index file, or the weight files themselves."""
    if named := source.json("config.json").get(NAMED_WEIGHTS):
        if not is_inside(named) or not source.has(named):
            raise SetupError(
                f"config.json of {source.name} has {NAMED_WEIGHTS}={named!r:.200}, and no such file",
                f"copy that file, or remove {NAMED_WEIGHTS} from config.json.",
            )
        return [[named]]
    names = source.names()
    usual = [[name] for name in _USUAL if name in names][:1]
    if usual and usual[0][0] in (SAFETENSORS, SAFETENSORS_INDEX):
        return usual
    # Safetensors that lost their index may be newer than the pickle which transformers would then take.
    found = _unindexed(names, SAFETENSORS) + usual or _unindexed(names, _PICKLE)
    others = [n for n in names if re.fullmatch(r"(?!adapter_|consolidated|model[.-]).*\.safetensors", n)]
    return found or ([others] if len(others) == 1 else [])


def _unindexed(names: list[str], whole: str) -> list[list[str]]:
    stem, suffix = whole.split(".")
    shards = (re.fullmatch(rf"{stem}-\d+-of-(0*[1-9]\d*)\.{suffix}", name) for name in names)
    return [
        [f"{stem}-{i + 1:0{len(total)}}-of-{total}.{suffix}" for i in range(min(int(total), 9999))]
        for total in sorted({shard[1] for shard in shards if shard})
    ]


def _whole(source: Source, names: list[str]) -> WeightFiles:
    promised: dict[str, str] = {}
    if names[0].endswith(".index.json"):
        promised = _file_map(source.json(names[0]).get("weight_map"), source, names[0])
        names = sorted(set(promised.values()))
    files: list[str] = []
    for name in names:
        index = f"{name}/{_SPLIT_INDEX}"
        if source.has(index):  # the split format: a folder with one file for each tensor
            split = {
                key: f"{name}/{file}" for key, file in _file_map(source.json(index), source, index).items()
            }
            promised |= split
            files += split.values()
        else:
            files.append(name)
    if missing := [name for name in files if not source.has(name)]:
        raise SetupError(
            f"{source.name} lacks {len(missing)} of its {len(files)} weight files: {some(missing)}",
            "copy or download the missing shards.",
        )
    for name in files:
        if source.is_fetched([name]):
            read_bytes(source.folder / name, 0)
    return WeightFiles(source, tuple(files), promised)


def _file_map(content: object, source: Source, name: str) -> dict[str, str]:
    if not isinstance(content, dict) or not content or not all(map(is_inside, content.values())):
        raise SetupError(f"{source.name}/{name} does not map tensors to files in its folder", SAVE_AGAIN)
    return content


class NeedsDownload(Exception):
    """Headers alone cannot settle whether the weights are sound."""


def take_inventory(
    files: WeightFiles, spec: ModelSpec, custom_code: bool = False, headers: Sequence[dict[str, Tensor]] = ()
) -> Inventory:
    """Check the files against their index and the config. Without their `headers`, they are downloaded."""
    where = files.source.name
    split_names = {file: key for key, file in files.promised.items()}
    found: Inventory = {}
    headers = headers or [*map(read_header, files.source.fetch(files.names))]
    for name, header in zip(files.names, headers, strict=True):
        for key, tensor in header.items():
            found[key or split_names.get(name, name)] = Stored(files.source.folder / name, key, tensor)
    if spec.task.scoring:
        unpack({}, _shelf(found, where))
        check_encoder({name: stored.tensor for name, stored in found.items()}, spec, files.source)
        _refuse_more_layers(found, re.escape(TensorMap(spec.outline, found).before_layers), spec, where)
        return found
    unwrapped = {_WRAPPERS.sub("", name): stored for name, stored in found.items()}
    shelf = _shelf(unwrapped, where)
    plain, packed = unpack(read_config(files.source), shelf)
    weights = {name: unwrapped[name] for name in plain}
    for name, weight in packed.items():
        weights[name] = replace(unwrapped[weight.parts[0]], tensor=Tensor("F32", weight.shape))
    known = None if custom_code else anatomy(spec, {name: one.tensor.shape for name, one in weights.items()})
    if known is None:  # the index is all that we have to go by
        require_tensors(
            [f"{key} (in {file})" for key, file in files.promised.items() if key not in found], where
        )
        return found
    if not packed:
        return _complete(weights, known, spec, where)
    _complete(_without_idle_biases(weights, packed, known, shelf.content), known, spec, where)
    return unwrapped


def _shelf(found: Inventory, where: str) -> Shelf:
    places = cache(read_places)

    def content(name: str) -> bytes:
        if (stored := found[name]).path.suffix != ".safetensors":
            raise SetupError(
                f"The quantised weights of {where} are pickled, so {name} cannot be checked",
                "use a revision that has safetensors, or save the model again in that form.",
            )
        if not stored.path.exists():
            raise NeedsDownload
        return places(stored.path)[stored.key].read()

    return Shelf({name: stored.tensor for name, stored in found.items()}, content, where)


def _without_idle_biases(
    weights: Inventory, packed: Iterable[str], known: Anatomy, content: Callable[[str], bytes]
) -> Inventory:
    """AutoGPTQ gives every projection a bias, of zeros where the model has none."""
    biases = {name.removesuffix("weight") + "bias" for name in packed} & weights.keys()
    spare = (name for name in biases if name.removeprefix(known.prefix) not in known.body)
    idle = {name for name in spare if not content(name).strip(b"\0")}
    return {name: stored for name, stored in weights.items() if name not in idle}


def _complete(found: Inventory, known: Anatomy, spec: ModelSpec, where: str) -> Inventory:
    if unmerged := next((name for name in found if re.search(r"\.lora_(embedding_)?A\b", name)), None):
        raise SetupError(
            f"{where} holds a LoRA adapter that was saved inside its base model ({unmerged})",
            "save the result of merge_and_unload(), or pass a folder with the adapter alone.",
        )
    prefix = known.prefix if any(name.startswith(known.prefix) for name in found) else ""
    expected = {prefix + name: shape for name, shape in known.body.items()}
    embedding = prefix + known.embedding
    if not spec.outline.tied_embeddings:
        expected[known.head] = expected[embedding]
    elif embedding not in found and known.head in found:  # some savers keep the other one of a tied pair
        found[embedding] = found.pop(known.head)
    require_tensors([name for name in expected if name not in found], where)
    for name, shape in expected.items():
        tensor = found[name].tensor
        require_floats(name, tensor.dtype, where)
        if tensor.size == 0:
            raise SetupError(
                f"In {where}, {name} has no data",
                "save the model again, gathering its weights first if it was trained with ZeRO-3 or FSDP.",
            )
        require_shape(name, tensor.shape, shape, where)
    _refuse_spare([name for name in found if name not in expected], prefix, known.head, spec, where)
    return found


def _refuse_spare(spare: list[str], prefix: str, head: str, spec: ModelSpec, where: str) -> None:
    """Trained tensors of the text model that its config has no place for. Other heads play no part."""
    layers = rf"{re.escape(prefix)}(decoder\.)?(layers|h)\."  # not a vision tower's
    skipped = tuple(f"{prefix}layers.{start}" for start in spec.outline.skipped)
    spare = [name for name in spare if not name.startswith(skipped)]
    _refuse_more_layers(spare, layers, spec, where)
    if spec.architecture and spec.architecture.unimplemented:  # we cannot say what those settings need
        return
    biases = (f"{prefix}norm.bias", head.removesuffix("weight") + "bias")
    trained = re.compile(rf"{layers}\d+\.(?!crossattention|ln_cross_attn).*\.(weight|bias)")
    if unused := [n for n in spare if n in biases or (trained.fullmatch(n) and not n.endswith(_GPT2_MASK))]:
        raise SetupError(
            f"The weights of {where} hold {some(unused)}, which the {spec.model_type} model in its "
            "config.json would leave out",
            SAVED_CONFIG,
        )


def _refuse_more_layers(names: Iterable[str], layers: str, spec: ModelSpec, where: str) -> None:
    """`layers` is a pattern for what precedes a layer's number."""
    count = spec.outline.num_layers
    if extra := next((name for name in names if re.match(rf"{layers}{count}\.", name)), None):
        raise SetupError(
            f"config.json of {where} has {count} layers, and the weights have more ({extra})", SAVED_CONFIG
        )


def is_servable(inventory: Inventory) -> bool:
    """Whether the files can be loaded as they are."""
    if any(stored.path.suffix != ".safetensors" or stored.key != name for name, stored in inventory.items()):
        return False
    # That release, which the Neuron image may have, fails on a file that does not name its framework.
    needs_format = importlib.metadata.version("transformers").startswith("4.47.")
    return not needs_format or all(map(names_its_framework, {stored.path for stored in inventory.values()}))
