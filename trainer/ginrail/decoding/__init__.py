"""Generating tokens from a language model, with caches."""

from ginrail.decoding.decoder import Decoder
from ginrail.decoding.sampling import Sampler, generate, stream

__all__ = ["Decoder", "Sampler", "generate", "stream"]
