"""Sessions with the plugin for ONNX Runtime, against its CPU provider."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.importorskip("onnxruntime")

import onnx
import onnxruntime
from onnx import helper, numpy_helper

import lanewise
import onnx_nodes
from lanewise._cli import main
from lanewise.onnxruntime import InferenceSession, get_ep_name, get_library_path
from onnx_models import (
    RANDOM,
    codes,
    compare,
    explained,
    f32,
    i8,
    kernels,
    model,
    normal,
    session,
    u8,
)

ROOT = Path(__file__).parents[2]


def encoder():
    """A layer of BERT, written out as in opset 11."""
    projections = "".join(
        f"{n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, split) {n} = Transpose<perm = {order}>({n}1) "
        for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return model(
        f"""(int64[B, S] ids, int64[B, S] mask) => (float[B, S, 64] y) {{
        shape = Shape(ids)  b0 = Gather(shape, zero)  s0 = Gather(shape, one)
        b = Unsqueeze<axes = [0]>(b0)  s = Unsqueeze<axes = [0]>(s0)
        split = Concat<axis = 0>(b, s, heads)  joined = Concat<axis = 0>(b, s, rest)
        places = Slice(positions, start, s, axis)
        e0 = Gather(table, ids)  e1 = Gather(table, places)  x = Add(e0, e1)
        m0 = Unsqueeze<axes = [1, 2]>(mask)  m1 = Cast<to = 1>(m0)  m2 = Sub(unit, m1)
        m = Mul(m2, lowest)  {projections}
        a0 = MatMul(q, k)  a1 = Div(a0, four)  a2 = Add(a1, m)  a3 = Softmax<axis = 3>(a2)
        a4 = MatMul(a3, v)  a5 = Transpose<perm = [0, 2, 1, 3]>(a4)  a = Reshape(a5, joined)
        mean = ReduceMean<axes = [-1]>(a)  c = Sub(a, mean)  c2 = Pow(c, two)
        var = ReduceMean<axes = [-1]>(c2)  d0 = Add(var, tiny)  d = Sqrt(d0)  n = Div(c, d)
        h = MatMul(n, wo)  g0 = Div(h, root)  g1 = Erf(g0)  g2 = Add(g1, unit)  g3 = Mul(h, g2)
        y = Mul(g3, half) }}""",
        11,
        **{f"w{n}": normal(64, 64, scale=0.1) for n in "qkvo"},
        zero=0,
        one=1,
        heads=[4, 16],
        rest=[-1],
        start=[0],
        axis=[1],
        unit=f32(1),
        two=f32(2),
        four=f32(4),
        half=f32(0.5),
        root=f32(2**0.5),
        tiny=f32(1e-5),
        lowest=np.finfo(f32).min,
        table=normal(50, 64),
        positions=np.arange(40)[None],
    )


def texts(batch, length):
    mask = np.arange(length) < RANDOM.integers(1, length + 1, (batch, 1))
    return {"ids": RANDOM.integers(0, 50, (batch, length)), "mask": mask.astype(np.int64)}


@pytest.mark.parametrize("alone", [True, False])
def test_a_transformer_takes_any_batch_and_length(alone):
    compare(encoder(), texts(1, 1), texts(3, 17), texts(2, 40), alone=alone)


def test_a_transformer_is_one_region_with_its_patterns_found(tmp_path):
    method = explained(encoder(), tmp_path)
    assert (method["delegate_calls"], method["host_operators"]) == (1, [])
    ops = {part["op"] for node in method["nodes"] for part in [node, *node["fused"]]}
    assert {"attention", "norm.layer", "unary.gelu"} <= ops
    assert not ops & {"softmax", "set_size", "restride", "size"}


def test_attention_is_found_behind_pytorchs_search_for_nan(tmp_path):
    made = model(
        """(float[1, 2, 40, 16] q, float[1, 2, 16, 40] k, float[1, 2, 40, 16] v, float[40, 40] mask)
        => (float[1, 2, 40, 16] y) { a = MatMul(q, k)  b = Add(a, mask)  p = Softmax(b)
        bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, v) }""",
        zero=f32(0),
    )
    q, v, mask = normal(1, 2, 40, 16), normal(1, 2, 40, 16), normal(40, 40)
    mask[3], q[0, 0, 5, 0], v[0, 1, 7, 2] = -np.inf, np.nan, np.nan
    compare(made, {"q": q, "k": normal(1, 2, 16, 40), "v": v, "mask": mask})
    assert len(kernels(explained(made, tmp_path), "attention")) == 1


def test_options_reach_the_model():
    made, feeds = encoder(), texts(4, 30)
    plain = session(made).run(None, feeds)[0]
    skipped = session(made, skip_padding=True).run(None, feeds)[0]
    np.testing.assert_allclose(skipped, plain * feeds["mask"][..., None], atol=1e-5)
    with pytest.raises(lanewise.Error, match="precision must be"):
        session(made, precision="fp4")


def test_the_plugin_checks_options_for_other_languages():
    session(encoder())
    settings = onnx_nodes.settings()
    devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == get_ep_name()]
    settings.add_provider_for_devices(devices, {"speed": "high"})
    with pytest.raises(Exception, match="there is no option 'speed'"):
        onnxruntime.InferenceSession(encoder().SerializeToString(), settings, enable_fallback=False)


def test_a_failure_names_its_cause_and_leaves_the_session_usable():
    ours, feeds = session(encoder()), texts(2, 5)
    before = ours.run(None, feeds)[0]
    with pytest.raises(Exception, match="Lanewise: .*index"):
        ours.run(None, feeds | {"ids": feeds["ids"] + 50})
    with pytest.raises(Exception, match="Lanewise: .*must broadcast"):
        ours.run(None, texts(1, 41))
    np.testing.assert_array_equal(ours.run(None, feeds)[0], before)


@pytest.mark.parametrize("dtype", [f32, np.float16, np.int64, i8, u8, np.bool_])
@pytest.mark.parametrize("op", ["Max", "Min"])
def test_the_extreme_of_an_empty_axis_is_that_of_its_type(op, dtype):
    name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    text = f"({name}[A, 3, B] x) => ({name}[3] y) {{ y = Reduce{op}<keepdims = 0>(x, axes) }}"
    ours = session(model(text, axes=[0, 2]))
    if np.issubdtype(dtype, np.integer):
        bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        bounds = (False, True) if dtype == np.bool_ else (-np.inf, np.inf)
    for shape in (2, 3, 4), (0, 3, 4), (2, 3, 0), (0, 3, 0), (1, 3, 1):
        x = RANDOM.integers(-2, 3, shape).astype(dtype)
        expected = getattr(x, op.lower())((0, 2), initial=bounds[op == "Min"])
        np.testing.assert_array_equal(ours.run(None, {"x": x})[0], expected, strict=True)


def test_a_computed_entry_of_a_shape_may_be_minus_one_or_zero():
    made = model(
        """(float[N, 6] x, float[M] z) => (float[?, ?] y) { m = Shape(z)  rows = Sub(m, two)
        shape = Concat<axis = 0>(rows, six)  y = Reshape(x, shape) }""",
        two=[2],
        six=[6],
    )
    compare(made, *({"x": normal(4, 6), "z": normal(m)} for m in (6, 1, 2)))
    with pytest.raises(Exception, match="Lanewise: "):
        session(made).run(None, {"x": normal(4, 6), "z": normal(0)})


def test_pytorchs_amounts_of_padding_are_read_from_no_tensor(tmp_path):
    made = model(
        """(float[N, 40, 64] x) => (float[?, ?, ?] y) { n = Shape<end = 1>(x)
        flat = Concat<axis = 0>(first, n, rest)  pairs = Reshape(flat, by_two)
        flipped = Slice(pairs, last, far, zero, last)  sides = Transpose<perm = [1, 0]>(flipped)
        amounts = Reshape(sides, last)  a = MatMul(x, w)  y = Pad(a, amounts) }""",
        first=[1],
        rest=[2, 3, 0, 4],
        by_two=[-1, 2],
        last=[-1],
        far=[1 - 2**63],
        zero=[0],
        w=normal(64, 64, scale=0.1),
    )
    compare(made, {"x": normal(5, 40, 64)}, {"x": normal(1, 40, 64)})
    ops = {node["op"] for node in explained(made, tmp_path)["nodes"]}
    assert "pad.constant" in ops
    assert "set_size" not in ops


@pytest.mark.parametrize("axis", [0, 1])
def test_indices_that_were_joined(axis):
    made = model(
        f"""(float[4, 5] x, int64[A, 1] i, int64[B, 1] j) => (float[?] y) {{
        at = Concat<axis = {axis}>(i, j)  taken = GatherND(x, at)  y = Reshape(taken, flat) }}""",
        flat=[-1],
    )
    i, j = np.array([[3], [0], [-1]]), np.array([[1], [2], [0]])
    compare(made, {"x": normal(4, 5), "i": i, "j": j})


@pytest.mark.parametrize("largest", [7, 60])
def test_large_int8_weights_are_transposed_when_packed_or_narrowed(largest):
    made = model(
        "(float[N, 320] x) => (float[N, 256] y) { v = DequantizeLinear(w, s)  y = MatMul(x, v) }",
        w=RANDOM.integers(-largest, largest + 1, (320, 256), i8),
        s=f32(2**-9),
    )
    compare(made, {"x": normal(3, 320)})


def test_dimensions_of_one_name_may_differ():
    one_mask = texts(3, 9) | {"mask": texts(1, 9)["mask"]}
    compare(encoder(), texts(3, 9), one_mask, texts(2, 4))
    with pytest.raises(Exception, match="Lanewise: .*must broadcast"):
        session(encoder()).run(None, texts(3, 9) | {"mask": texts(3, 8)["mask"]})
    made = model("(float[N, 4] x, float[N, 4] z) => (float[?, 4] y) { y = Concat<axis=0>(x, z) }")
    compare(made, *({"x": normal(2, 4), "z": normal(n, 4)} for n in (2, 5, 0, 1)))


def test_a_later_region_does_not_believe_what_follows_from_a_name():
    """The difference of the two lengths is zero by their names, and reaches the second region."""
    made = model(
        """(float[N, 64] x, float[N, 64] z) => (float[?, 64] y) {
        n = Shape<end = 1>(x)  m = Shape<end = 1>(z)  past = Sub(m, n)
        a = MatMul(z, w)  b = Hardmax(a)  c = Slice(b, past, far)  y = MatMul(c, w) }""",
        w=normal(64, 64, scale=0.1),
        far=[2**63 - 1],
    )
    compare(made, *({"x": normal(n, 64), "z": normal(5, 64)} for n in (5, 2, 5)), alone=False)


def test_a_model_that_needs_its_names_to_hold_says_so():
    made = model(
        """(float[N, 4] x, float[N, 4] z) => (float[?, ?] y) { n = Shape<end = 1>(x)
        m = Shape<end = 1>(z)  axis = Sub(m, n)  y = ReduceSum(x, axis) }"""
    )
    compare(made, {"x": normal(2, 4), "z": normal(2, 4)})
    with pytest.raises(Exception, match="dimensions of one name differ.*'axis' is constant"):
        session(made).run(None, {"x": normal(2, 4), "z": normal(3, 4)})


def test_a_large_table_and_several_huge_pages_of_weights():
    made = model(
        """(int64[N] ids) => (float[N, 1024] y) { a = Gather(table, ids)
        b = MatMul(a, u)  c = MatMul(b, v)  y = MatMul(c, w) }""",
        table=normal(700, 1024),
        **{name: normal(1024, 1024, scale=1 / 32) for name in "uvw"},
    )
    compare(made, {"ids": np.array([0, 699, 350])}, threads=3)


def test_sessions_run_from_several_threads():
    made, calls = encoder(), [texts(1 + i % 3, 5 + i) for i in range(24)]
    for feeds in calls[::5]:  # for the general model
        feeds["mask"] = feeds["mask"][:1]
    sessions = [session(made, threads=2), session(made, threads=2)]
    expected = [sessions[0].run(None, feeds)[0] for feeds in calls]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: sessions[i % 2].run(None, calls[i])[0], range(len(calls)))
        for got, answer in zip(results, expected, strict=True):
            np.testing.assert_array_equal(got, answer)


def test_a_dimension_that_varies_stretches_when_it_is_one():
    made = model(
        "(float[A, B] x, float[C, D] z) => (float[E, F] y) { s = Add(x, z) y = Mul(s, x) }"
    )
    shapes = [((3, 4), (3, 4)), ((1, 4), (3, 1)), ((3, 4), (1, 1)), ((1, 2), (0, 2))]
    compare(made, *({"x": normal(*a), "z": normal(*b)} for a, b in shapes))
    with pytest.raises(Exception, match="must broadcast"):
        session(made).run(None, {"x": normal(2, 4), "z": normal(3, 4)})


def test_a_mask_stretches_when_it_comes_before_the_scores():
    made = model(
        """(float[A, 2, B, C] mask, float[N, 2, 3, 4] q) => (float[N, 2, 3, 3] y) {
        scores = MatMul(q, k)  a = Add(mask, scores)  y = Softmax(a) }""",
        k=normal(4, 3),
    )
    compare(made, {"mask": normal(1, 2, 1, 3), "q": normal(2, 2, 3, 4)})


@pytest.mark.parametrize("leftover", ["Hardmax(a)", "EyeLike(a)"])
def test_sizes_from_before_an_input_was_made_to_vary_are_not_believed(leftover, tmp_path):
    made = model(
        f"""(float[N, 64] x) => (float[N, 64] y) {{
        a = MatMul(x, w)  b = {leftover}  c = Add(a, b)  d = MatMul(c, w)  y = Relu(d) }}""",
        w=normal(64, 64, scale=0.1),
    )
    made.graph.value_info.extend(helper.make_tensor_value_info(n, 1, [1, 64]) for n in "ab")
    compare(made, {"x": normal(3, 64)}, alone=False)
    assert explained(made, tmp_path)["delegate_calls"] == 2


def test_the_state_of_a_loop_may_grow(tmp_path):
    made = model(
        """(float[N, 64] x, int64 n, bool go) => (float[?, 64] y) { y = Loop(n, go, x) <
        body = b (int64 i, bool c, float[N, 64] p) => (bool d, float[?, 64] q) { d = Identity(c)
        a = MatMul(p, w)  e = MatMul(x, w)  q = Concat<axis = 0>(a, e) }> }"""
    )
    made.graph.initializer.append(numpy_helper.from_array(normal(64, 64, scale=0.1), "w"))
    compare(made, {"x": normal(2, 64), "n": np.array(3), "go": np.array(True)}, alone=False)
    assert explained(made, tmp_path)["delegate_calls"] == 1


@pytest.mark.parametrize(
    ("body", "opset", "reason"),
    [
        ('y = Resize<mode = "linear">(q, "", "", larger)', 21, "interpolates integers"),
        (
            'y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, "", same)',
            21,
            "cropping",
        ),
        ("y = com.microsoft.MatMulIntegerToFloat(q, m, four, one)", 21, "one scale"),
        ("y = GroupNormalization<num_groups = 2>(x, two, two)", 18, "a scale for each group"),
    ],
)
def test_forms_that_would_differ_are_left(body, opset, reason, tmp_path):
    result = "uint8" if "larger" in body else "float"
    made = model(
        f"(float[1, C, 4, 4] x, uint8[1, 4, 4, 4] q) => ({result}[?, ?, ?, ?] y) {{ {body} }}",
        opset,
        larger=[1, 4, 7, 7],
        same=[1, 4, 4, 4],
        roi=np.array([0, 0, 0.5, 0.5, 1, 1, 1, 1], f32),
        m=codes(i8, 4, 4),
        four=normal(4),
        two=normal(2),
        one=f32(1),
    )
    assert any(reason in left["reason"] for left in explained(made, tmp_path)["host_operators"])


def around_a_leftover():
    return model(
        """(float[N, 64] x) => (float[N, 2, 32] y) {
        a = MatMul(x, w)  n = Shape<end = 1>(a)  shape = Concat<axis = 0>(n, halves)
        b = Hardmax(a)  c = Add(a, b)  d = MatMul(c, w)  y = Reshape(d, shape) }""",
        w=normal(64, 64, scale=0.1),
        halves=[2, 32],
    )


def test_what_is_left_runs_on_the_cpu_provider_and_the_log_says_why(tmp_path, capfd):
    made = around_a_leftover()
    compare(made, {"x": normal(1, 64)}, {"x": normal(9, 64)}, alone=False)
    method = explained(made, tmp_path)
    assert method["delegate_calls"] == 2
    assert [left["op"] for left in method["host_operators"]] == ["Hardmax"]
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 1
    InferenceSession(made.SerializeToString(), settings)
    assert "Lanewise leaves Hardmax 'b': Lanewise has no translation" in capfd.readouterr().err


def test_a_small_region_is_left(tmp_path):
    made = model("(float[4] x) => (float[4] y) { a = Relu(x) y = Add(a, x) }")
    method = explained(made, tmp_path)
    assert method["delegate_calls"] == 0
    assert all("so small" in left["reason"] for left in method["host_operators"])
    compare(made, {"x": normal(4)}, alone=False)


def test_the_branches_of_an_if_are_offered_in_turn(tmp_path):
    made = model(
        """(float[N, 64] x, bool c) => (float[N, 64] y) { y = If(c) <
        then_branch = a () => (float[N, 64] r) { t = MatMul(x, w)  r = Relu(t) },
        else_branch = b () => (float[N, 64] r) { t = Tanh(x)  r = MatMul(t, w) }> }"""
    )
    made.graph.initializer.append(numpy_helper.from_array(normal(64, 64, scale=0.1), "w"))
    compare(made, *({"x": normal(5, 64), "c": np.array(c)} for c in (True, False)), alone=False)
    assert explained(made, tmp_path)["delegate_calls"] == 2


def test_weights_may_be_external(tmp_path):
    made, feeds = encoder(), texts(2, 9)
    expected = session(made).run(None, feeds)[0]
    onnx.save(made, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    ours = InferenceSession(tmp_path / "m.onnx", onnx_nodes.settings())
    np.testing.assert_array_equal(ours.run(None, feeds)[0], expected)


def test_large_weights_are_right_in_each_order_that_they_are_read():
    """Loading transposes these only when it packs them, unless a rewrite reads them first."""
    made = model(
        """(float[N, 160] x, float[1, 64, 5, 5] image) =>
        (float[N, 160] y, float[160, 160] t, float[1, 64, 5, 5] z) {
        a = MatMul(x, w)  b = Gemm<transB = 1>(a, w)  c = MatMul(b, v)  y = Mul(c, gains)
        t = Transpose(w)  d = Conv(image, filters)  z = ConvTranspose(d, filters) }""",
        **{name: normal(160, 160, scale=0.08) for name in "wv"},
        gains=normal(160),
        filters=normal(64, 64, 3, 3, scale=0.04),
    )
    compare(made, {"x": normal(3, 160), "image": normal(1, 64, 5, 5)})


def test_an_output_may_be_bound_to_an_input():
    made, x = model("(float[90, 90] x) => (float[90, 90] y) { y = Transpose(x) }"), normal(90, 90)
    ours, value = session(made), onnxruntime.OrtValue.ortvalue_from_numpy(x.copy())
    binding = ours.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    ours.run_with_iobinding(binding)
    np.testing.assert_array_equal(value.numpy(), x.T)


def test_profile_takes_an_onnx_file(tmp_path, capsys):
    onnx.save(encoder(), tmp_path / "m.onnx")
    assert main(["profile", str(tmp_path / "m.onnx"), "--shape", "2x9", "--shape", "2x9"]) == 0
    assert re.search(r"i64\[2, 9\].*attention", capsys.readouterr().out, re.DOTALL)
    (tmp_path / "m.onnx").write_bytes(b"not a model")
    assert main(["explain", str(tmp_path / "m.onnx")]) == 1
    assert "ONNX Runtime cannot load" in capsys.readouterr().err


def test_it_needs_no_torch(tmp_path):
    onnx.save(encoder(), tmp_path / "m.onnx")
    code = "import sys, lanewise; lanewise.onnxruntime.InferenceSession(sys.argv[1]);"
    code += "lanewise.explain(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "m.onnx"], check=True)


def test_a_c_program_registers_the_plugin(tmp_path):
    program = ROOT / "build/native/onnxruntime_host"
    if not program.exists():
        pytest.skip("`make test-python` builds the program")
    w = normal(4, 3)
    onnx.save(model("(float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=w), tmp_path / "m")
    host = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.*"))
    printed = subprocess.check_output([program, host, get_library_path(), tmp_path / "m"])
    expected = np.tile(np.arange(1, 5) @ w, 2)
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)


def test_the_docs_list_every_operator():
    sources = "".join(path.read_text() for path in (ROOT / "hosts/onnxruntime/ops").glob("*.c"))
    rows = set(re.findall(r'^    \{"((?:ms\.)?[A-Z]\w+)",', sources, re.MULTILINE))
    section = (ROOT / "docs/onnxruntime.md").read_text().split("## What is taken")[1]
    cells = re.findall(r"^\| (.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    assert set(re.findall(r"`([\w.]+)`", " ".join(cells))) == rows
