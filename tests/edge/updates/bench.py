"""A run in which the test decides when pulses come and when the node looks at its ledger."""

import numpy as np

from edge.contracts.particles import UNLABELLED
from edge.contracts.settings import read_node_instrument, read_settings
from edge.pulses.pipeline import Pipeline
from edge.pulses.thinning import Thinning
from edge.updates.configuration import Change
from edge.updates.install import apply_update
from edge.updates.model_supervisor import ModelSupervisor
from tests.support.signals import seawater_counts
from tests.support.simulated_water import Replay

# One second, with 50 pulses.
SECOND = seawater_counts(50)


class Run:
    def __init__(self, node, clock=lambda: 0.0, live=True):
        source, settings = Replay(read_node_instrument(node), [], live), read_settings(node)
        self.events, self.batches = [], []
        self.pipeline = Pipeline(source, self.batches.append, Thinning(settings.model.cpu_share, clock))
        self._installed = ModelSupervisor(node, source, settings, lambda *event: self.events.append(event))
        self.poll(must_load=not live)

    def poll(self, must_load=False):
        changed, classifier = self._installed.poll(must_load, self.pipeline)
        if changed:
            self.pipeline.use(classifier)
        return self

    def sample(self, seconds, block=SECOND):
        for _ in range(seconds):
            self.pipeline.front_end.push(block)
            self.pipeline.front_end.flush()
            self.poll()
        return self

    @property
    def model_id(self):
        return self.pipeline.classifier and self.pipeline.classifier.bundle.model_id

    @property
    def kinds(self):
        return [kind for kind, _ in self.events]

    @property
    def is_labelled(self):
        return np.concatenate([batch.label for batch in self.batches]) != UNLABELLED


def configure(node, values=(), **change):
    return apply_update(node, "configuration", Change(values=dict(values), **change).pack())
