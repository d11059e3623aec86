"""A user's own reward and callback, as the manual has them written."""

import gin

from ginrail.training import Callback


@gin.configurable
def brevity(reply, row):
    return -len(reply) / 10


@gin.configurable
class Tally(Callback):
    def __init__(self):
        self.count = 0

    def after_step(self, run):
        self.count += 1
        run.add_metrics({"counted": self.count})

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state
