"""Routing in a mixture of experts. Every expert computes every token, and the router weighs the results."""

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.ops import Value


def expert_shares(states: Value, router: Value, chosen: int) -> Value:
    """[tokens, experts]: a softmax over each token's `chosen` best experts, and 0 for the others."""
    tokens, experts = states.sizes[0], router.sizes[1]
    best, indices = ops.top_k(ops.dot(states, router, (1, 0)).reshape(1, tokens, experts), chosen)
    # The sums run over the last of four axes, as attention's do.
    sizes = (1, tokens, experts, chosen)
    best = best.cast("f32").reshape(1, tokens, 1, chosen)
    weights = ops.exp(best - best.max(3).broadcast(best.sizes, [0, 1, 2]))
    weights /= weights.sum(3).broadcast(best.sizes, [0, 1, 2])
    is_expert = indices.broadcast(sizes, [0, 1, 3]).compare("EQ", ops.iota(states.scribe, sizes, 2, "u32"))
    shares = weights.broadcast(sizes, [0, 1, 2, 3]) * is_expert.cast("f32")
    return shares.sum(3).cast(states.dtype).reshape(tokens, experts)
