"""Models, each built from ginrail's layers."""

from ginrail_models.classifier import DecoderClassifier
from ginrail_models.convnet import LeNet, ResNet
from ginrail_models.decoder import DecoderLM
from ginrail_models.flow import ImageFlow
from ginrail_models.mlp import MLP
from ginrail_models.reformer import ReformerLM
from ginrail_models.rnn import RecurrentClassifier, RecurrentLM, Transducer
from ginrail_models.transformer import TransformerLM, Translator

__all__ = [
    "MLP",
    "DecoderClassifier",
    "DecoderLM",
    "ImageFlow",
    "LeNet",
    "RecurrentClassifier",
    "RecurrentLM",
    "ReformerLM",
    "ResNet",
    "Transducer",
    "TransformerLM",
    "Translator",
]
