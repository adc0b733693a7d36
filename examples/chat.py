"""Chats with a language model from Hugging Face, exported once and run by ExecuTorch."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
import transformers
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

from lanewise.executorch import LanewisePartitioner
from lanewise.fp6 import Fp6WeightOnlyConfig

FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
INT4 = torch.int4  # type: ignore[attr-defined]
QUANTIZED = {
    "int8": IntxWeightOnlyConfig(torch.int8, PerAxis(0)),
    "int4": IntxWeightOnlyConfig(INT4, PerGroup(32)),
    "8da4w": Int8DynamicActivationIntxWeightConfig(INT4, PerGroup(32)),
    "fp6": Fp6WeightOnlyConfig("e2m3", scaling="row"),
}
CHUNK = 128  # the most tokens in one call


def load(name: str, weights: str) -> Any:
    dtype = FLOATS.get(weights, torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    if weights in QUANTIZED:
        quantize_(model, QUANTIZED[weights])
        quantize_(model, QUANTIZED["int8"], lambda layer, _: type(layer) is torch.nn.Embedding)
    # Only the last position's logits choose the next token, so Lanewise need compute no others.
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits[:, -1:])
    return model.eval().requires_grad_(False)


def export(name: str, weights: str, context: int, path: Path) -> None:
    model = load(name, weights)
    with Progress(SpinnerColumn(), "{task.description}", TimeElapsedColumn()) as progress:
        task = progress.add_task("Exporting (1 of 2)")
        length = torch.export.Dim("length", min=1, max=CHUNK)
        exported = TorchExportableModuleForDecoderOnlyLM(model, 1, context).export(
            input_ids=torch.tensor([[1, 2, 3]]),
            cache_position=torch.arange(3),
            dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
            strict=True,
        )
        progress.update(task, description="Lowering (2 of 2)")
        program = to_edge_transform_and_lower(exported, partitioner=[LanewisePartitioner()])
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_bytes(program.to_executorch().buffer)
        unfinished.replace(path)


class Decoder:
    """Remembers which tokens the KV cache holds, so that a turn feeds only those that are new."""

    def __init__(self, path: Path) -> None:
        self.method = Runtime.get().load_program(path).load_method("forward")
        self.cached: list[int] = []

    def _feed(self, tokens: list[int]) -> int:
        positions = torch.arange(len(self.cached), len(self.cached) + len(tokens))
        logits = self.method.execute([torch.tensor([tokens]), positions])[0]
        self.cached += tokens
        return int(logits.float().numpy().argmax())

    def generate(self, prompt: list[int], context: int) -> Iterator[int]:
        """The likeliest tokens after the prompt, until the context is full."""
        kept = 0
        while kept < min(len(self.cached), len(prompt) - 1) and self.cached[kept] == prompt[kept]:
            kept += 1
        del self.cached[kept:]
        for start in range(kept, len(prompt), CHUNK):
            token = self._feed(prompt[start : start + CHUNK])
        yield token
        while len(self.cached) < context:
            token = self._feed([token])
            yield token


class Chat:
    def __init__(self, name: str, decoder: Decoder, context: int, max_tokens: int) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ends = transformers.AutoConfig.from_pretrained(name).eos_token_id
        self.ends = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self.decoder, self.context, self.max_tokens = decoder, context, max_tokens
        self.messages: list[dict[str, str]] = []

    def _prompt(self) -> list[int]:
        """The conversation's tokens, less its oldest turns if it has outgrown the context."""
        if self.tokenizer.chat_template:
            encoded = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True)
        else:
            encoded = self.tokenizer("".join(message["content"] for message in self.messages))
        if len(encoded.input_ids) + self.max_tokens > self.context and len(self.messages) > 1:
            del self.messages[:2]
            return self._prompt()
        return list(encoded.input_ids)

    def answer(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})
        prompt = self._prompt()
        if not 0 < len(prompt) <= self.context:
            self.messages.pop()
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, and --context is {self.context}"
            )
        streamer = transformers.TextStreamer(self.tokenizer, skip_special_tokens=True)
        reply, times = [], [time.perf_counter()]
        for token in self.decoder.generate(prompt, self.context):
            times.append(time.perf_counter())
            reply.append(token)
            streamer.put(torch.tensor([token]))
            if token in self.ends or len(reply) == self.max_tokens:
                break
        streamer.end()
        content = self.tokenizer.decode(reply, skip_special_tokens=True)
        self.messages.append({"role": "assistant", "content": content})
        rate = (len(reply) - 1) / (times[-1] - times[1]) if len(reply) > 1 else 0
        first = (times[1] - times[0]) * 1e3
        print(f"[first token in {first:.0f} ms, then {rate:.0f} tokens/s]", file=sys.stderr)


def converse(chat: Chat) -> None:
    while True:
        try:
            if text := input("> "):
                chat.answer(text)
        except ValueError as error:
            print(error, file=sys.stderr)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or folder")
    add("--weights", choices=[*FLOATS, *QUANTIZED], default="fp6", help="the weights' format")
    add("--float-activations", action="store_true", help="turn int8_activations off")
    add("--prompt", help="answer this and stop, rather than read from the terminal")
    add("--context", type=int, default=1024, help="tokens that the KV cache holds")
    add("--max-tokens", type=int, default=256, help="in one reply")
    add("--pte", type=Path, help="where to keep the exported model")
    options = parser.parse_args()
    if options.context <= CHUNK or options.max_tokens < 1:
        parser.error(f"--context must be above {CHUNK}, and --max-tokens above 0")
    return options


def main() -> None:
    options = parse_arguments()
    os.environ.setdefault("LANEWISE_INT8_ACTIVATIONS", "0" if options.float_activations else "1")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lanewise" / "chat"
    name = f"{quote(options.model, safe='')}-{options.weights}-{options.context}.pte"
    path = options.pte or cache / version("lanewise") / name
    try:
        if not path.exists():
            export(options.model, options.weights, options.context, path)
            print(f"Saved {path}", file=sys.stderr)
        chat = Chat(options.model, Decoder(path), options.context, options.max_tokens)
        if options.prompt is None:
            converse(chat)
        else:
            chat.answer(options.prompt)
    except (EOFError, KeyboardInterrupt):
        print()
    except (OSError, ValueError) as error:
        sys.exit(f"chat.py: {error}")


if __name__ == "__main__":
    main()
