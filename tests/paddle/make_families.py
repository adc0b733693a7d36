"""Saves a model with the blocks of PaddleOCR's and PaddleClas's families, and Paddle's results.

    python tests/paddle/make_families.py tests/paddle/fixtures

Run it with paddlepaddle 3.3.1 for the .json file, and with 2.6.2 for the .pdmodel, since Paddle 3
cannot write most of these operators in the older format.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as f
from paddle import nn
from stack_traces import drop_stack_traces

LEGACY = paddle.__version__.startswith("2.")
SHAPE = [4, 6, 8]


def resized(x):
    results = [f.interpolate(x, scale_factor=2), f.interpolate(x, [3, 4], mode="area")]
    for size in ({"size": [7, 5]}, {"scale_factor": 1.7}, {"size": paddle.shape(x)[2:] * 2 - 1}):
        results += [
            f.interpolate(x, **size),
            f.interpolate(x, **size, mode="bilinear"),
            f.interpolate(x, **size, mode="bilinear", align_mode=1),
            f.interpolate(x, **size, mode="bilinear", align_corners=True),
            f.interpolate(x, **size, mode="bicubic"),
        ]
    for size in (
        {"size": [1, 5]},
        {"scale_factor": [1.1, 0.2]},
    ):  # a lone sample, a side that stays
        results += [f.interpolate(x, **size, mode=mode) for mode in ("bilinear", "bicubic")]
    return [*results, f.interpolate(x, [9, 3], mode="bilinear", data_format="NHWC")]


def pooled_and_padded(x):
    return [
        f.max_pool2d(x[:, :, :1], 2, 2),
        f.avg_pool2d(x[:, :, :2], [3, 2], [3, 2], exclusive=False),
        f.adaptive_max_pool2d(x, [2, 3]),
        *(
            f.pad(x[:, :1], [1, 2, 0, 3], mode, 0.5)
            for mode in ("constant", "reflect", "replicate")
        ),
        f.pad(x[:, :1], [0, 0, 1, 0, 0, 2, 3, 0]),
        f.pixel_shuffle(x, 2),
        f.channel_shuffle(x, 2),
    ]


def rearranged(x):
    images, rows = paddle.shape(x)[0], x[:, 0]
    mask = paddle.zeros([1, 6, 8])
    mask[:, :-2, 3:] = 2
    written = rows + 0
    written[:, 1, ::3] = rows[:, 2, :3]
    places = paddle.to_tensor(np.int64([[5, 1], [0, 7], [2, 2]]))
    return [
        *paddle.split(rows, [1, -1, 2], 1),
        *paddle.chunk(rows, 2, 2),
        paddle.unbind(x, 1)[2],
        paddle.unstack(x, 2)[1],
        x[:, 1::2, ::2, ::-3],
        paddle.roll(rows, [-2, 3], [1, 2]),
        paddle.flip(rows, [2]),
        paddle.tile(rows[:, :2], [1, 2, 1]),
        rows[:, :1].expand([-1, 3, -1]),
        rows[:, :1].expand_as(rows),
        mask.expand([images, -1, -1]),
        written,
        paddle.index_select(rows, paddle.to_tensor(np.int64([5, 0, 2])), 1),
        paddle.gather(rows, places[:, 1], 2),
        paddle.gather_nd(rows.transpose([1, 2, 0]), places).transpose([1, 0]),
        paddle.concat([rows[:, :1, :1]] * 70, 2),
        rows.reshape([images, paddle.shape(x)[3] // 2, -1]),
        paddle.full([images, 2], 3.5) + paddle.arange(1, 7, 3).astype("float32"),
        paddle.tril(rows, 1) + 2 * paddle.triu(rows, -2),
    ]


def computed(x):
    a, b = x[:, 0], x[:, 1]
    functions = (paddle.exp, paddle.square, paddle.floor, paddle.ceil, paddle.sign, paddle.sin)
    functions += (paddle.cos, paddle.erf, f.mish, f.softplus, f.elu, f.sigmoid, f.gelu, f.swish)
    positive = (paddle.log, paddle.sqrt, paddle.rsqrt, paddle.reciprocal, lambda y: y**1.5)
    tests = (a < b, a <= 0, a > b, a >= 1, a.floor() == b.floor(), a.floor() != b.floor())
    whole = (a * 9).astype("int64")
    return [
        *(function(a[:, 0]) for function in functions),
        *(function(a[:, 0].abs() + 1) for function in positive),
        paddle.add_n([paddle.maximum(a, b), 2 * paddle.minimum(a, b), a.abs() ** b]),
        paddle.stack([test[:, 0].astype("float32") for test in tests], 1),
        paddle.where(paddle.logical_and(a > 0, paddle.logical_not(b > 0)), a, paddle.ones_like(a)),
        (whole // 4 + 10 * (whole % 4)).astype("float32"),
        paddle.stack([a.sum(1), a.max(1), a.min(1), a.prod(1)], 1),
        (a > 1).any(1).astype("float32") + (a > -1).all(1).astype("float32"),
        paddle.stack([a.argmax(1), a.argmin(1)], 1).astype("float32"),
        a.topk(3)[0] + a.topk(2, largest=False)[1].astype("float32").sum(-1, keepdim=True),
        f.one_hot(a.argmax(2), 8),
        (whole.clip(-2, 3) + 10 * whole.clip(min=1)).astype("float32"),
        a.var(1),
        a.cumsum(1),
        f.log_softmax(a, 1),
        f.normalize(a, axis=2),
        paddle.bmm(a, b.transpose([0, 2, 1])),
    ]


class Families(nn.Layer):
    def __init__(self):
        super().__init__()
        self.on_images = nn.LayerList(
            [
                nn.Conv2DTranspose(4, 1, 2, 2),
                nn.Conv2DTranspose(4, 2, 3, 2, 1, output_padding=1, groups=2),
                nn.Conv2DTranspose(4, 4, (1, 3), groups=4, dilation=2),
                nn.Conv2DTranspose(8, 1, 2, 2, data_format="NHWC"),
                nn.LayerNorm([6, 8]),
                nn.GroupNorm(2, 4),
                nn.InstanceNorm2D(4),
                nn.PReLU(4),
            ]
        )
        self.recurrent = nn.LayerList(
            [
                nn.LSTM(8, 3, 2, direction="bidirectional"),
                nn.GRU(8, 3, direction="bidirectional"),
                nn.SimpleRNN(8, 3),
            ]
        )
        self.table = nn.Embedding(8, 3, padding_idx=2)
        self.offsets = nn.Conv2D(4, 12, 2)
        self.deformable = paddle.vision.ops.DeformConv2D(4, 2, 2)
        self.sized = nn.Conv2DTranspose(4, 1, 3, 2)

    def forward(self, x):
        results = [layer(x) for layer in self.on_images]
        results += [self.sized(x, output_size=[14, 17]), self.table(x[:, 0].argmax(2))]
        offsets, mask = paddle.split(self.offsets(x), [8, 4], 1)
        results += [self.deformable(x, offsets, f.sigmoid(mask)), self.deformable(x, offsets)]
        grid = x[:, :2].transpose([0, 2, 3, 1])
        results += [f.grid_sample(x, grid), f.grid_sample(x, grid, "bilinear", "border", False)]
        results += [layer(x[:, 0])[0] for layer in self.recurrent]
        results += [state.transpose([1, 0, 2]) for state in self.recurrent[0](x[:, 1])[1]]
        return results + resized(x[:, :1]) + pooled_and_padded(x) + rearranged(x) + computed(x)


def main():
    prefix = Path(sys.argv[1], "pdmodel" if LEGACY else "json", "families")
    random, network = np.random.default_rng(0), Families()
    for parameter in network.parameters():
        parameter.set_value(random.uniform(-1, 1, parameter.shape).astype(np.float32))
    network.eval()
    x = random.standard_normal([2, *SHAPE], np.float32)
    np.savez_compressed(prefix, x, *(y.numpy() for y in network(paddle.to_tensor(x))))
    specs = [paddle.static.InputSpec([None, *SHAPE], "float32", "image")]
    paddle.jit.save(paddle.jit.to_static(network, specs, full_graph=True), str(prefix))
    prefix.with_suffix(".pdiparams.info").unlink(missing_ok=True)
    if LEGACY:
        drop_stack_traces(prefix.with_suffix(".pdmodel"))


main()
