"""The forward pass of every model on every engine of ours."""

from shard.model.architecture import Architecture, Head
from shard.model.ops import HeadOps, Ops, V


def forward(model: Architecture, ops: Ops[V], x: V) -> V:
    """From the tokens' embeddings to the states that a head takes."""
    if model.embedding.norm:
        x = ops.norm(x, model.embedding.norm)
    for index, layer in enumerate(model.layers):
        ops.enter(index)
        for block in layer.blocks:
            x = ops.add(x, block.run(ops, x), model.residual_scale)
            if block.sum_norm:
                x = ops.norm(x, block.sum_norm)
            if block.sum_scale:
                x = ops.times(x, block.sum_scale)
    ops.enter(None)
    return x


def logits(head: Head, ops: HeadOps[V], states: V) -> V:
    normed = ops.norm(states, head.norm) if head.norm else states
    if not head.projection.matrices:
        return normed
    scores = ops.scores(normed, head)
    return ops.soft_cap(scores, head.cap) if head.cap else scores
