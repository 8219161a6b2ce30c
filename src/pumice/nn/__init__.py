"""Layers, losses, optimisers and checkpoints, as plain array code."""

from pumice.array.transforms.parameters import parameters
from pumice.nn import init
from pumice.nn.activations import (
    elu,
    flatten,
    gelu,
    hardswish,
    leaky_relu,
    log_softmax,
    mish,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from pumice.nn.attention_layers import MultiHeadAttention, attention, rotary
from pumice.nn.checkpoints import load, save
from pumice.nn.convolution import Conv, ConvTranspose
from pumice.nn.experts import MixtureOfExperts
from pumice.nn.init import seed
from pumice.nn.linear import Dropout, Embedding, Linear
from pumice.nn.losses import binary_cross_entropy, cross_entropy, l1_loss, mse_loss, smooth_l1_loss
from pumice.nn.modules import Module, Sequential
from pumice.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from pumice.nn.optimizers import SGD, Adam, AdamW, Muon, clip_by_norm
from pumice.nn.pooling import AdaptiveAvgPool, AvgPool, MaxPool, Upsample
from pumice.nn.recurrent import GRU, LSTM, RNN
from pumice.nn.scaling import LossScaler
from pumice.nn.schedules import cosine_decay, warm_up
from pumice.nn.summaries import summary
from pumice.nn.transformer import FeedForward, GatedFeedForward, TransformerBlock

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "Adam",
    "AdamW",
    "AdaptiveAvgPool",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Embedding",
    "FeedForward",
    "GatedFeedForward",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "LossScaler",
    "MaxPool",
    "MixtureOfExperts",
    "Module",
    "MultiHeadAttention",
    "Muon",
    "RMSNorm",
    "Sequential",
    "TransformerBlock",
    "Upsample",
    "attention",
    "binary_cross_entropy",
    "clip_by_norm",
    "cosine_decay",
    "cross_entropy",
    "elu",
    "flatten",
    "gelu",
    "hardswish",
    "init",
    "l1_loss",
    "leaky_relu",
    "load",
    "log_softmax",
    "mish",
    "mse_loss",
    "parameters",
    "relu",
    "rotary",
    "save",
    "seed",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "summary",
    "tanh",
    "warm_up",
]
