"""The models other than the decoder, each with an input like those that it meets in use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
import transformers
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms
from torchvision.models import detection
from transformers import BertModel, SpeechT5HifiGan, ViTForImageClassification, WhisperModel

from benchmarks.detectors import Detector

TEXT = Path(__file__).with_name("text.txt").read_text()
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_VIT = "google/vit-base-patch16-224"
_WHISPER = "openai/whisper-tiny"
_RATE = 16000

Inputs = tuple[Tensor, ...]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Model(nn.Module):
    """Takes and returns fp32 whatever the type inside, so that every runtime gets the same data."""

    def __init__(self, inner: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.inner = inner.to(dtype)
        self.dtype = dtype

    def forward(self, *inputs: Tensor) -> Tensor:
        result = self.inner(*(self._cast(x, self.dtype) for x in inputs))
        return self._cast(result if isinstance(result, Tensor) else result[0], torch.float32)

    @staticmethod
    def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype) if x.is_floating_point() and x.dtype != dtype else x


class _Add(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class _MeanPooled(nn.Module):
    """One vector for each text, as sentence-transformers computes it."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.encoder(ids, mask)[0]
        weights = mask.unsqueeze(-1).expand(states.size()).to(states.dtype)
        return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class _FromWaveform(nn.Module):
    """Whisper's encoder after its log-mel spectrogram, as its feature extractor computes that."""

    def __init__(self) -> None:
        super().__init__()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(_WHISPER)
        self.length, self.hop = extractor.n_fft, extractor.hop_length
        self.window = nn.Buffer(torch.hann_window(self.length))
        self.filters = nn.Buffer(torch.from_numpy(extractor.mel_filters.T).float().contiguous())
        self.encoder = WhisperModel.from_pretrained(_WHISPER).encoder

    def forward(self, sound: Tensor) -> Any:
        spectrum = torch.stft(sound, self.length, self.hop, window=self.window, return_complex=True)
        logs = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return self.encoder((torch.maximum(logs, logs.max() - 8) + 4) / 4)


def _photograph() -> Image.Image:
    return Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


def _imagenet(*steps: Any) -> Tensor:
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    pixels: Tensor = transforms.Compose([*steps, transforms.ToTensor(), normalize])(_photograph())
    return pixels[None]


def calibration_images() -> list[Tensor]:
    torch.manual_seed(0)
    steps = transforms.RandomResizedCrop(224, scale=(0.3, 1)), transforms.RandomHorizontalFlip()
    return [_imagenet(*steps) for _ in range(8)]


def _centre_crop() -> Inputs:
    return (_imagenet(transforms.Resize(256), transforms.CenterCrop(224)),)


def _vit_pixels() -> Inputs:
    processor = transformers.AutoImageProcessor.from_pretrained(_VIT)
    return (processor(_photograph(), return_tensors="pt").pixel_values,)


def _tokens(batch: int = 1) -> Inputs:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MINILM)
    encoded = tokenizer([TEXT] * batch, max_length=128, truncation=True, return_tensors="pt")
    return encoded.input_ids, encoded.attention_mask


def _padded_tokens() -> Inputs:
    """Sixteen passages, padded to the longest. Two fifths of the tokens are real."""
    lengths = (31, 64, 12, 47, 128, 25, 83, 38, 19, 56, 101, 43, 9, 72, 34, 57)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MINILM)
    words = TEXT.split()
    passages = [
        tokenizer(" ".join(words[10 * number :]), max_length=length, truncation=True)
        for number, length in enumerate(lengths)
    ]
    encoded = tokenizer.pad(passages, return_tensors="pt")
    return encoded.input_ids, encoded.attention_mask


def _sound() -> Tensor:
    """Thirty seconds of a synthetic voice: harmonics of a gliding pitch, in syllables."""
    time = np.arange(30 * _RATE) / _RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(1.7 * time)) / _RATE
    voice = sum(np.sin(k * phase) * (1 + np.sin(k * time)) / k for k in range(1, 25))
    noise = np.random.default_rng(0).normal(0, 0.002, time.size)
    return torch.from_numpy(0.1 * voice * np.sin(4 * np.pi * time) ** 2 + noise).float()


def _voice() -> Inputs:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(_WHISPER)
    return (extractor(_sound().numpy(), sampling_rate=_RATE, return_tensors="pt").input_features,)


def _two_seconds_of_voice() -> Inputs:
    return (_voice()[0][..., :128].transpose(1, 2),)


def _vocoder() -> Any:
    """HiFi-GAN with random weights, scaled so that the signal neither dies out nor saturates."""
    model = SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(normalize_before=False))
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d):
            nn.init.kaiming_normal_(layer.weight, a=1.2)
        elif isinstance(layer, nn.ConvTranspose1d):
            nn.init.kaiming_normal_(layer.weight, a=0.1)
    return model


def _lstm() -> nn.Module:
    return nn.LSTM(80, 256, num_layers=2, batch_first=True, bidirectional=True)


def _gru() -> nn.Module:
    return nn.GRU(80, 256, num_layers=2, batch_first=True)


def _frames(batch: int) -> Inputs:
    return (torch.randn(batch, 100, 80),)


def _image() -> Inputs:
    return (transforms.ToTensor()(_photograph().resize((320, 320))),)


def _detector(build: Callable[..., Any], **options: float) -> Any:
    """With random weights. Batch norm takes the image's statistics, so that scores differ."""
    model = build(weights_backbone=None, num_classes=21, **options).eval()
    for layer in model.backbone.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1
    (image,) = _image()
    with torch.no_grad():
        model.backbone(model.transform([image, image.flip(1)])[0].tensors)
    return Detector(model)


def _deformable_detr() -> Any:
    """With random weights. A new model's sampling would not depend on the image."""
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(backbone_config=backbone, num_labels=91)
    model = transformers.DeformableDetrForObjectDetection(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            nn.init.normal_(parameter, std=0.02)
    return model


def _minilm() -> Any:
    return BertModel.from_pretrained(_MINILM, add_pooling_layer=False)


def _timm(name: str) -> Callable[[], Any]:
    return partial(timm.create_model, name, pretrained=True)


def _blocks(layers: int) -> Any:
    """MiniLM's layers with random weights, and a small table so that the layers set the size."""
    config = transformers.AutoConfig.from_pretrained(
        _MINILM, num_hidden_layers=layers, vocab_size=256
    )
    return BertModel(config, add_pooling_layer=False)


def _byte_tokens(batch: int) -> Inputs:
    ids, mask = _tokens(batch)
    return ids % 256, mask


def _mixture(family: str, **sizes: int) -> Any:
    """Two layers of a mixture of experts, with random weights and no cache."""
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=4096,
        hidden_size=1024,
        num_hidden_layers=2,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
        **sizes,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def _random_tokens(count: int) -> Inputs:
    return (torch.randint(4096, (1, count)),)


_MIXTURES = {
    "qwen3_moe": {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 384},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 3584},
}

_ZOO: dict[str, tuple[Callable[[], Any], Callable[[], Inputs]]] = {
    "minilm": (_minilm, _tokens),
    "padded": (lambda: _MeanPooled(_minilm()), _padded_tokens),
    "padded-states": (_minilm, _padded_tokens),
    "vit": (lambda: ViTForImageClassification.from_pretrained(_VIT), _vit_pixels),
    "whisper": (lambda: WhisperModel.from_pretrained(_WHISPER).encoder, _voice),
    "waveform": (_FromWaveform, lambda: (_sound()[None],)),
    "resnet": (_timm("resnet50.a1_in1k"), _centre_crop),
    "mobilenet": (_timm("mobilenetv3_large_100.ra_in1k"), _centre_crop),
    "efficientnet": (_timm("efficientnet_b0.ra_in1k"), _centre_crop),
    "deformable-detr": (_deformable_detr, lambda: (_imagenet(transforms.Resize((480, 640))),)),
    "vocoder": (_vocoder, _two_seconds_of_voice),
    "ssdlite": (
        partial(_detector, detection.ssdlite320_mobilenet_v3_large, score_thresh=0.05),
        _image,
    ),
    "rcnn": (partial(_detector, detection.fasterrcnn_mobilenet_v3_large_320_fpn), _image),
    # The initial layer scale of 1e-6 would hide any error in the blocks.
    "convnext": (lambda: torchvision.models.convnext_tiny(layer_scale=0.5), _centre_crop),
    "lstm": (_lstm, partial(_frames, 1)),
    "lstm-batch-32": (_lstm, partial(_frames, 32)),
    "gru": (_gru, partial(_frames, 1)),
    "gru-batch-32": (_gru, partial(_frames, 32)),
    **{
        f"{family}-{count}": (partial(_mixture, family, **sizes), partial(_random_tokens, count))
        for family, sizes in _MIXTURES.items()
        for count in (1, 100)
    },
    "add": (_Add, lambda: (torch.randn(1, 64), torch.randn(1, 64))),
    "blocks": (partial(_blocks, 2), partial(_byte_tokens, 1)),
    "blocks-10x-batch": (partial(_blocks, 2), partial(_byte_tokens, 10)),
    "blocks-10x-layers": (partial(_blocks, 20), partial(_byte_tokens, 1)),
}


def load(name: str, dtype: torch.dtype) -> nn.Module:
    torch.manual_seed(0)
    return Model(_ZOO[name][0](), dtype).eval().requires_grad_(False)


def inputs(name: str) -> Inputs:
    torch.manual_seed(0)
    return tuple(x.contiguous() for x in _ZOO[name][1]())


def dynamic_shapes(name: str) -> Any:
    """For `torch.export`. A batch of texts may have any size and length."""
    if not name.startswith("padded"):
        return None
    sizes = {0: torch.export.Dim("texts", max=16), 1: torch.export.Dim("tokens", max=128)}
    return ((sizes, sizes),)
