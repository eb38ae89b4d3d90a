"""Reads a regular expression as Python does, and spells it so that Rust's syntax can mean nothing else."""
