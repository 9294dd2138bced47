"""Half of a small run's time goes into Hydra's deep copies of fairseq's config.

OmegaConf copies the whole tree around a node with it, and then drops that. This copies only the node and what lies
below it. Commands that the tests start afresh use OmegaConf as it is.
"""

import omegaconf
from omegaconf import DictConfig, ListConfig, nodes


def _copied(node, parent):
    twin, metadata = object.__new__(type(node)), object.__new__(type(node._metadata))
    vars(metadata).update(vars(node._metadata), flags=dict(node._metadata.flags))
    metadata.resolver_cache = metadata.resolver_cache.copy()
    vars(twin).update(vars(node), _metadata=metadata, _parent=parent)
    if isinstance(content := vars(node).get("_content"), dict):
        vars(twin)["_content"] = {key: _copied(child, twin) for key, child in content.items()}
    elif isinstance(content, list):
        vars(twin)["_content"] = [_copied(child, twin) for child in content]
    return twin


if omegaconf.__version__.startswith("2.0."):
    for kind in (DictConfig, ListConfig, *nodes.ValueNode.__subclasses__()):
        kind.__deepcopy__ = lambda node, memo: _copied(node, vars(node)["_parent"])
