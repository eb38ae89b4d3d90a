"""Exported artifacts, their manifest, and the cache of derived folders."""
