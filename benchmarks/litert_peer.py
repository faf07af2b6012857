"""Write a model's files with LiteRT's own converter and quantizer. `benchmarks.litert` runs this in their environment.

It imports nothing of opquant, since litert-torch needs an older torch.
"""

import argparse
from pathlib import Path

import litert_torch
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

from benchmarks.tasks import TASKS, with_int32

RECIPES = {"8a8w": recipe.static_wi8_ai8, "8a8w_dynamic": recipe.dynamic_wi8_afp32}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=TASKS)
    parser.add_argument("folder", type=Path, help="gets MODEL.float.tflite, and MODEL.peer.SCHEME.tflite")
    parser.add_argument("schemes", nargs="+", choices=RECIPES)
    args = parser.parse_args()
    task, in_float = with_int32(TASKS[args.model](args.data)), args.folder / f"{args.model}.float.tflite"
    litert_torch.convert(task.model.eval(), task.evaluation[0]).export(str(in_float))
    ((key, ports),) = Interpreter(str(in_float)).get_signature_list().items()
    samples = [dict(zip(ports["inputs"], (x.numpy() for x in batch), strict=True)) for batch in task.calibration]
    for scheme in args.schemes:
        tool = quantizer.Quantizer(str(in_float), RECIPES[scheme]())
        ranges = tool.calibrate({key: samples}, num_threads=1) if tool.need_calibration else None
        (args.folder / f"{args.model}.peer.{scheme}.tflite").write_bytes(tool.quantize(ranges).quantized_model)


if __name__ == "__main__":
    main()
