"""Fourier transforms against NumPy's in float64, and spectrograms against eager PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from torch.export import Dim

from helpers import Fn, check, check_compiled, export, lower, refusal, require_simd
from lanewise._graph import DType, Graph
from lanewise._runtime import Context, Model

KINDS = ("complex", "real", "hermitian")
# Each radix alone and mixed, Bluestein's method, and lines that are split, with and without it.
LENGTHS = [*range(1, 19), 30, 49, 61, 64, 67, 96, 134, 250, 400, 512, 1031, 2048, 2310, 4099, 40000]
SETTINGS = [{"engines": "fallback"}, {}]
if "avx512" in Context("").describe()["kernels"]:
    SETTINGS.append({"isa": "avx2"})


def exact(x, kind, axis, length, inverse, norm, window):
    z = x.astype(np.float64)
    z = np.moveaxis(z if kind == "real" else z[..., 0] + 1j * z[..., 1], axis, -1)
    if kind == "real":
        z = np.pad(z, [(0, 0)] * (z.ndim - 1) + [(0, length)])[..., :length] * window
    functions = {
        "complex": ("fft", "ifft"),
        "real": ("rfft", "ihfft"),
        "hermitian": ("hfft", "irfft"),
    }
    function = getattr(np.fft, functions[kind][inverse])
    y = function(z, length, norm="forward" if inverse else "backward") / length ** (norm / 2)
    y = np.moveaxis(y * window if kind == "hermitian" else y, -1, axis)
    return y if kind == "hermitian" else np.stack([y.real, y.imag], -1)


def check_transform(options, kind, shape, axis, length, inverse, norm=0, windowed=False):
    random = np.random.default_rng(length)
    x = random.standard_normal([*shape, *[2] * (kind != "real")], np.float32)
    window = random.random(length, np.float32) + 0.5 if windowed and kind != "complex" else None
    graph = Graph()
    operands = (
        graph.input("x", DType.F32, x.shape),
        window if window is None else graph.array(window),
    )
    attributes = {"axis": axis, "length": length, "inverse": inverse, "norm": norm}
    graph.output(graph.node("fft", *operands, fn=kind, **attributes))
    model = Model(graph, options)
    (engine,) = {node.engine for node in model.nodes() if node.op.startswith("fft")}
    assert engine == options.get("engines", "simd")
    wanted = exact(x, kind, axis, length, inverse, norm, 1 if window is None else window)
    error = np.abs(model(x)[0] - wanted).max() / np.sqrt(np.mean(wanted**2))
    assert error < 2e-6, (kind, shape, axis, length, inverse)


@pytest.fixture(params=SETTINGS, ids=str)
def options(request):
    if "engines" not in request.param:
        require_simd()
    return request.param


@pytest.mark.parametrize("kind", KINDS)
def test_every_length(options, kind):
    for length, inverse in itertools.product(LENGTHS, (False, True)):
        points = length // 2 + 1 if kind == "hermitian" else length
        for lines in (1, 19) if length < 4000 else (1,):
            check_transform(options, kind, [lines, points], 1, length, inverse, length % 3, inverse)


@pytest.mark.parametrize("kind", KINDS)
def test_any_axis_cut_or_padded(options, kind):
    shapes = [2, 21, 35], [21, 3, 1], [3, 2, 17]
    for shape, axis, length in itertools.product(shapes, range(3), (7, 12, 45)):
        check_transform(options, kind, shape, axis, length, axis == 1, 2, length > 7)
    check_transform(options, kind, [1500, 1, 1], 0, 4096, True, 1, True)


def test_threads_change_no_bit():
    exported = export(lambda x: torch.fft.rfft2(x), [x := torch.randn(5, 60, 134)])
    (one,), (three,) = (lower(exported, threads=threads)(x) for threads in (1, 3))
    assert torch.equal(one, three)


def test_a_line_of_nan_spoils_no_other():
    x = torch.randn(20, 50)
    x[3, 7] = torch.nan
    (y,) = lower(export(lambda x: torch.fft.rfft(x), [x]))(x)
    assert y.isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_lengths_vary_between_calls(route):
    def forward(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        shifted = torch.fft.fftshift(torch.fft.fft2(x, norm="forward"))
        return (
            torch.fft.irfft(spectrum * 2j, x.shape[1], norm="ortho"),
            spectrum.abs(),
            shifted.real,
        )

    calls = [(torch.randn(3, length),) for length in (40, 67, 9, 40, 256)]
    shapes = [{1: Dim.DYNAMIC(max=256)}]
    check(forward, *calls, route=route, dynamic_shapes=shapes).assert_ran("fft", "simd")


def log_mel(wave, bank):
    spectrum = torch.stft(wave, 400, 160, window=torch.hann_window(400), return_complex=True)
    logs = (bank @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
    return torch.maximum(logs, logs.max() - 8)


@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_a_spectrogram_of_any_duration_copies_no_frame(route):
    module = Fn(log_mel, bank=torch.nn.Buffer(torch.rand(8, 201)))
    calls = [(torch.randn(2, samples),) for samples in (3200, 1234, 8000)]
    shapes = [{1: Dim.DYNAMIC(min=1000, max=8000)}]
    lowered = check(module, *calls, route=route, dynamic_shapes=shapes)
    assert [step.op for step in lowered.steps[:3]] == ["pad.reflect", "fft.real", "binary.hypot"]


def masked(wave, window, mask):
    options = {"n_fft": 30, "hop_length": 7, "win_length": 23, "window": window, "normalized": True}
    spectrum = torch.stft(wave, **options, return_complex=True)
    return torch.istft(spectrum * mask(spectrum.abs().mT).mT.sigmoid(), **options)


def masking():
    return Fn(
        masked, window=torch.nn.Buffer(torch.hamming_window(23)), mask=torch.nn.Linear(16, 16)
    )


@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_a_masked_spectrogram_becomes_sound_again(route):
    calls = [(torch.randn(2, samples),) for samples in (200, 131)]
    check(masking(), *calls, route=route, dynamic_shapes=[{1: Dim.DYNAMIC(min=64, max=256)}])


def test_torch_compile_takes_spectrograms():
    check_compiled(masking(), (torch.randn(2, 200),))
    check_compiled(Fn(log_mel, bank=torch.nn.Buffer(torch.rand(8, 201))), (torch.randn(1, 999),))


def test_a_complex_signal_has_both_sides():
    def forward(wave, window):
        spectrum = torch.stft(wave, 12, 5, window=window)
        return spectrum, torch.istft(spectrum, 12, 5, window=window, length=55, return_complex=True)

    check(forward, (torch.randn(2, 50, dtype=torch.complex64), torch.hamming_window(12)))


def test_windows_that_leave_a_gap_are_an_error(capfd):
    def forward(z, window):
        return torch.istft(z, 8, 8, window=window)

    z = torch.randn(5, 4, dtype=torch.complex64)
    lowered = check(forward, (z, torch.ones(8)))
    with refusal("compile", "windows leave a sample uncovered", capfd):
        lowered(z, torch.hann_window(8))
