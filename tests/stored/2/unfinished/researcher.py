"""A user's own model and callback, as they could be written against release 0.2."""

import gin

from ginrail.core import add_loss, child, log_metric
from ginrail.layers import Dense, Embedding
from ginrail.training import Callback


@gin.configurable
def penalised_lm(tokens):
    x = child("embedding", Embedding(20, 4))(tokens)
    add_loss("size", 0.1 * (x**2).mean(-1))
    log_metric("largest", x.max(-1))
    return child("head", Dense(20))(x)


@gin.configurable
class StepCounter(Callback):
    def __init__(self):
        self.count = 0

    def after_step(self, run):
        self.count += 1
        run.add_metrics({"counted": self.count})

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state
