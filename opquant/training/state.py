"""The buffers and inputs that a graph writes, in training."""

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.core import graph as fx

_DETACH = fx.aten.detach.default


class OldContents(nn.Module):
    """A module that gives the readers of a written buffer or input a copy of its contents from before the write.

    Without it, torchao would put its observer before the write too, which would then miss the buffer. The copy is
    needed because the backward pass comes after the write.
    """

    def forward(self, holder: Tensor) -> Tensor:
        return holder.clone()


def detach_write(write: Node, holder: Node) -> None:
    """Make `write` write to `holder` itself. A buffer's new value is detached, or autograd would link the steps."""
    write.update_arg(0, holder)
    if holder.op == "get_attr":
        with write.graph.inserting_before(write):
            detached = write.graph.call_function(_DETACH, (write.args[1],))
        detached.meta["val"] = fx.value(write.args[1])
        write.update_arg(1, detached)


def attach_writes(module: GraphModule) -> None:
    """Remove the detach ops that `detach_write` has added, before the graph is converted."""
    for write in filter(fx.is_state_write, list(module.graph.nodes)):
        if (detached := write.all_input_nodes[-1]).target is _DETACH:
            write.update_arg(1, detached.args[0])
            module.graph.erase_node(detached)
