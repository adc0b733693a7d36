"""What the suite measures: every model, format and runtime that it combines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

TRANSFORMERS = ("minilm", "vit", "whisper")
DEPTHWISE = ("mobilenet", "convnext")
CNNS = ("resnet", *DEPTHWISE)
SCALED = ("blocks", "blocks-10x-batch", "blocks-10x-layers")
FLOATS = ("fp32", "fp16", "bf16")

# A format with this suffix is the same file, loaded with `int8_activations`.
INT8_ACTIVATIONS = "+a8"
DECODER_FORMATS = (
    *("fp32", "bf16", "8da4w", "int8", "int4", "fp6", "fp6-e3m2"),
    *("int8+a8", "int4+a8", "fp6+a8"),
)
PREFILL_TOKENS = 128
DECODE_TOKENS = 64

# These run the PyTorch module itself.
IN_PYTORCH = ("eager", "inductor", "lanewise-compile")
# These run Lanewise's file on so many threads, whatever the others have.
FIXED_THREADS = {"lanewise-1-thread": 1, "lanewise-2-threads": 2}


@dataclass(frozen=True)
class Decoder:
    cache_length: int = 512
    all_logits: bool = False  # the peers compute only the last position's


DECODER_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODERS = {
    "smollm2": Decoder(),
    "smollm2-4096": Decoder(cache_length=4096),
    "smollm2-all-logits": Decoder(all_logits=True),
}


@dataclass(frozen=True)
class Case:
    model: str
    format: str
    runtime: str
    baseline: str = ""  # the folder of another checkout, whose Lanewise runs in place of this one

    @property
    def name(self) -> str:
        return f"{self.model}/{self.format}/{self.runtime}"

    @property
    def label(self) -> str:
        return f"{self.name} in the baseline" if self.baseline else self.name

    @property
    def family(self) -> str:
        """Cases of one family take turns, so that their ratios can be trusted."""
        return self.model.split("-")[0]

    @property
    def is_ours(self) -> bool:
        return self.runtime.startswith("lanewise")

    @property
    def is_decoder(self) -> bool:
        return self.model in DECODERS

    @property
    def is_compiled(self) -> bool:
        """By torch.compile, during the first call."""
        return self.runtime in ("inductor", "lanewise-compile")

    @property
    def stored(self) -> "Case":
        """The case whose exported file this one runs."""
        runtime = "lanewise" if self.runtime in FIXED_THREADS else self.runtime
        return replace(self, format=self.format.removesuffix(INT8_ACTIVATIONS), runtime=runtime)

    @property
    def loaded(self) -> "Case":
        """The same, but for PyTorch the case that holds the pickled module."""
        if self.runtime in IN_PYTORCH:
            return Case(self.model, self.format, "module")
        return self.stored

    @property
    def reference(self) -> "Case":
        """The case that holds the inputs, and eager PyTorch's answer in the same format."""
        if self.is_decoder:
            return Case(self.family, "fp32", "reference")
        return Case(self.model, self.stored.format, "reference")

    @property
    def truth(self) -> "Case":
        """The case that holds eager PyTorch's answer in fp32."""
        return replace(self.reference, format="fp32")


def _grid(models: Sequence[str], formats: Sequence[str], runtimes: Sequence[str]) -> Iterator[Case]:
    return (Case(*parts) for parts in product(models, formats, runtimes))


_BIG_FOUR = (*TRANSFORMERS, "resnet")
ALL = (
    *_grid(_BIG_FOUR, FLOATS, ["lanewise", "stock", "eager"]),
    *_grid(_BIG_FOUR, ["fp32", "fp16"], ["onnxruntime"]),
    *_grid(_BIG_FOUR, ["fp32", "bf16"], ["lanewise-compile", "inductor"]),
    *_grid(TRANSFORMERS, ["8da8w", "8da4w"], ["lanewise", "stock"]),
    *_grid(TRANSFORMERS, ["8da8w"], ["onnxruntime"]),
    *_grid(TRANSFORMERS, ["int4", "fp6"], ["lanewise"]),
    *_grid(["resnet"], ["static-int8"], ["lanewise", "stock"]),
    *_grid(DEPTHWISE, FLOATS, ["lanewise"]),
    *_grid(DEPTHWISE, ["fp32"], ["stock", "onnxruntime", "eager"]),
    *_grid(["vit"], ["fp32"], list(FIXED_THREADS)),
    *_grid(["add"], ["fp32"], ["lanewise", "stock"]),
    *_grid(SCALED, ["fp32"], ["lanewise"]),
    *_grid(["smollm2"], DECODER_FORMATS, ["lanewise"]),
    Case("smollm2", "8da4w", "export_llm"),
    Case("smollm2", "q4_0", "llama.cpp"),
    Case("smollm2-4096", "8da4w", "lanewise"),
    *_grid(["smollm2-all-logits"], ["8da4w"], ["lanewise", "stock"]),
)

# Few enough to export and run in five minutes.
QUICK = (
    "minilm/fp32,bf16,8da8w/lanewise,stock,onnxruntime,eager",
    "add",
    *(f"kernels/{word}" for word in ("ceiling", "x2048x2048", "layer_norm")),
)


def select(filters: Sequence[str], baseline: str = "") -> list[Case]:
    """The cases that match any filter: words between slashes, with commas between choices.

    With a baseline, each of Lanewise's cases is followed by the same case in that checkout.
    """

    def matches(case: Case, pattern: str) -> bool:
        words = {case.model, case.format, case.runtime}
        return all(words & set(choices.split(",")) for choices in pattern.split("/"))

    selected = []
    for case in ALL:
        if any(matches(case, pattern) for pattern in filters):
            selected.append(case)
            if baseline and case.is_ours:
                selected.append(replace(case, baseline=baseline))
    return selected
