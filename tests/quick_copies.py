"""For forked runs. Most of a small run's time goes into Hydra's deep copies of fairseq's config, one value at a time.

This gives the same copies without the generic machinery. Runs through the launcher use OmegaConf as it is.
"""

import copy

import omegaconf
from omegaconf import nodes


def _copied(node, memo):
    twin, metadata = object.__new__(type(node)), object.__new__(type(node._metadata))
    vars(metadata).update(vars(node._metadata), flags=dict(node._metadata.flags))
    metadata.resolver_cache = metadata.resolver_cache.copy()
    vars(twin).update(vars(node), _metadata=metadata, _parent=copy.deepcopy(vars(node)["_parent"], memo))
    return twin


if omegaconf.__version__.startswith("2.0."):
    for kind in (
        nodes.AnyNode,
        nodes.StringNode,
        nodes.IntegerNode,
        nodes.FloatNode,
        nodes.BooleanNode,
        nodes.EnumNode,
    ):
        kind.__deepcopy__ = _copied
