"""For a sample of each of PyTorch's operators, torch.compile runs the kernels that export does."""

import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import lanewise
from helpers import Fn, export, kernels

LEFT_OUT = {
    "native_batch_norm",  # only torch.compile traces its undeclared update of the statistics
    # Dynamo makes no graph of a lone item(), nor of the seeding that OpInfo puts around the others.
    "item",
    "nn.functional.multi_head_attention_forward",
    "nn.functional.scaled_dot_product_attention",
}
INFOS = [i for i in op_db if torch.float32 in i.supported_dtypes("cpu") and i.name not in LEFT_OUT]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("models")
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_the_kernels_are_exports(info):
    samples = itertools.islice(info.sample_inputs("cpu", torch.float32), 8)
    plain = [sample for sample in samples if isinstance(sample.input, torch.Tensor)]
    if not plain:
        pytest.skip("its first argument is no tensor")
    sample = max(plain, key=lambda sample: sample.input.numel())
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    op, inputs = info.op, [leaves[index].clone() for index in places]

    def function(*tensors):
        filled = [tensors[places.index(i)] if i in places else x for i, x in enumerate(leaves)]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return op(*args, **kwargs)

    try:
        exported = lanewise.compile(export(function, inputs))
    except Exception:  # export refuses in many ways
        pytest.skip("export or Lanewise does not take it")
    # Otherwise Dynamo breaks the graph at a size from data.
    whole = any(op == "set_size" for op, *_ in kernels(exported))
    run = torch.compile(Fn(function), backend="lanewise", fullgraph=whole)
    run(*inputs)
    assert kernels(run) == kernels(exported)
