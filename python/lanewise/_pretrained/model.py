"""A model of transformers' own class, with no weights, whose work is done by graphs."""

import importlib
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn

from lanewise._library import Error, Status
from lanewise._pretrained.folder import Encoding, Saved
from lanewise._torch.call import Call

_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0, "pixel_mask": 1}
_OF_GENERATE = {"tokenizer", "assistant_tokenizer"}  # which it hands on to the model


def transformers_class(name: str) -> Any:
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise Error(f"transformers has no model class named {name!r}", Status.UNSUPPORTED)
    return found


def hollow_out(model: nn.Module) -> None:
    """The parts stay for their settings, which `generate` and pipelines read."""
    for module in model.modules():
        own = {"recurse": False, "remove_duplicate": False}
        for name, _ in [*module.named_parameters("", **own), *module.named_buffers("", **own)]:
            delattr(module, name)
        if module is not model:
            module.forward = _no_part


def _no_part(*args: object, **kwargs: object) -> NoReturn:
    raise Error("Lanewise runs this model whole, so its parts cannot be called", Status.UNSUPPORTED)


def refuse_unknown(arguments: Mapping[str, object]) -> None:
    """An argument that the graphs were not traced with must not ask for anything."""
    for name, value in arguments.items():
        if value is not None and value is not False and name not in _OF_GENERATE:
            raise Error(f"a model that Lanewise runs does not take {name}", Status.UNSUPPORTED)


class Encoder:
    def __init__(self, call: Call, encoding: Encoding, config: Any) -> None:
        self._call, self._config = call, config
        self.inputs, self._outputs = encoding.inputs, encoding.outputs
        # `generate` passes an encoder only the arguments that it names.
        names = dict.fromkeys([*self.inputs, "attention_mask", "inputs_embeds"])
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in names])
        module, _, name = encoding.output_class.partition(":")
        is_theirs = module.startswith("transformers.")
        self._class: Any = getattr(importlib.import_module(module), name) if is_theirs else None
        if not (
            isinstance(self._class, type)
            and issubclass(self._class, transformers.utils.ModelOutput)
        ):
            raise Error(f"{encoding.output_class} is no output of transformers", Status.DAMAGED)

    def __call__(self, *args: Tensor, **given: Any) -> Any:
        given.update(zip(self.inputs, args, strict=False))
        if not isinstance(main := given.pop(self.inputs[0], None), Tensor):
            refuse_unknown({"inputs_embeds": given.get("inputs_embeds")})
            raise Error(f"the model needs a tensor as {self.inputs[0]}")
        tensors = [main.to(self._config.dtype if main.is_floating_point() else torch.long)]
        shape = main.shape if main.dim() == 2 else (main.shape[0], *main.shape[2:])
        for name in self.inputs[1:]:
            value = given.pop(name, None)
            tensors.append(torch.full(shape, _DEFAULTS[name]) if value is None else value.long())
        self._check_rest(given)
        results = iter(self._call(tensors))
        return self._class(
            **{
                name: next(results) if count is None else tuple(next(results) for _ in range(count))
                for name, count in self._outputs.items()
            }
        )

    def _check_rest(self, given: dict[str, Any]) -> None:
        mask = given.pop("attention_mask", None)
        # Whisper takes a mask, and never applies it.
        if mask is not None and self._config.model_type != "whisper" and not mask.all():
            raise Error("this model takes no padding in Lanewise", Status.UNSUPPORTED)
        for name in ("return_dict", "use_cache", *(f"output_{field}" for field in self._outputs)):
            given.pop(name, None)
        if "token_type_ids" in given and self.inputs[0] == "input_ids":
            del given["token_type_ids"]  # the class has no such parameter, and ignores it too
        refuse_unknown(given)


class Exported:
    """What every kind of model overrides in transformers' class."""

    config: Any
    generation_config: Any

    def _connect_folder(self, saved: Saved, context: int | None) -> None:
        self._saved, self._context = saved, context

    def _connect_encoder(self, encoder: Encoder) -> None:
        self._encode = encoder

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return self.config.dtype  # type: ignore[no-any-return]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **_: object) -> None:
        """Writes a folder that `lanewise.from_pretrained` loads with no tracing."""
        self._saved.copy_to(Path(save_directory).expanduser(), self._context, self._save_configs)

    def _save_configs(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        if self._saved.manifest.decoding:
            self.generation_config.to_json_file(folder / "generation_config.json")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("to copy a model that Lanewise runs, save_pretrained it and load that")


class EncoderModel(Exported):
    def _forward(self, **given: Any) -> Any:
        return self._encode(**given)
