"""What becomes of an operator that neither Lanewise nor ExecuTorch can run."""

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

import lanewise
from helpers import export
from lanewise.executorch import LanewisePartitioner


def shuffled(x):
    return (x * 2)[torch.randperm(3)]


def lowered(function, partitioners=1, **config):
    return to_edge_transform_and_lower(
        export(function, (torch.ones(3),)),
        partitioner=[LanewisePartitioner() for _ in range(partitioners)],
        compile_config=EdgeCompileConfig(**config),
    )


@pytest.mark.parametrize(
    ("function", "words"),
    [(shuffled, "aten.randperm.*generator"), (torch.lgamma, "aten.lgamma.*no such operator")],
)
def test_lowering_fails_with_the_reason(function, words):
    with pytest.raises(lanewise.Error, match=f"(?s)Neither Lanewise nor ExecuTorch.*{words}"):
        lowered(function)


@pytest.mark.parametrize(
    "config",
    [
        {"_core_aten_ops_exception_list": [torch.ops.aten.randperm.default]},
        {"_check_ir_validity": False},
    ],
)
def test_a_user_may_bring_the_kernel(config):
    with pytest.warns(UserWarning, match="aten.randperm.*ExecuTorch has no kernel for it"):
        lowered(shuffled, **config).to_executorch()


def test_a_later_partitioner_gets_its_turn():
    with (
        pytest.warns(UserWarning, match="no kernel"),
        pytest.raises(lanewise.Error, match="Neither"),
    ):
        lowered(shuffled, partitioners=2)  # the first only warns
