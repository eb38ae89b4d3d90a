"""Embeddings, reranking and classes: the routes of the tasks that give one vector for a text."""
