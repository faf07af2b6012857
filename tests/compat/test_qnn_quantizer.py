import inspect

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import opquant
from opquant import compat
from opquant.compat import ModuleQConfig, QnnQuantizer, QuantDtype
from opquant.targets.htp import toolchain
from tests.helpers import TARGET, aten, batches, decibels, export, fn, incoming, lowered_whole, nodes, only, seq, stock

with toolchain.activated():
    from executorch.backends.qualcomm.quantizer import custom_annotation, quant_recipe
    from executorch.backends.qualcomm.quantizer import quantizer as upstream
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset, QnnExecuTorchBackendType

SHAPE = (2, 32, 2, 2)


def model():
    return seq(nn.Conv2d(32, 16, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 32), nn.Linear(32, 4))


def formats(quantizer):
    converted = stock(model(), batches(SHAPE), quantizer)
    layers = [node for node in converted.graph.nodes if node.target in (aten.conv2d.default, aten.linear.default)]
    return {
        layer.name: incoming(layer, 1) and f"{incoming(layer).format}, {incoming(layer, 1).format}" for layer in layers
    }


def test_public_surface_has_the_same_signatures():
    def parameters(function):
        return [(each.name, each.default is each.empty) for each in inspect.signature(function).parameters.values()]

    for name, member in vars(upstream.QnnQuantizer).items():
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            assert parameters(getattr(QnnQuantizer, name)) == parameters(member), name
    for name in ("ModuleQConfig", "get_submodule_name_predicate", "get_submodule_type_predicate"):
        assert parameters(getattr(compat, name)) == parameters(getattr(upstream, name))
    assert {each.name: each.value for each in QuantDtype} == {each.name: each.value for each in upstream.QuantDtype}


def test_defaults_and_per_channel_switches():
    quantizer = QnnQuantizer()
    assert set(formats(quantizer).values()) == {"uint8, int8"}
    quantizer.set_default_quant_config(upstream.QuantDtype.use_16a4w, is_conv_per_channel=True)
    assert list(formats(quantizer).values()) == ["uint16, int4 per channel", "uint16, int4", "uint16, int4"]


def test_observer_and_symmetry():
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_8a8w, act_observer=MinMaxObserver, act_symmetric=True)
    encoding = incoming(only(stock(fn(torch.sin), [(torch.tensor([0.0, 12.7]),)], quantizer), aten.sin.default))
    assert (float(encoding.scale), encoding.zero_point) == (pytest.approx(0.1), 128)


def test_submodule_configs_and_discards():
    quantizer = QnnQuantizer()
    quantizer.set_submodule_qconfig_list(
        [
            (compat.get_submodule_name_predicate("4"), upstream.ModuleQConfig(upstream.QuantDtype.use_16a16w)),
            (
                compat.get_submodule_type_predicate("Linear"),
                ModuleQConfig(QuantDtype.use_8a4w, is_linear_per_channel=True),
            ),
        ]
    )
    quantizer.add_discard_ops([aten.conv2d.default])
    assert formats(quantizer) == {"conv2d": None, "linear": "uint8, int4 per channel", "linear_1": "uint16, int16"}
    quantizer.add_discard_nodes(["linear"])
    assert formats(quantizer)["linear"] is None


def test_block_map_keeps_node_names_and_reports_strangers():
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_16a4w_block)
    quantizer.set_block_size_map({"conv2d": (1, 16, 1, 1), "linear": (1, 64), "linear_9": (1, 32)})
    with pytest.warns(opquant.QuantizationWarning, match="'linear_9', which matches nothing"):
        found = formats(quantizer)
    assert list(found.items()) == [
        ("conv2d", "uint16, int4 in blocks of 16"),
        ("linear", "uint16, int4 in blocks of 64"),
        ("linear_1", "uint16, int4"),
    ]


def test_linear_as_conv():
    quantizer, data, network = QnnQuantizer(), batches(SHAPE), model()
    quantizer.set_convert_linear_to_conv2d(True)
    converted = stock(network, data, quantizer)
    assert [node.name for node in nodes(converted, aten.conv2d.default)] == ["conv2d", "linear", "linear_1"]
    assert decibels(network, converted, data[0]) > 30


def test_several_socs_take_the_oldest_and_strict_raises():
    socs = [QcomChipset.SM8750, QcomChipset.SM8450]
    strict, lenient = (QnnQuantizer(QnnExecuTorchBackendType.kHtpBackend, socs, each) for each in (True, False))
    for quantizer in (strict, lenient):
        quantizer.set_default_quant_config(QuantDtype.use_16a16w)
    assert set(formats(lenient).values()) == {"uint16, int8"}
    with pytest.raises(ValueError, match="v73"):
        formats(strict)
    with pytest.raises(ValueError, match="kHtpBackend"):
        QnnQuantizer(QnnExecuTorchBackendType.kGpuBackend)


def test_recipe():
    granularity = quant_recipe.QuantGranularity
    recipe = quant_recipe.QuantRecipe(QuantDtype.use_16a8w, False, MinMaxObserver, granularity.PER_TENSOR)
    recipe.add_node_target({aten.conv2d.default}, QuantDtype.use_8a4w, False, MinMaxObserver, granularity.PER_CHANNEL)
    blocks = {"extra_kwargs": {"block_size": (1, 32)}}
    recipe.add_regex({"^3$"}, QuantDtype.use_16a4w_block, False, MinMaxObserver, granularity.PER_BLOCK, **blocks)
    quantizer = QnnQuantizer()
    quantizer.set_recipe(recipe)
    assert list(formats(quantizer).values()) == [
        "uint8, int4 per channel",
        "uint16, int4 in blocks of 32",
        "uint16, int8",
    ]


def test_is_qat_rounds_in_training():
    quantizer, network, (x,) = QnnQuantizer(), model(), batches(SHAPE)[0]
    quantizer.set_default_quant_config(QuantDtype.use_8a4w, is_qat=True)
    prepared = prepare_qat_pt2e(export(network, (x,)), quantizer)
    prepared(x)
    seen = prepared(x)
    assert decibels(network, lambda _: seen, (x,)) < 35 < decibels(convert_pt2e(prepared), lambda _: seen, (x,))


def test_callback_that_executorch_ships():
    network, data = fn(lambda a, b: (a.sin() @ b.cos()).relu() * 2), batches((2, 8, 16), (2, 16, 8))
    quantizer = QnnQuantizer(soc_model=QcomChipset.SM8650)
    quantizer.set_default_quant_config(QuantDtype.use_16a8w)
    quantizer.add_custom_quant_annotations([custom_annotation.custom_annotate_matmul_16a8w])
    converted = stock(network, data, quantizer)
    assert [incoming(only(converted, aten.matmul.default), index).format.bits for index in (0, 1)] == [16, 8]
    assert opquant.validate(converted, TARGET) == []
    assert decibels(network, lowered_whole(converted, data[0]).run, data[0]) > 30


def test_callback_that_edits_an_annotation_in_place():
    def unquantized_result(graph):
        nodes(graph, aten.linear.default)[-1].meta["quantization_annotation"].output_qspec = None

    quantizer, network, data = QnnQuantizer(), model(), batches(SHAPE)
    quantizer.add_custom_quant_annotations([unquantized_result])
    converted = stock(network, data, quantizer)
    assert converted.graph.output_node().all_input_nodes[0].target is aten.linear.default
    assert decibels(network, converted, data[0]) > 30


def test_per_channel_embedding_is_reported_as_ignored():
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_8a8w, is_embedding_per_channel=True)
    stock(seq(nn.Embedding(9, 4)), [(torch.arange(9),)], quantizer)
    assert [(found.module, found.kind) for found in quantizer.diagnostics] == [("0", "changed")]
