"""Extractive question answering: an encoder scores each token as the start or the end of the answer."""
