"""Lanewise as an ExecuTorch backend. Importing this registers LanewiseBackend with the runtime."""

from lanewise._executorch import plugin as _plugin

_plugin.load()

from lanewise._executorch.partitioner import LanewisePartitioner  # noqa: E402

__all__ = ["LanewisePartitioner"]
