"""Checkpoints whose weights are quantised. A file for each format says how they lie, without torch.

`expansion` alone computes. The formats' own libraries do not run on both of our stacks, or take seconds to
import, so they serve as the tests' oracles.
"""
