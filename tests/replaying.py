"""A stand-in for CUDA graphs on the CPU.

Like a real graph, it runs nothing when it captures, and then only the captured operators, on the captured memory. Like
graphs in one pool, each replay destroys what the other graphs have left. A read on the host fails the capture.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from attnlayers.execution import _graphs, _pool


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.steps, self.made, self.before = pool, [], {}, {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = {tensor.untyped_storage().data_ptr(): tensor for tensor in _tensors((args, kwargs))}
        for address, tensor in given.items():
            if address not in self.made and address not in self.before:
                self.before[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = operator(*args, **kwargs or {})
        fresh = [t.untyped_storage().data_ptr() not in given for t in _tensors(result)]
        self.made |= {t.untyped_storage().data_ptr(): t.data for t, new in zip(_tensors(result), fresh) if new}  # noqa: B905
        if not operator.is_view:
            self.steps.append((operator, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result)), fresh))
        return result

    def replay(self):
        for other in self.pool.graphs:
            if other is not self and not (other.made.keys() & self.before.keys()):
                other.spoil()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, kept, fresh in self.steps:
                for target, source, new in zip(_tensors(kept), _tensors(operator(*args, **kwargs or {})), fresh):  # noqa: B905
                    if new:
                        target.copy_(source)

    def spoil(self):
        for tensor in self.made.values():
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)


class CpuPool(_pool.Pool):
    def _open(self):
        self.generator, self.graphs = torch.default_generator, []

    def capture(self, work):
        graph, drawn = Graph(self), torch.get_rng_state()
        try:
            with graph:
                work()
        finally:
            for storage, before in graph.before.values():
                storage.copy_(before)
            torch.set_rng_state(drawn)
        self.graphs.append(graph)
        return graph

    def leaves_room(self, growth=1.0):
        return True

    def follow_last_use(self):
        pass

    close = follow_last_use


def outcomes(model):
    """How the calls of the optimised stacks in it have run."""
    runners = [vars(module)["_attnlayers_runner"] for module in model.modules() if "_attnlayers_runner" in vars(module)]
    return sum((runner.outcomes for runner in runners[1:]), runners[0].outcomes)


def replays(model):
    return outcomes(model)[_graphs.REPLAYED]
