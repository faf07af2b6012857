"""The families of `transformers` that read images."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from benchmarks.families.configurations import answer, boxes, normal, part, partly, pixels, small, whole, words
from benchmarks.families.family import Family

_PATCHES = {"image_size": 32, "patch_size": 8}
_STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 32, 32]}
_RT_DETR = {
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [32] * 3,
    "decoder_in_channels": [32] * 3,
    "hidden_expansion": 0.5,
    "decoder_layers": 2,
}
_NECK = {"neck_hidden_sizes": [16, 32], "fusion_hidden_size": 16, "reassemble_factors": [2, 1]}
_LCNET = [[[3, 16, 16, 1, False]], [[3, 16, 32, 2, False]], [[3, 32, 32, 2, False]], [[5, 32, 64, 2, False]]]
_LCNET.append([[5, 64, 64, 2, True]])


def resnet(*stages: int, kind: str = "resnet") -> Callable[[], Any]:
    return part(kind, **_STAGES, embedding_size=16, layer_type="basic", out_indices=list(stages))


def _classifier(name: str, size: int, **changes: Any) -> Family:
    return whole("Image classification", name, "logits", pixels(size), num_labels=100, **changes)


def _detector(name: str, outputs: str = "logits pred_boxes", **changes: Any) -> Family:
    return whole("Detection", name, outputs, pixels(64), num_labels=8, **changes)


def _towers(text: str, vision: str, **patches: Any) -> dict[str, Any]:
    return {"text_config": part(text), "vision_config": part(vision, **_PATCHES | patches)}


def _keypoint_maps(model: Any, image: Tensor) -> tuple[Tensor, Tensor]:
    features, decoder = model.encoder(image)[0], model.descriptor_decoder
    descriptors = decoder.conv_descriptor_b(decoder.conv_descriptor_a(features).relu())
    scores = model.keypoint_decoder.conv_score_b(model.keypoint_decoder.conv_score_a(features).relu())
    return nn.functional.pixel_shuffle(scores.softmax(1)[:, :-1], 8), nn.functional.normalize(descriptors)


FAMILIES = {
    "clip": whole(
        "Image and text embedding",
        "CLIPModel",
        "text_embeds image_embeds",
        words,
        pixels(32),
        **_towers("clip_text_model", "clip_vision_model"),
    ),
    "siglip": whole(
        "Image and text embedding",
        "SiglipModel",
        "text_embeds image_embeds",
        words,
        pixels(32),
        **_towers("siglip_text_model", "siglip_vision_model"),
    ),
    "dinov2": whole(
        "Image embedding",
        "Dinov2WithRegistersModel",
        "pooler_output",
        pixels(32),
        image_size=64,
        patch_size=8,
        use_swiglu_ffn=True,
    ),
    "vit": _classifier("ViTForImageClassification", 32, **_PATCHES),
    "beit": _classifier("BeitForImageClassification", 32, **_PATCHES, use_relative_position_bias=True),
    "swin": _classifier(
        "SwinForImageClassification", 32, image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4
    ),
    "hiera": _classifier(
        "HieraForImageClassification",
        32,
        image_size=[32, 32],
        embed_dim=16,
        depths=[1, 1],
        num_heads=[1, 2],
        num_query_pool=1,
        masked_unit_size=[4, 4],
        masked_unit_attention=[True, False],
    ),
    "focalnet": _classifier(
        "FocalNetForImageClassification",
        32,
        image_size=32,
        embed_dim=16,
        depths=[1, 1],
        focal_levels=[2, 2],
        focal_windows=[3, 3],
    ),
    "cvt": _classifier(
        "CvtForImageClassification", 32, embed_dim=[16, 32], depth=[1, 2], num_heads=[1, 2], cls_token=[False, True]
    ),
    "videomae": whole(
        "Video",
        "VideoMAEForVideoClassification",
        "logits",
        normal("pixel_values", 4, 3, 32, 32),
        **_PATCHES,
        num_frames=4,
        num_labels=100,
    ),
    "detr": _detector("DetrForObjectDetection", backbone_config=resnet(3)),
    "conditional_detr": _detector("ConditionalDetrForObjectDetection", backbone_config=resnet(3)),
    "deformable_detr": _detector(
        "DeformableDetrForObjectDetection", backbone_config=resnet(3, 4), num_feature_levels=2, decoder_layers=2
    ),
    "table_transformer": _detector("TableTransformerForObjectDetection", backbone_config=resnet(3)),
    # The final boxes of these two come in the order of nearly equal scores, so only the encoder's are compared.
    "rt_detr_v2": _detector(
        "RTDetrV2ForObjectDetection",
        "enc_outputs_class",
        backbone_config=resnet(2, 3, 4, kind="rt_detr_resnet"),
        **_RT_DETR,
    ),
    "d_fine": _detector(
        "DFineForObjectDetection",
        "enc_outputs_class",
        backbone_config=resnet(2, 3, 4, kind="rt_detr_resnet"),
        **_RT_DETR,
        depth_mult=0.34,
    ),
    "owlv2": whole(
        "Detection",
        "Owlv2ForObjectDetection",
        "logits pred_boxes",
        words,
        pixels(32),
        **_towers("owlv2_text_model", "owlv2_vision_model"),
    ),
    "upernet": whole(
        "Segmentation",
        "UperNetForSemanticSegmentation",
        "logits",
        pixels(64),
        backbone_config=resnet(1, 2, 3),
        use_auxiliary_head=False,
        num_labels=8,
    ),
    "maskformer": whole(
        "Segmentation",
        "MaskFormerForInstanceSegmentation",
        "class_queries_logits masks_queries_logits",
        pixels(64),
        backbone_config=resnet(1, 2, 3),
        decoder_config=part("detr"),
        fpn_feature_size=64,
        mask_feature_size=64,
        num_labels=8,
    ),
    "eomt": whole(
        "Segmentation",
        "EomtForUniversalSegmentation",
        "class_queries_logits masks_queries_logits",
        pixels(32),
        **_PATCHES,
        num_hidden_layers=1,
        num_blocks=1,
        num_labels=8,
    ),
    "clipseg": whole(
        "Segmentation",
        "CLIPSegForImageSegmentation",
        "logits",
        words,
        pixels(32),
        **_towers("clipseg_text_model", "clipseg_vision_model"),
        extract_layers=[0],
        reduce_dim=16,
        decoder_intermediate_size=32,
    ),
    "deeplab_mobilenet_v2": whole(
        "Segmentation",
        "MobileNetV2ForSemanticSegmentation",
        "logits",
        pixels(65),
        depth_multiplier=0.25,
        output_stride=8,
        num_labels=8,
    )._replace(is_deep=True),
    "vitmatte": whole(
        "Segmentation",
        "VitMatteForImageMatting",
        "alphas",
        pixels(64, channels=4),
        backbone_config=part(
            "vitdet",
            image_size=64,
            num_channels=4,
            num_hidden_layers=2,
            window_size=3,
            window_block_indices=[0],
            residual_block_indices=[1],
            use_relative_position_embeddings=True,
            out_indices=[2],
        ),
        convstream_hidden_sizes=[8, 16, 16],
        fusion_hidden_sizes=[32, 16, 16, 8],
    ),
    "vitpose": whole(
        "Pose",
        "VitPoseForPoseEstimation",
        "heatmaps",
        pixels(32),
        backbone_config=part("vitpose_backbone", image_size=[32, 32], patch_size=[8, 8], out_indices=[1]),
        num_labels=8,
    ),
    "superpoint": partly(
        "Pose",
        "SuperPointForKeypointDetection",
        _keypoint_maps,
        (1, 1, 32, 32),
        encoder_hidden_sizes=[16, 16, 32, 32],
        decoder_hidden_size=32,
        descriptor_decoder_dim=32,
    ),
    "dpt": whole(
        "Depth",
        "DPTForDepthEstimation",
        "predicted_depth",
        pixels(32),
        **_PATCHES,
        **_NECK,
        num_hidden_layers=2,
        backbone_out_indices=[0, 1],
    ),
    "glpn": whole(
        "Depth",
        "GLPNForDepthEstimation",
        "predicted_depth",
        pixels(32),
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[4, 2],
        hidden_sizes=[16, 32],
        num_attention_heads=[1, 2],
        decoder_hidden_size=16,
    ),
    "zoedepth": whole(
        "Depth",
        "ZoeDepthForDepthEstimation",
        "predicted_depth",
        pixels(32),
        backbone_config=part("beit", **_PATCHES, num_hidden_layers=2, out_indices=[1, 2], reshape_hidden_states=False),
        backbone_hidden_size=32,
        **_NECK,
        bottleneck_features=16,
        bin_embedding_dim=16,
        num_relative_features=16,
        bin_configurations=[{"n_bins": 8, "min_depth": 0.001, "max_depth": 10.0}],
    ),
    "swin2sr": whole(
        "Super-resolution",
        "Swin2SRForImageSuperResolution",
        "reconstruction",
        pixels(8),
        image_size=8,
        embed_dim=16,
        depths=[2],
        num_heads=[2],
        window_size=4,
    ),
    "mgp_str": partly(
        "OCR",
        "MgpstrForSceneTextRecognition",
        lambda model, image: model(image).logits[0],
        (1, 3, 16, 32),
        image_size=[16, 32],
        num_bpe_labels=8,
        num_wordpiece_labels=8,
    ),
    "trocr": whole(
        "OCR",
        "VisionEncoderDecoderModel",
        "logits",
        pixels(32),
        answer,
        encoder=lambda: small("deit", **_PATCHES).to_dict(),
        decoder=lambda: small("trocr", use_cache=False).to_dict(),
    ),
    "textnet": whole(
        "OCR",
        "TextNetModel",
        "last_hidden_state",
        pixels(64),
        stem_out_channels=16,
        hidden_sizes=[16, 16, 32],
        conv_layer_kernel_sizes=[[[3, 3], [1, 3]], [[3, 3], [3, 1]]],
        conv_layer_strides=[[2, 1], [2, 1]],
    ),
    "pp_ocr_detection": whole(
        "OCR",
        "PPOCRV5MobileDetForObjectDetection",
        "last_hidden_state",
        pixels(64),
        backbone_config=part("pp_lcnet_v3", block_configs=_LCNET, conv_symmetric_num=1, out_indices=[2, 3, 4, 5]),
        neck_out_channels=32,
    ),
    "pp_ocr_recognition": whole(
        "OCR",
        "PPOCRV5MobileRecForTextRecognition",
        "last_hidden_state",
        pixels(96, 256),
        backbone_config=part("pp_lcnet_v3", block_configs=_LCNET, conv_symmetric_num=1, out_indices=[5]),
        depth=1,
        head_out_channels=40,
    ),
    "layoutlm": whole("OCR", "LayoutLMForTokenClassification", "logits", words, boxes, num_labels=8),
}
