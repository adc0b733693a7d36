"""Lanewise beside its peers. docs/performance.md describes the method."""
