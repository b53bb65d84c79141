import numpy as np

from samediff.compiler.passes import optimise
from samediff.compiler.specialise import Program, Signature
from samediff.graph.feeds import read_feeds
from samediff.graph.traversal import nested_ops


def optimised_ops(outputs, feeds=None, training=False):
    """The nodes that the compiler lowers, those in bodies included."""
    sd, signature = outputs[0].sd, Signature(Program.of(outputs, training))
    program = signature.specialise(read_feeds(sd, signature.placeholders, feeds))
    return list(nested_ops(optimise(program.outputs, sd.compiler_options.disabled_passes)))


def op_names(outputs, feeds=None, training=False):
    return [op.op_name for op in optimised_ops(outputs, feeds, training)]


def executable(outputs, feeds=None, training=False):
    return outputs[0].sd._runner.prepare(feeds, tuple(outputs), training)[0].compiled.xla


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)
