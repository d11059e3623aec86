"""The Neural Turing Machine (Graves, Wayne and Danihelka, 2014)."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ginrail.base.ranges import Count, Depth
from ginrail.core import child, param
from ginrail.layers.initializers import Constant, VarianceScaling
from ginrail.layers.recurrent import LSTM, Recurrent, Step, product


class Machine(NamedTuple):
    controller: Any
    memory: jax.Array  # [batch, slots, width]
    focus: jax.Array  # [batch, heads, slots], the read heads first
    reads: jax.Array  # [batch, read_heads x width]


@dataclass(frozen=True)
class NTM(Recurrent):
    """A neural Turing machine: an LSTM that reads and writes a memory.

    [batch, length, inputs] -> [batch, length, features + read_heads * width]: its hidden state, and
    what it read.

    Args:
        features: the size of the LSTM.
        slots: the rows of the memory. No parameter depends on it, so a trained machine can be given
            more.
        width: the size of each row.
        read_heads, write_heads: how many of each there are.
        reverse: whether it reads from the last position to the first.
    """

    features: Count = 100
    slots: Count = 128
    width: Count = 20
    read_heads: Count = 1
    write_heads: Depth = 1
    reverse: bool = False

    def prepare(self, x: jax.Array) -> tuple[Step, Any, jax.Array]:
        batch, heads = len(x), self.read_heads + self.write_heads
        read = self.read_heads * self.width
        control, first, x = child("controller", LSTM(self.features)).prepare(x)
        feedback = param("feedback", (read, 4 * self.features), VarianceScaling(), role="hidden")
        addressing = heads * (self.width + 6)
        commands = addressing + self.write_heads * 2 * self.width
        kernel = param("kernel", (self.features, commands), VarianceScaling(), role="hidden")
        bias = param("bias", (commands,), Constant())

        def step(old: Machine, x: jax.Array) -> tuple[Machine, jax.Array]:
            controller, hidden = control(old.controller, x + product(old.reads, feedback))
            aims, writes = jnp.split(product(hidden, kernel) + bias, [addressing], -1)
            focus = address(old.memory, old.focus, aims.reshape(batch, heads, -1))
            reading, writing = jnp.split(focus, [self.read_heads], 1)
            reads = (reading[..., None] * old.memory[:, None]).sum(2).reshape(batch, -1)
            memory = write(old.memory, writing, writes.reshape(batch, self.write_heads, -1))
            return Machine(controller, memory, focus, reads), jnp.concatenate([hidden, reads], -1)

        # A constant memory learns faster than a random or a learnt one (Collier and Beel, 2018).
        memory = jnp.full((batch, self.slots, self.width), 1e-6)
        focus = jnp.zeros((batch, heads, self.slots)).at[..., 0].set(1)
        return step, Machine(first, memory, focus, jnp.zeros((batch, read))), x


def address(memory: jax.Array, previous: jax.Array, aims: jax.Array) -> jax.Array:
    """By content, then interpolation with the previous focus, a shift, and sharpening."""
    width = memory.shape[-1]
    key, strength, gate, shifts, power = jnp.split(
        aims, [width, width + 1, width + 2, width + 5], -1
    )
    key = jnp.tanh(key)
    similarity = (
        (key[:, :, None] * memory[:, None]).sum(-1) / _norm(key)[..., None] / _norm(memory)[:, None]
    )
    by_content = jax.nn.softmax(jax.nn.softplus(strength) * similarity)
    focus = previous + jax.nn.sigmoid(gate) * (by_content - previous)
    shifts = jax.nn.softmax(shifts)
    focus = functools.reduce(
        jnp.add, (shifts[..., i, None] * jnp.roll(focus, i - 1, -1) for i in range(3))
    )
    return jax.nn.softmax((1 + jax.nn.softplus(power)) * jnp.log(jnp.maximum(focus, 1e-12)))


def write(memory: jax.Array, focus: jax.Array, commands: jax.Array) -> jax.Array:
    """All heads erase, and then all add."""
    erase, add = jnp.split(commands[:, :, None], 2, -1)
    for head in range(focus.shape[1]):
        memory *= 1 - focus[:, head, :, None] * jax.nn.sigmoid(erase[:, head])
    return memory + (focus[..., None] * jnp.tanh(add)).sum(1)


def _norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x).sum(-1) + 1e-6)
