"""Writing each op of the rules as LiteRT's operators. A writer takes a `Site`, and returns the views of its results."""

from collections.abc import Callable

from opquant.targets.litert.ops import elementwise, layers, lookups, movement, reductions, spatial
from opquant.targets.litert.site import Site
from opquant.targets.litert.views import View

WRITERS: dict[str, Callable[[Site], View | list[View]]] = {
    **elementwise.WRITERS,
    **layers.WRITERS,
    **lookups.WRITERS,
    **movement.WRITERS,
    **reductions.WRITERS,
    **spatial.WRITERS,
}
