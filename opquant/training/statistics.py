"""The observers' statistics in a form that survives averaging, as in an exponential moving average of the model."""

import torch
from torch import Tensor, nn

from opquant.calibration.masks import Peaks
from opquant.calibration.statistics import Statistics
from opquant.observers.observer import Session, Store, Value

_WHOLE = ("batches", "total", "counts", "width")
_FLAGS = ("beyond", "saw_empty_row")


class AverageableStore(Store):
    """A store whose buffers are all finite floats.

    They are 0 until data comes, and are read as their ratio to `seen`.
    """

    def take_over(self, session: Session) -> None:
        """Become the session's store, and convert its observers' buffers to this form."""
        for observer in session.observers.values():
            values: dict[nn.Module, Statistics | Peaks] = {observer: observer.statistics} if observer.is_watched else {}
            values |= {holder: session.store.read(holder, Peaks) for _, holder in observer.peak_holders()}
            for holder, value in values.items():
                for name, buffer in list(holder.named_buffers(recurse=False)):
                    holder.register_buffer(name, buffer if buffer.is_floating_point() else buffer.float())
                holder.register_buffer("seen", torch.zeros((), device=buffer.device))
                self.write(holder, value)
        session.store = self

    def read(self, holder: nn.Module, kind: type[Value]) -> Value:
        return super().read(holder, kind) if holder.get_buffer("seen") else kind()

    def write(self, holder: nn.Module, value: Statistics | Peaks) -> None:
        super().write(holder, value)
        is_empty = value == Peaks() if isinstance(value, Peaks) else not value.batches
        holder.get_buffer("seen").fill_(1)
        for buffer in holder.buffers(recurse=False):
            buffer.zero_() if is_empty else buffer.nan_to_num_()

    def _buffer(self, holder: nn.Module, name: str) -> Tensor:
        values = holder.get_buffer(name) / holder.get_buffer("seen")
        return values.round().long() if name in _WHOLE else values > 0 if name in _FLAGS else values
