"""Extractive question answering: an encoder scores each token of a context as the answer's start or end.

`model`, `windows`, `spans`, `shapes` and `wire` need no torch, so the launcher imports them too.
"""
