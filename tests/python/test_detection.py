"""torchvision's operators on boxes and regions, and its detectors."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

import lanewise
from benchmarks.detectors import Detector
from helpers import check, export, kernels, lower

ENGINES = {"simd": {}, "avx2": {"isa": "avx2"}, "fallback": {"engines": "fallback"}}
each_engine = pytest.mark.parametrize("engine", ENGINES)
COUNT = {0: Dim("count", min=0, max=5000)}


def random_boxes(count, extent=100.0, side=30.0):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + torch.rand(count, 2) * side], 1)


def random_regions(count, dtype=torch.float32):
    """Some reach past the image, lie outside it, are empty, or run backwards."""
    boxes = random_boxes(count, 50, 40) - 12
    boxes[1::7] = boxes[1::7].round()
    boxes[2::9, 2:] = boxes[2::9, :2]
    boxes[3::9] = boxes[3::9].roll(2, 1)
    boxes[4:5] = torch.tensor([-900.0, -70, 800, 90])
    return torch.cat([torch.randint(2, (count, 1)), boxes], 1).to(dtype)


def assert_engine(lowered, op, engine):
    if engine != "avx2":  # which an Arm CPU lacks
        lowered.assert_ran(op, engine)


@each_engine
@pytest.mark.parametrize("threshold", [0.0, 1 / 3, 0.5])
def test_nms_keeps_what_eager_keeps(engine, threshold):
    odd = random_boxes(200)
    odd.view(-1)[::13] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -50]).repeat(13)[:62]
    by_class = random_boxes(3000) + torch.randint(20, (3000, 1)) * 131
    on_a_grid = random_boxes(900, 12, 5).round()  # many ratios are the threshold itself
    sets = [random_boxes(n) for n in (70, 0, 1, 17)] + [odd, by_class, on_a_grid, torch.zeros(5, 4)]
    calls = [(boxes, torch.rand(len(boxes)).round(decimals=2)) for boxes in sets]
    lowered = check(
        lambda boxes, scores: ops.nms(boxes, scores, threshold),
        *calls,
        dynamic_shapes=(COUNT, COUNT),
        **ENGINES[engine],
    )
    assert_engine(lowered, "suppress", engine)


def test_nms_in_float64_and_below_zero():
    boxes, scores = random_boxes(99), torch.rand(99)
    check(lambda *xs: ops.nms(*xs, 0.2), (boxes.double(), scores.double()))
    check(lambda *xs: ops.nms(*xs, -1.0), (boxes, scores))


# Plain to_edge itself cannot slice by a size from data.
@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_batched_nms(route):
    def forward(boxes, scores, classes):
        keep = ops.batched_nms(boxes, scores, classes, 0.3)
        return boxes[keep], scores[keep[:10]]

    calls = [(random_boxes(90, extent), torch.rand(90), torch.arange(90) % 3) for extent in (99, 0)]
    check(forward, *calls, route=route)


@each_engine
@pytest.mark.parametrize(
    ("samples", "aligned", "channels"), [(2, False, 70), (-1, True, 19), (3, True, 3)]
)
def test_roi_align(engine, samples, aligned, channels):
    x = torch.randn(2, channels, 13, 17)
    lowered = check(
        lambda x, regions: ops.roi_align(x, regions, (3, 5), 0.4, samples, aligned),
        *((x, random_regions(count)) for count in (60, 0, 1)),
        dynamic_shapes=(None, COUNT),
        **ENGINES[engine],
    )
    assert_engine(lowered, "roi_align", engine)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_roi_align_rounds_16_bit_results_once(dtype):
    x, regions = torch.randn(2, 20, 9, 1).to(dtype), random_regions(30, dtype)
    lowered = lower(export(lambda *xs: ops.roi_align(*xs, 2, 0.25), (x, regions)))
    lowered.assert_ran("roi_align", "simd")
    expected = ops.roi_align(x.float(), regions.float(), 2, 0.25).to(dtype)
    torch.testing.assert_close(lowered(x, regions), [expected])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_way_to_pool_regions(dtype):
    def forward(x, regions):
        return (
            ops.roi_align(x, regions, 3, 0.3),
            ops.roi_pool(x, regions, (2, 3), 0.5),
            *(ops.ps_roi_align(x, regions, (2, 3), 0.3, samples) for samples in (2, -1)),
        )

    check(forward, (torch.randn(2, 12, 11, 14, dtype=dtype), random_regions(40, dtype)))


@each_engine
def test_bad_regions_are_refused(engine):
    x, regions = torch.randn(2, 4, 5, 5), random_regions(3)
    lowered = check(lambda *xs: ops.roi_align(*xs, 2), (x, regions), **ENGINES[engine])
    for column, value, words in [(0, 2, "image 2"), (0, -1, "image -1"), (3, torch.nan, "edge")]:
        bad = regions.clone()
        bad[1, column] = value
        with pytest.raises(lanewise.Error, match=f"region 1.*{words}"):
            lowered(x, bad)


class Pyramid(nn.Module):
    """A backbone of two levels."""

    out_channels = 32

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 32, 2, 2)

    def forward(self, x):
        return {"0": (x := self.fine(x)), "1": self.coarse(x)}


def two_stages(family):
    anchors = AnchorGenerator(((24,), (48,)), ((0.5, 1.0),) * 2)
    pools = {
        f"{part}_roi_pool": ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=32)
        for part in ("box", "mask")[: 1 + (family is detection.MaskRCNN)]
    }
    model = family(Pyramid(), 3, 64, 64, rpn_anchor_generator=anchors, **pools)
    if family is detection.MaskRCNN:  # pasting masks into the image is a loop over detections
        model.transform.postprocess = lambda results, *_: results
    return model


def one_stage(family, **options):
    anchors = AnchorGenerator(((24,), (48,)), ((1.0,),) * 2)
    return family(Pyramid(), 3, 64, 64, anchor_generator=anchors, **options)


def ssd():
    backbone = Pyramid()
    backbone.out_channels = [32, 32]
    return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2], [2]]), (64, 64), 3)


DETECTORS = {
    "faster_rcnn": lambda: two_stages(detection.FasterRCNN),
    "mask_rcnn": lambda: two_stages(detection.MaskRCNN),
    "retinanet": lambda: one_stage(detection.RetinaNet, score_thresh=0.01),
    "fcos": lambda: one_stage(detection.FCOS, score_thresh=0.07),
    "ssd": ssd,
}


@pytest.mark.full
@pytest.mark.parametrize("family", DETECTORS)
def test_a_detector_runs_whole(family):
    """In float64, where rounding does not reorder the near ties of random weights."""
    model = Detector(DETECTORS[family]()).double().requires_grad_(False)
    calls = [(torch.rand(3, 64, 64, dtype=torch.float64),) for _ in range(2)]
    lowered = check(model, *calls, route="executorch", rtol=1e-5, atol=1e-5)
    assert len(lowered(*calls[0])[0]) > 2


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torch_compile_takes_a_detector_as_it_stands():
    model = DETECTORS["faster_rcnn"]().double().eval()
    images = [torch.rand(3, 64, 64, dtype=torch.float64)]
    torch.compiler.reset()
    compiled = torch.compile(model, backend="lanewise")
    with torch.no_grad():
        torch.testing.assert_close(compiled(images), model(images), rtol=1e-5, atol=1e-5)
    assert "conv" in {op for op, *_ in kernels(compiled)}
