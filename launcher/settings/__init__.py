"""Flags and variables -> resolved settings, each value knowing its origin."""
