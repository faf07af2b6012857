"""Quantize a pretrained ResNet-18 for HTP, compile it, and run it on Qualcomm's simulator."""

import argparse
import logging
import warnings
from importlib import resources
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import opquant

SAMPLES = (
    "chelsea.png coffee.png rocket.jpg motorcycle_left.png astronaut.png camera.png coins.png hubble_deep_field.jpg"
)
MOST_PHOTOS = 128
SHOWN = 3


def photo_paths(folder: Path | None) -> list[Path]:
    if folder is None:
        return [Path(str(resources.files("skimage.data") / name)) for name in SAMPLES.split()]
    if not folder.is_dir():
        raise SystemExit(f"{folder} is not a folder. Name a folder of photos, or none to use the samples.")
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    return [path for path in paths if not path.name.startswith(".")]


def read_photos(paths: list[Path]) -> dict[Path, Image.Image]:
    photos = {}
    for path in paths:
        try:
            with Image.open(path) as photo:
                upright = ImageOps.exif_transpose(photo)
            upright.thumbnail((1024, 1024))
            photos[path] = upright.convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            print(f"Skipping {path}: {error}")
        if len(photos) == MOST_PHOTOS:
            break
    return photos


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos",
        nargs="?",
        type=lambda text: Path(text).expanduser(),
        help="a folder of photos (default: scikit-image's samples)",
    )
    parser.add_argument("--target", default="htp:SM8650")
    parser.add_argument("--output", type=Path, default=Path("out/resnet18.pte"))
    args = parser.parse_args()

    photos = read_photos(photo_paths(args.photos))
    if not photos:
        raise SystemExit(f"{args.photos} holds no readable photo. Add some JPEG or PNG files.")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = create_transform(**resolve_model_data_config(model))
    images = torch.stack([transform(photo) for photo in photos.values()])

    # The photos that are shown are kept out of the calibration, unless there is only one.
    shown = min(SHOWN, max(len(images) // 2, 1))
    calibration = images[shown:] if len(images) > shown else images
    print(f"Quantizing ResNet-18 for {args.target} on {len(calibration)} photos, and compiling it...", flush=True)
    result = opquant.quantize(model, calibration.split(1), target=args.target, scheme="8a8w", progress=False)
    program = result.lower(time_limit=10)  # the simulator takes seconds for each photo
    program.save(args.output)
    report, page = program.report, args.output.with_suffix(".html")
    report.save(page)
    size = args.output.stat().st_size / 1e6
    print(f"\n{report.verdict.standing.capitalize()}: {report.verdict.headline}")
    print(f"Against float: {', '.join(map(str, report.outputs))}")
    print(f"Wrote {args.output}: {size:.1f} MB, {program.delegates} delegate, {len(program.fallbacks)} CPU ops")
    print(f"Wrote {page}: the whole report\n")

    classes = ImageNetInfo()

    def answer(logits: torch.Tensor) -> str:
        share, index = logits[0].softmax(0).max(0)
        return f"{classes.index_to_description(int(index)).split(',')[0][:19]} {share:.0%}"

    print(f"{'photo':<22}{'float':<26}{'converted':<26}simulated")
    with torch.no_grad():
        for path, image in zip(photos, images[:shown].split(1), strict=False):
            answers = [answer(run(image)) for run in (model, result.module, program.run)]
            print(f"{path.name[:20]:<22}" + "".join(f"{each:<26}" for each in answers).rstrip(), flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # torch and ExecuTorch log their deprecations
    warnings.simplefilter("ignore")  # the report holds opquant's own
    try:
        main()
    except opquant.QuantizationError as error:
        raise SystemExit(str(error)) from None
