"""A module that is a graph already, as an exported program is. Its nodes know their submodules and lines."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from unittest import mock

import torch


@contextlib.contextmanager
def node_by_node(
    module: torch.nn.Module, on_node: Callable[[torch.fx.Node], object] = lambda node: None
) -> Iterator[None]:
    """Meanwhile its graph is interpreted, since its own `forward` doesn't tell which node is running."""
    if not isinstance(module, torch.fx.GraphModule):
        yield
        return
    signature = inspect.signature(module.forward)

    class Interpreter(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> object:
            on_node(node)
            return super().run_node(node)

    def interpret(*args: object, **kwargs: object) -> object:
        return Interpreter(module).run(*signature.bind(*args, **kwargs).args)

    with mock.patch.object(module, "forward", interpret), torch.fx.traceback.preserve_node_meta():
        yield
