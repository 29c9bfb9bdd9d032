"""TensorFlow's WAV decoder, spectrogram and mel cepstrum, and Fourier transforms along the last axis."""

import io
import wave

import numpy as np

from opweave.graph.types import Array, DType
from opweave.kernels.limits import allowed_shape
from opweave.kernels.strings.elements import single

_LEAST_ENERGY = 1e-12


def decode_wav(content: Array, *, channels: int, samples: int) -> list[Array]:
    """[samples, channels] in [-1, 1), and the rate. Missing samples are 0, and missing channels repeat the last."""
    try:
        with wave.open(io.BytesIO(single(content))) as sound:
            header, frames = sound.getparams(), sound.readframes(sound.getnframes())
    except (wave.Error, EOFError, RuntimeError) as error:
        raise ValueError(f"its input is not a WAV file of PCM samples: {error or 'it ends early'}") from error
    if header.sampwidth != 2:
        raise ValueError(f"it takes samples of 16 bits, and the WAV file has {8 * header.sampwidth}")
    if len(frames) < header.nframes * header.nchannels * 2:
        raise ValueError("the WAV file is truncated")
    stored = np.frombuffer(frames, "<i2").reshape(-1, header.nchannels)
    shape = [len(stored) if samples < 0 else samples, header.nchannels if channels < 0 else channels]
    audio = np.zeros(allowed_shape(shape), np.float32)
    audio[: len(stored)] = stored[: len(audio)].take(np.arange(shape[1]), axis=1, mode="clip") / np.float32(32768)
    return [audio, np.array(header.framerate, np.int32)]


def fft_length(window: int) -> int:
    return 1 << (window - 1).bit_length()


def spectrogram(x: Array, *, window: int, stride: int, squared: bool) -> Array:
    """[samples, channels] to [channels, frames, bins], under a periodic Hann window."""
    samples, channels = x.shape
    count, length = max((samples - window) // stride + 1, 0), fft_length(window)
    allowed_shape([channels, count, length])
    frames = x.T[:, np.arange(count)[:, None] * stride + np.arange(window)]
    magnitudes = abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1], length))
    return np.asarray(magnitudes**2 if squared else magnitudes, np.float32)


def _mel(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))


def mfcc(power: Array, rate: Array, *, low: float, high: float, bands: int, coefficients: int) -> Array:
    bins = power.shape[-1]
    if bins < 2 or rate.item() <= 0:
        raise ValueError(f"it is given {bins} bins at a sample rate of {rate.item()}")
    spacing = rate.item() / 2 / (bins - 1)
    first, last = int(1.5 + low / spacing), int(high / spacing)
    if last >= bins:
        raise ValueError(f"its upper frequency of {high} is above half the sample rate of {rate.item()}")
    allowed_shape([bands, max(bins, coefficients, power.size // bins)])
    # Each band is a triangle from the centre of the band below to that of the band above.
    places = (_mel(np.arange(first, last + 1) * spacing) - _mel(low)) / (_mel(high) - _mel(low)) * (bands + 1)
    triangles = (1 - abs(places[:, None] - np.arange(1, bands + 1))).clip(0)
    energies = np.sqrt(power[..., first : last + 1], dtype=np.float64) @ triangles
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(coefficients)) * np.pi / bands) * np.sqrt(2 / bands)
    return np.asarray(np.log(energies.clip(_LEAST_ENERGY)) @ cosines, np.float32)


def fourier(x: Array, length: Array | None = None, *, transform: str, dtype: DType) -> Array:
    """`transform` is `fft`, `ifft`, `rfft` or `irfft`."""
    count = x.shape[-1] if length is None else int(length.item())
    allowed_shape([*x.shape[:-1], count])
    return np.asarray(getattr(np.fft, transform)(x.astype(np.result_type(x, np.float64)), count), dtype)
