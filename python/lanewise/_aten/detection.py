"""torchvision's operators on boxes and regions."""

from lanewise._aten.registry import translates
from lanewise._aten.translator import Translator
from lanewise._graph import Attribute, Value


@translates("torchvision.nms")
def _nms(t: Translator, boxes: Value, scores: Value, threshold: float) -> Value:
    return t.node("nms", boxes, scores, threshold=threshold)


def _over_regions(t: Translator, op: str, x: Value, regions: Value, **more: Attribute) -> Value:
    return t.node(op, x, regions, shape=t.shape[2:], channels_first=True, **more)


@translates("torchvision.roi_align")
def _roi_align(
    t: Translator,
    x: Value,
    regions: Value,
    scale: float,
    height: int,
    width: int,
    samples: int,
    aligned: bool,
) -> Value:
    return _over_regions(
        t, "roi_align", x, regions, scale=scale, samples=max(samples, 0), aligned=aligned
    )


@translates("torchvision.ps_roi_align")
def _ps_roi_align(
    t: Translator, x: Value, regions: Value, scale: float, height: int, width: int, samples: int
) -> list[Value | None]:
    manner = {"samples": max(samples, 0), "aligned": True, "by_position": True}
    return [_over_regions(t, "roi_align", x, regions, scale=scale, **manner), None]


@translates("torchvision.roi_pool")
def _roi_pool(
    t: Translator, x: Value, regions: Value, scale: float, height: int, width: int
) -> list[Value | None]:
    return [_over_regions(t, "roi_pool", x, regions, scale=scale), None]
