"""Generating tokens from a language model, with caches."""

from ginrail.decoding.beams import Beams, beam_search
from ginrail.decoding.decoder import Decoder
from ginrail.decoding.sampling import Sampler, generate, stream

__all__ = ["Beams", "Decoder", "Sampler", "beam_search", "generate", "stream"]
