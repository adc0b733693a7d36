"""Runs a pretrained model in bf16 on ExecuTorch, with Lanewise and with the stock backend."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.schema import DelegateCall, KernelCall
from executorch.runtime import Runtime
from matplotlib import cbook
from PIL import Image
from rich.console import Console

import lanewise
from lanewise.executorch import LanewisePartitioner

SENTENCES = (
    "The film was a delight from start to finish.",
    "I enjoyed every minute of that movie.",
    "The train to the coast was late again, and dirty.",
)


@dataclass
class Task:
    model: Any
    inputs: dict[str, torch.Tensor]
    describe: Callable[[torch.Tensor], list[str]]  # puts the model's first output into words


def best_labels(model: Any, logits: torch.Tensor, count: int) -> list[str]:
    chances, labels = logits.float().softmax(-1).topk(min(count, len(logits)))
    names = (model.config.id2label[label] for label in labels.tolist())
    return [f"{chance:6.1%}  {name}" for chance, name in zip(chances, names, strict=True)]


def classify_image(name: str, path: str | None) -> Task:
    path = path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor(Image.open(path).convert("RGB"), return_tensors="pt").pixel_values
    return Task(
        model,
        {"pixel_values": pixels.bfloat16().contiguous()},
        lambda logits: [f"{Path(path).name} shows", *best_labels(model, logits[0], 5)],
    )


def tokenize(name: str, texts: Sequence[str]) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
    return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}


def classify_texts(name: str, texts: Sequence[str]) -> Task:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def describe(logits: torch.Tensor) -> list[str]:
        pairs = zip(logits, texts, strict=True)
        return [f"{best_labels(model, row, 1)[0]}: {text}" for row, text in pairs]

    return Task(model, tokenize(name, texts), describe)


def compare_texts(name: str, texts: Sequence[str]) -> Task:
    inputs = tokenize(name, texts)

    def describe(states: torch.Tensor) -> list[str]:
        vectors = (states.float() * inputs["attention_mask"][..., None]).sum(1)
        pairs = zip(torch.cosine_similarity(vectors, vectors[:1]), texts, strict=True)
        return ["Likeness to the first text", *(f"{x:6.2f}  {text}" for x, text in pairs)]

    return Task(transformers.AutoModel.from_pretrained(name), inputs, describe)


def choose_task(name: str, image: str | None, texts: Sequence[str]) -> Task:
    config = transformers.AutoConfig.from_pretrained(name)
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return classify_image(name, image)
    if any(kind.endswith("ForSequenceClassification") for kind in config.architectures or []):
        return classify_texts(name, texts)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder:
        return compare_texts(name, texts)
    raise ValueError(
        f"{name} is not an image classifier, a text classifier or a text encoder. "
        "For a language model, see examples/chat.py."
    )


@contextmanager
def step(title: str) -> Iterator[None]:
    console, start = Console(stderr=True, highlight=False, markup=False), time.perf_counter()
    console.print(title)
    with console.status(""):
        yield
    console.print(f"  took {time.perf_counter() - start:.0f} s")


def lower(exported: Any, partitioner: Any, path: Path) -> str:
    """Writes the .pte file, and says how the model was divided."""
    program = to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch()
    path.write_bytes(program.buffer)
    chain = program.executorch_program.execution_plan[0].chains[0]
    calls = Counter(type(instruction.instr_args) for instruction in chain.instructions)
    return f"delegate calls: {calls[DelegateCall]}, host operators: {calls[KernelCall]}"


def run(path: Path, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, float]:
    """The first output, and the median time of two seconds' calls, less the first of several."""
    method = Runtime.get().load_program(path).load_method("forward")
    times: list[float] = []
    while sum(times) < 2:
        start = time.perf_counter()
        output = method.execute(inputs)[0]
        times.append(time.perf_counter() - start)
    return output, statistics.median(times[1:] or times)


def compare(task: Task, folder: Path) -> None:
    ours, stock = folder / "lanewise.pte", folder / "stock.pte"
    inputs = list(task.inputs.values())
    with step("Exporting in bf16"):
        model = task.model.to(torch.bfloat16).eval().requires_grad_(False)
        exported = torch.export.export(model, (), task.inputs)
    with step("Lowering for Lanewise, and running"):
        our_split = lower(exported, LanewisePartitioner(), ours)
        output, our_time = run(ours, inputs)
    print("", *task.describe(output), "", lanewise.explain(ours), "", sep="\n", flush=True)

    with step("Lowering for the stock XNNPACK backend, and running, which can take a minute"):
        stock_split = lower(exported, XnnpackPartitioner(), stock)
        _, stock_time = run(stock, inputs)
    print(f"\nLanewise {our_time * 1e3:9.1f} ms   {our_split}")
    print(f"Stock    {stock_time * 1e3:9.1f} ms   {stock_split}")
    print(f"Lanewise is {stock_time / our_time:.1f} times as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="google/vit-base-patch16-224",
        help="an image classifier, text classifier or text encoder on Hugging Face, or its folder",
    )
    parser.add_argument("--image", help="a picture to classify")
    parser.add_argument("--text", nargs="+", default=SENTENCES, help="texts to classify or compare")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"Fetching {options.model}", file=sys.stderr)
    try:
        task = choose_task(options.model, options.image, options.text)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory() as folder:
        compare(task, Path(folder))


if __name__ == "__main__":
    main()
