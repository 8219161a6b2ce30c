"""Spectra, mel features, resampling and filters, as lazy array code. Time is the last axis."""

from pumice.audio.biquads import biquad
from pumice.audio.features import mel_filters, melspectrogram, mfcc, power_to_db
from pumice.audio.filtering import sosfilt
from pumice.audio.resampling import resample
from pumice.audio.spectra import istft, stft

__all__ = [
    "biquad",
    "istft",
    "mel_filters",
    "melspectrogram",
    "mfcc",
    "power_to_db",
    "resample",
    "sosfilt",
    "stft",
]
