"""Families from timm and torchvision."""

from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection, segmentation
from torchvision.models.detection import backbone_utils, keypoint_rcnn

from benchmarks.families.family import Called, Family, noise

_CLASSES = 100
_ONE_EACH = (1, 1, 1, 1)


def _timm(name: str, size: int = 64, **changes: Any) -> Family:
    def build() -> nn.Module:
        return timm.create_model(name, num_classes=_CLASSES, **changes)

    return Family("Image classification", build, noise((1, 3, size, size)), is_deep=True)


def _backbone(name: str, stage: int = 2) -> Family:
    """Return the family of a plain convnet, up to a stride of 8. Its later stages only repeat the same blocks."""

    def build() -> nn.Module:
        return timm.create_model(name, features_only=True, out_indices=(stage,))

    return Family("Image backbone", build, noise((1, 3, 64, 64)), is_deep=True)


def _torchvision(name: str, **changes: Any) -> Family:
    def build() -> nn.Module:
        return models.get_model(name, num_classes=_CLASSES, **changes)

    return Family("Image classification", build, noise((1, 3, 64, 64)), is_deep=True)


def _segmenter(make: Callable[..., nn.Module]) -> Family:
    def build() -> nn.Module:
        return Called(make(weights_backbone=None, num_classes=8), lambda model, x: model(x)["out"])

    return Family("Segmentation", build, noise((1, 3, 64, 64)), is_deep=True)


def _heads(model: Any, image: Tensor) -> dict[str, Tensor]:
    """Run a detector up to its raw scores and offsets, which an app decodes."""
    return model.head(list(model.backbone(image).values()))


def _pyramid() -> nn.Module:
    backbone = timm.create_model("test_resnet", features_only=True, out_indices=(2, 3, 4))
    return backbone_utils.BackboneWithFPN(backbone, {f"layer{n}": str(n) for n in (2, 3, 4)}, [48, 192, 96], 32)


def _detector(build: Callable[[], nn.Module], size: int = 64) -> Family:
    return Family("Detection", lambda: Called(build(), _heads), noise((1, 3, size, size)), is_deep=True)


def _dense_detector(cls: Any, anchors: int) -> nn.Module:
    shapes = detection.anchor_utils.AnchorGenerator(((8,),) * 4, ((0.5, 1, 2)[:anchors],) * 4)
    return cls(_pyramid(), 8, anchor_generator=shapes)


def _keypoint_head() -> nn.Module:
    return nn.Sequential(keypoint_rcnn.KeypointRCNNHeads(16, (32, 32)), keypoint_rcnn.KeypointRCNNPredictor(32, 8))


def _video() -> nn.Module:
    video = models.video.resnet
    return video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1] * 4, video.R2Plus1dStem, _CLASSES)


def _flow(model: Any, first: Tensor, second: Tensor) -> Tensor:
    return model(first, second, num_flow_updates=1)[-1]


FAMILIES = {
    "resnet": _timm("test_resnet"),
    "resnest": _backbone("resnest14d"),
    "res2net": _backbone("res2net50_48w_2s"),
    "regnet": _backbone("regnety_002"),
    "densenet": _timm("densenet121", block_config=(2, 2), growth_rate=16),
    "csp_darknet": _backbone("cs3darknet_focus_s"),
    "nfnet": _timm("test_nfnet"),
    "hgnet": _backbone("hgnetv2_b0", stage=1),
    "efficientnet": _timm("test_efficientnet"),
    "efficientnet_lite": _backbone("tf_efficientnet_lite0"),
    "mobilenet_v1": _backbone("mobilenetv1_100"),
    "mobilenet_v2": _backbone("mobilenetv2_050"),
    "mobilenet_v3": _backbone("mobilenetv3_small_050"),
    "mobilenet_v4": _backbone("mobilenetv4_conv_small_050"),
    "lcnet": _backbone("lcnet_050"),
    "ghostnet": _backbone("ghostnet_050"),
    "fasternet": _timm("fasternet_t0", depths=_ONE_EACH),
    "starnet": _timm("starnet_s050"),
    "repvit": _timm("repvit_m0_9", depth=_ONE_EACH),
    "convnext": _timm("test_convnext"),
    "inception_next": _timm("inception_next_atto", depths=_ONE_EACH),
    "edgenext": _timm("edgenext_xx_small", depths=(1, 1, 1, 1), global_block_counts=(0, 0, 1, 1)),
    "mobilevit": _timm("mobilevit_xxs"),
    "mobilevit_v2": _timm("mobilevitv2_050"),
    "efficientformer_v2": _timm("efficientformerv2_s0", img_size=64, depths=_ONE_EACH, mlp_ratios=2, num_vit=1),
    "tiny_vit": _timm("tiny_vit_5m_224", depths=_ONE_EACH, window_sizes=(4, 4, 4, 2)),
    "poolformer": _timm("poolformer_s12"),
    "maxvit": _timm("maxvit_pico_rw_256", img_size=64),
    "xcit": _timm("xcit_nano_12_p16_224", depth=1, cls_attn_layers=1),
    "eva02": _timm("eva02_tiny_patch14_224", 56, img_size=56, depth=1),
    "mlp_mixer": _timm("mixer_s16_224", img_size=64),
    "shufflenet_v2": _torchvision("shufflenet_v2_x0_5"),
    "mnasnet": _torchvision("mnasnet0_5"),
    "lraspp": _segmenter(segmentation.lraspp_mobilenet_v3_large),
    "deeplab_v3": _segmenter(segmentation.deeplabv3_mobilenet_v3_large),
    "ssdlite": _detector(lambda: detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=8)),
    "retinanet": _detector(lambda: _dense_detector(detection.RetinaNet, 3)),
    "fcos": _detector(lambda: _dense_detector(detection.FCOS, 1), 128),
    "keypoint_rcnn": Family("Pose", _keypoint_head, noise((2, 16, 14, 14))),
    "r2plus1d": Family("Video", _video, noise((1, 3, 4, 32, 32))),
    "raft": Family(
        "Video",
        lambda: Called(models.optical_flow.raft_small(), _flow),
        lambda: tuple(torch.rand(2, 1, 3, 128, 128) * 2 - 1),
    ),
}
