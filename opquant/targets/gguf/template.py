"""The template: the model's GGUF file from llama.cpp's converter, of which opquant replaces only some tensors."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from opquant.backend import QuantizationError, expanded, first_line
from opquant.targets.gguf import blocks, matching
from opquant.targets.gguf.matching import Matrix, Part

_SPARE_SHARE = 0.1  # of a template's values, the most that the model may lack, as it does a layer that drafts tokens
_FLOATS = {"F32", "F16", "BF16"}
_CONVERT = "Make it with llama.cpp's convert_hf_to_gguf.py"


class Template:
    """An opened GGUF file. `matrices` are its tensors whose rows consist of whole blocks."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not expanded(path).is_file():
            raise QuantizationError(f"template={path!r} is no file. {_CONVERT}, and pass its path.")
        self.path, gguf = expanded(path), blocks.package()
        try:
            self._reader = gguf.GGUFReader(self.path)
        except Exception as error:  # the reader checks little, so damage shows as any kind of error
            raise QuantizationError(f"{path} is not a whole GGUF file: {first_line(error)}. {_CONVERT}.") from error
        fields = self._reader.fields
        if self._reader.byte_order != "I" or "general.architecture" not in fields or self._is_split():
            raise QuantizationError(f"{path} is split, big-endian or holds no model. {_CONVERT}, as one plain file.")
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        self.matrices = {
            name: Matrix(int(tensor.n_elements) // width, width, functools.partial(self._rows, name))
            for name, tensor in self._tensors.items()
            if len(tensor.shape) > 1 and tensor.n_elements and not (width := int(tensor.shape[0])) % blocks.SIZE
        }

    def placed(self, weights: Mapping[str, Matrix]) -> dict[str, list[Part]]:
        """Return the parts of each tensor that holds some of the `weights`."""
        return matching.placed(weights, self.matrices)

    def rearranged(self, weights: Mapping[str, Matrix], vectors: Mapping[str, Tensor]) -> list[str]:
        """Return the weights that the template holds in a form in which no block stays whole, such as transposed.

        Raise if the template is of another model than the one with these `weights`, and these norms and biases.
        """
        found = self.placed(weights)
        absent, others = matching.missing(weights, found), [self.matrices[n] for n in self.matrices if n not in found]
        shapes, whole = {(other.height, other.width) for other in others}, sum(each.size for each in weights.values())
        for name in absent:
            if (weights[name].height, weights[name].width) in shapes:
                self.refuse(f"the weight {name!r}")
        lacking, spare = sum(weights[name].size for name in absent), sum(other.size for other in others)
        if lacking > min(spare, whole / 2):
            self.refuse(f"the weight {absent[0]!r}")
        if spare - lacking > _SPARE_SHARE * whole:
            raise QuantizationError(
                f"The template {self.path} has more layers than the model. {_CONVERT} from this one."
            )
        self._require_vectors(vectors)
        return absent

    def refuse(self, what: str) -> NoReturn:
        """Raise the error for a template in which `what` has not been found."""
        for kind in sorted({tensor.tensor_type.name for tensor in self._tensors.values()} - _FLOATS)[:1]:
            raise QuantizationError(
                f"The template {self.path} is quantized, with tensors of {kind}, and lacks the values of {what}. "
                f"{_CONVERT} as F16, BF16 or F32."
            )
        raise QuantizationError(
            f"The template {self.path} is of another model: none of its tensors has the values of {what}. "
            f"{_CONVERT} from this very model, with any adapter merged."
        )

    def write(self, path: Path, bits: Mapping[str, int], packed: Callable[[str], Tensor]) -> None:
        """Write a copy in which the tensors named in `bits` have so many, and the blocks that `packed` returns."""
        gguf, fields = blocks.package(), self._reader.fields
        writer = gguf.GGUFWriter(path, fields["general.architecture"].contents())
        own = {"general.architecture", "general.file_type", "general.quantization_version"}
        for name, field in fields.items():
            if name == "general.alignment":
                writer.add_custom_alignment(field.contents())
            elif name not in own and not name.startswith("GGUF."):
                writer.add_key_value(name, _contents(field), field.types[0], field.types[-1])
        usual = Counter(bits.values()).most_common(1)[0][0]
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{blocks.TYPES[usual]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        kinds = {
            name: blocks.kind_of(bits[name]) if name in bits else t.tensor_type for name, t in self._tensors.items()
        }
        for name, tensor in self._tensors.items():
            block, block_bytes = gguf.GGML_QUANT_SIZES[kinds[name]]
            size = int(tensor.n_elements) // block * block_bytes
            writer.add_tensor_info(name, tensor.shape[::-1].tolist(), "float32", size, kinds[name])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in self._tensors.items():
                writer.write_tensor_data(packed(name).numpy() if name in bits else tensor.data)
        finally:
            writer.close()

    def blocks_of(self, name: str) -> Tensor:
        """Return the bytes of a quantized tensor, with one row for each block."""
        tensor = self._tensors[name]
        return torch.tensor(tensor.data).view(int(tensor.n_elements) // blocks.SIZE, -1)

    def _is_split(self) -> bool:
        return "split.count" in self._reader.fields and self._reader.fields["split.count"].contents() > 1

    def _rows(self, name: str, rows: Tensor) -> Tensor:
        tensor = self._tensors[name]
        data = tensor.data.reshape(-1, tensor.data.shape[-1])[rows.numpy()]
        return torch.from_numpy(blocks.package().dequantize(data, tensor.tensor_type))

    def _require_vectors(self, vectors: Mapping[str, Tensor]) -> None:
        """Refuse a template that has vectors as long as a norm's gain or a bias, and none with its values.

        A converter may reorder those, and add the 1 that some norms add to their gains.
        """
        by_length: dict[int, list[Tensor]] = {}
        for name, tensor in self._tensors.items():
            if len(tensor.shape) == 1:
                by_length.setdefault(int(tensor.n_elements), []).append(
                    self._rows(name, torch.tensor([0]))[0].sort()[0]
                )
        for name, vector in vectors.items():
            own, theirs = vector.detach().float().cpu().sort().values, by_length.get(len(vector))
            if theirs and not any(matching.are_close(torch.stack(theirs), own + one).any() for one in (0, 1)):
                self.refuse(repr(name))


def _contents(field: Any) -> Any:
    """Return the value of a field. The strings in an array stay bytes, since a token need not be whole UTF-8."""
    if [kind.name for kind in field.types] == ["ARRAY", "STRING"]:
        return [bytes(field.parts[index]) for index in field.data]
    return field.contents()
