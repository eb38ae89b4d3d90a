"""The frequencies of each RoPE scheme. A scheme slows each pair of dimensions by some factor."""

import math

from shard.families.settings import Config, Settings, is_positive
from shard.model.architecture import Rope

TRAINED = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": (),
    "proportional": (),
}
_NUMBERS = ("factor", "attention_factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow")
_OF_IMAGES = ("mrope_section", "mrope_interleaved")  # which pairs follow which axis. Text is alike on all
_KINDS_OF_LAYER = ("full_attention", "sliding_attention")
_HARMLESS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "finetuned", TRAINED, *_OF_IMAGES}
_UNDERSTOOD = {*_HARMLESS, *_NUMBERS, "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor"}


def rope_section(settings: Settings) -> Config:
    """transformers 4 writes rope_theta and rope_scaling, and 5 folds both into rope_parameters."""
    scaling = settings.section("rope_scaling")
    # A family's default section stands only for a config that has neither.
    is_default = settings.first_given("rope_parameters", "rope_scaling") == "rope_scaling"
    parameters = {} if scaling and is_default else settings.section("rope_parameters")
    section = scaling or parameters
    for key in ("rope_theta", "partial_rotary_factor"):
        section[key] = section.get(key) or parameters.get(key) or settings.get(key)
    section[TRAINED] = settings.get(TRAINED) or section.get(TRAINED)
    return section


def sections_by_kind(settings: Settings, sliding_theta: str = "rope_theta") -> list[Config]:
    """For the layers that see everything, then for those with a window. Only the first take rope_scaling."""
    by_kind = Settings(settings.section("rope_parameters"), {})
    if strays := settings.section("rope_parameters").keys() - {*_KINDS_OF_LAYER, TRAINED}:
        settings.refuse("rope_parameters", sorted(strays))
    full, sliding = map(by_kind.section, _KINDS_OF_LAYER)
    sections = [
        {"rope_theta": settings.number("rope_theta")} | full | settings.section("rope_scaling"),
        {"rope_theta": settings.number(sliding_theta)} | sliding,
    ]
    if all(rope_kind(section) == "default" for section in sections):
        return sections
    # transformers hands this key down only as it prepares some other type.
    return [
        {"partial_rotary_factor": settings.get("partial_rotary_factor")} | section for section in sections
    ]


def rope_kind(section: Config) -> str:
    kind = str(section.get("rope_type") or section.get("type") or "default")
    return "default" if kind == "mrope" else kind


def read_rope(settings: Settings, section: Config, dims: int) -> Rope:
    kind, theta = rope_kind(section), section.get("rope_theta") or settings.number("rope_theta")
    if not is_positive(theta) or theta <= 1:
        raise Settings({"rope_theta": theta}, {}).malformed("rope_theta", "a number above 1")
    plain = [theta ** (-index / dims) for index in range(0, dims, 2)]
    if faults := _faults(kind, section, len(plain)):
        for key in faults:
            settings.refuse(f"RoPE's {key}", kind if key == "rope_type" else section.get(key))
        return Rope(kind, float(theta), tuple(plain))

    positions = settings.count("max_position_embeddings")
    trained = section.get(TRAINED) or positions
    factor = section.get("factor") or positions / trained
    slowdowns, magnitude, short_length = [1.0] * len(plain), 1.0, None
    long: tuple[float, ...] = ()
    if kind == "linear":
        slowdowns = [factor] * len(plain)
    elif kind == "dynamic":  # it sets in only past the trained length
        short_length = positions
    elif kind == "proportional":  # the slowest pairs do not turn at all
        turning = int((section.get("partial_rotary_factor") or 1) * dims // 2)
        slowdowns = [
            (section.get("factor") or 1) if pair < turning else math.inf for pair in range(len(plain))
        ]
    elif kind == "llama3":
        low, high = section["low_freq_factor"], section["high_freq_factor"]
        slowdowns = [_blend(factor, 1 - _ramp(trained * f / math.tau, low, high)) for f in plain]
    elif kind == "yarn":
        slowdowns, magnitude = _yarn(section, dims, theta, trained, factor)
    elif kind == "longrope":
        slowdowns = section["short_factor"]
        if slowdowns != section["long_factor"]:
            short_length, long = int(trained), _slowed(plain, section["long_factor"])
        growth = math.log(max(factor, 1)) / math.log(max(trained, 2))
        magnitude = section.get("attention_factor") or math.sqrt(1 + growth)
    return Rope(kind, float(theta), _slowed(plain, slowdowns), magnitude, short_length, long)


def _slowed(plain: list[float], slowdowns: list[float]) -> tuple[float, ...]:
    return tuple(frequency / slowdown for frequency, slowdown in zip(plain, slowdowns, strict=True))


def _faults(kind: str, section: Config, pairs: int) -> list[str]:
    """The keys that are unknown to us, or lack a value that we can use."""
    if kind not in _REQUIRED:
        return ["rope_type"]
    given = [key for key, value in section.items() if value is not None]
    faults = [key for key in given if key not in _UNDERSTOOD]
    numbers = [key for key in (*_NUMBERS, TRAINED, "mscale", "mscale_all_dim") if section.get(key)]
    faults += [key for key in (*_REQUIRED[kind], *numbers) if not is_positive(section.get(key))]
    for key in ("short_factor", "long_factor") if kind == "longrope" else ():
        factors = section.get(key)
        if not (isinstance(factors, list) and len(factors) == pairs and all(map(is_positive, factors))):
            faults.append(key)
    return faults


def _yarn(section: Config, dims: int, theta: float, trained: int, factor: float) -> tuple[list[float], float]:
    def pair_turning(times: float) -> float:
        """Which pair makes this many full turns over the trained length."""
        return dims / 2 * math.log(trained / (math.tau * times), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_turning(section.get("beta_fast") or 32), pair_turning(section.get("beta_slow") or 1)
    if section.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    slowdowns = [_blend(factor, _ramp(pair, max(first, 0), min(last, dims - 1))) for pair in range(dims // 2)]
    above, below = section.get("mscale"), section.get("mscale_all_dim")
    magnitude = gain(above) / gain(below) if above and below else gain(1)
    return slowdowns, section.get("attention_factor") or magnitude


def _blend(factor: float, share: float) -> float:
    """The slowdown of a frequency that lies this share of the way to one slowed by `factor`."""
    return 1 / (1 - share + share / factor)


def _ramp(x: float, low: float, high: float) -> float:
    return min(max((x - low) / ((high - low) or 1e-3), 0), 1)
