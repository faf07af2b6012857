"""An app that knows only a bundle's manifest. It never imports opquant.

For each folder, it prepares the bundle's sample by the manifest's steps, runs each method, and gives the outputs to
the bundle's own check.py. It prints one line of JSON for each folder.
"""

import json
import runpy
import sys
import tempfile
import wave
from pathlib import Path

import numpy
import tokenizers
import torch
from PIL import Image, ImageOps


def stored(folder, port):
    order, shape = port["dim_order"], port["reference"]["shape"]
    values = numpy.fromfile(folder / port["reference"]["file"], port["dtype"])
    return values.reshape([shape[axis] for axis in order]).transpose(numpy.argsort(order))


def from_texts(folder, manifest, texts):
    for step in manifest["preprocessing"]["steps"]:
        if step["op"] == "prefix":
            texts = [step["text"] + texts[0], *texts[1:]]
        elif step["op"] == "lowercase":
            texts = [text.lower() for text in texts]
    encoded = tokenizers.Tokenizer.from_file(str(folder / manifest["tokenizer"]["file"])).encode(*texts)
    rows = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    return {name: numpy.array([row]) for name, row in rows.items()}


def from_image(steps, image):
    for step in steps:
        op, size = step["op"], (step.get("width"), step.get("height"))
        kind = Image.Resampling[step.get("interpolation", "nearest").upper()]
        if op == "convert":
            image = image.convert(step["mode"])
        elif op == "resize":
            short = step.get("shorter_side")
            image = image.resize([short * side // min(image.size) for side in image.size] if short else size, kind)
        elif op == "fit":
            image = ImageOps.fit(image, size, kind)
        elif op == "center_crop":
            corner = (numpy.array(image.size) - size) / 2
            corner = corner.round() if step["rounding"] == "half_even" else numpy.floor(corner)
            image = image.crop((*corner, *(corner + size)))
        elif op == "scale":
            image = numpy.atleast_3d(image) * step["factor"]
        else:
            image = (image - step["mean"]) / step["std"] if op == "normalize" else image[..., ::-1]
    return image.transpose(2, 0, 1)[None]


def from_clip(steps, path):
    with wave.open(str(path)) as file:
        assert file.getframerate() == steps[0]["rate"]
        values = numpy.frombuffer(file.readframes(steps[0]["most_samples"]), "<i2") / 2**15
    for step in steps[1:]:
        if step["op"] == "pad":
            values = numpy.pad(values, (0, step["samples"] - len(values)))
        else:
            assert step["op"] == "standardize"
            values = (values - values.mean()) / numpy.sqrt(values.var() + 1e-7)
    return values[None]


def inputs_of(folder, manifest, method):
    """Return a method's inputs by name: from the sample if the manifest has steps for it, or else as stored."""
    own = manifest.get("preprocessing", {})
    if "steps" not in own:
        return {port["name"]: stored(folder, port) for port in method["inputs"]}
    if own["kind"] == "text":
        return from_texts(folder, manifest, json.loads((folder / own["sample"]).read_text()))
    path = folder / own["sample"]
    values = from_image(own["steps"], Image.open(path)) if own["kind"] == "image" else from_clip(own["steps"], path)
    return {method["inputs"][0]["name"]: values}


def on_litert(file, signature, method, named):
    from ai_edge_litert.interpreter import Interpreter

    given = {}
    for port in method["inputs"]:
        values, own = named[port["name"]], port.get("encoding")
        if own and values.dtype.kind == "f":
            values = (values / own["scale"] + own["zero_point"]).round().clip(own["least"], own["most"])
        given[port["name"]] = numpy.ascontiguousarray(values.transpose(port["dim_order"]), port["dtype"])
    outputs = Interpreter(file).get_signature_runner(signature)(**given)
    return [outputs[port["name"]].transpose(numpy.argsort(port["dim_order"])) for port in method["outputs"]]


def run(folder, manifest, method, named):
    file = str(folder / manifest["program"]["file"])
    if manifest["program"]["format"] == "tflite":
        return on_litert(file, manifest["program"]["settings"]["signatures"][method["name"]], method, named)
    given = {port["name"]: numpy.ascontiguousarray(named[port["name"]], port["dtype"]) for port in method["inputs"]}
    if manifest["program"]["format"] == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(file, providers=[manifest["program"]["settings"]["provider"]])
        return session.run([port["name"] for port in method["outputs"]], given)
    from executorch.runtime import Runtime

    linked = {library["name"] for library in manifest["libraries"]}
    if "quantized_ops_lib" in linked:
        import executorch.kernels.quantized
    if "custom_ops" in linked:
        import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
    program = Runtime.get().load_program(file)
    outputs = program.load_method(method["name"]).execute(list(map(torch.from_numpy, given.values())))
    return [output.numpy().copy() for output in outputs]


def checked(folder, method, outputs):
    """Return the exit status of the bundle's check.py for these outputs."""
    with tempfile.TemporaryDirectory() as scratch:
        for place, output in enumerate(outputs):
            output.transpose(method["outputs"][place]["dim_order"]).tofile(f"{scratch}/{place}")
        files = [f"{scratch}/{place}" for place in range(len(outputs))]
        return runpy.run_path(str(folder / "check.py"))["main"]([method["name"], *files])


def verify_bundled(folder, method):
    from executorch.extension.pybindings import portable_lib

    bundled = portable_lib._load_bundled_program_from_buffer((folder / "model.bpte").read_bytes())
    atol = max(port["reference"]["atol"] for port in method["outputs"])
    bundled.verify_result_with_bundled_expected_output(method["name"], 0, 0, atol)


def tried(folder, texts):
    manifest, found = json.loads((folder / "manifest.json").read_text()), {"statuses": []}
    for method in manifest["methods"]:
        named = inputs_of(folder, manifest, method)
        found["statuses"].append(checked(folder, method, run(folder, manifest, method, named)))
        if manifest["program"]["format"] == "executorch":
            verify_bundled(folder, method)
        if "token_type_ids" in named:
            named["token_type_ids"], named["attention_mask"] = named["attention_mask"], named["token_type_ids"]
            found["swapped"] = checked(folder, method, run(folder, manifest, method, named))
            found["own"] = run(folder, manifest, method, from_texts(folder, manifest, texts))[0].tolist()
    return found


if __name__ == "__main__":
    sys.modules["opquant"] = None  # so that importing it fails
    results = [tried(Path(folder), json.loads(sys.argv[1])) for folder in sys.argv[2:]]
    print(json.dumps(results))
