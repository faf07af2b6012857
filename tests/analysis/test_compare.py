"""Each task's measures, on outputs that are spoiled in known ways."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from opquant.analysis.calls import Call
from opquant.analysis.compare import Comparison
from opquant.analysis.metrics import sqnr
from opquant.analysis.outline import Outline, OutputSpec
from opquant.analysis.running import fitted, within
from opquant.core.traits import Trait
from tests.helpers import Net, export


def compared(wanted, got, *specs, inputs=(), padding=None, **outline):
    wanted, got = ([each] if isinstance(each, torch.Tensor) else each for each in (wanted, got))
    specs = specs or [OutputSpec(f"output{index}") for index in range(len(wanted))]
    known = Outline(tuple(specs), True, outline.pop("vocabularies", {}), **outline)
    return Comparison.of(known, [Call(inputs, [True] * len(wanted[0]), padding)], [wanted], [got]).outputs()


def figure(output, name):
    return next(each for each in output.figures if each.name == name)


def noisy(values, size):
    return values + size * torch.randn_like(values)


HEAD = OutputSpec("output", Trait.LAYER)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 3), st.integers(0, 99))
def test_sums_over_calls_give_the_figure_of_all_their_values(rows, columns, count, seed):
    wanted, noise = torch.randn(2, count, rows, columns, generator=torch.Generator().manual_seed(seed))
    calls, got = [Call((), [True] * rows)] * count, wanted + noise / 100
    outline = Outline((OutputSpec("output"),), True, {})
    (output,) = Comparison.of(outline, calls, wanted[:, None], got[:, None]).outputs()
    assert output.sqnr == pytest.approx(sqnr(wanted, got), abs=1e-3)
    assert output.part_sqnr <= output.sqnr and all(each.low <= each.value <= each.high for each in output.figures)


def test_logits_get_agreement_and_kl():
    wanted = torch.randn(64, 100) + 8 * functional.one_hot(torch.randint(100, (64,)), 100)
    got = noisy(wanted, 3)
    (output,) = compared(wanted, got, HEAD)
    kl = functional.kl_div(got.log_softmax(1), wanted.log_softmax(1), log_target=True, reduction="batchmean")
    assert (output.task, output.standing) == ("logits", "poor")
    assert figure(output, "KL").value == pytest.approx(float(kl), rel=1e-4)
    assert figure(output, "agreement").value == (got.argmax(1) == wanted.argmax(1)).double().mean()
    assert compared(wanted, noisy(wanted, 0.02) + 50, HEAD)[0].standing == "sound"


def test_a_language_model_also_gets_the_perplexity_ratio_without_its_padding():
    ids, wanted = torch.randint(50, (4, 40)), torch.randn(4, 40, 50) * 2
    got, padding = noisy(wanted, 0.5), (torch.arange(40) >= 30).expand(4, 40)
    got[:, 30:] = 0
    (output,) = compared(wanted, got, HEAD, inputs=[ids], padding=padding, vocabularies={50: 0}, token_input=0)
    ours, theirs = (functional.cross_entropy(each[:, :29].mT, ids[:, 1:30]) for each in (got, wanted))
    assert figure(output, "perplexity ratio").value == pytest.approx(float((ours - theirs).exp()), rel=1e-4)


@pytest.mark.parametrize(("noise", "standing"), [(1e-3, "sound"), (1.0, "poor")])
def test_embeddings_that_share_an_offset_are_judged_by_their_neighbours(noise, standing):
    plain = torch.randn(64, 32) + 100
    (output,) = compared(functional.normalize(plain), functional.normalize(noisy(plain, noise)))
    assert (output.task, output.standing) == ("embeddings", standing)
    assert figure(output, "cosine").value > 0.999 and figure(output, "neighbours kept").standing == standing


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.uint8, torch.float32])
def test_a_mask_that_loses_a_small_class_is_poor(dtype):
    wanted = torch.zeros(8, 32, 32, dtype=dtype)
    wanted[:, 4:6, 4:7] = 1
    (lost,), (kept,) = compared(wanted, torch.zeros_like(wanted)), compared(wanted, wanted.clone())
    assert (lost.standing, kept.standing) == ("poor", "sound")
    assert figure(lost, "agreement").value > 0.99 and figure(lost, "overlap").part == "in class 1"


def test_a_small_foreground_among_probabilities_counts():
    wanted = torch.rand(8, 2, 64, 64) * torch.tensor([1, 1e-3]).view(2, 1, 1)
    got = wanted.clone()
    wanted[:, 1, :3, :4] = 0.9
    assert compared(wanted, got, OutputSpec("output", axis=1))[0].poor


def test_a_flag_that_never_fires_any_more_is_seen_among_others_and_when_rare():
    wanted = torch.rand(64, 16) > 0.7
    (output,) = compared(wanted, wanted.index_fill(1, torch.tensor(5), False))
    assert output.poor and "in column 5" in output.level
    rare, spec = torch.arange(16) == 3, OutputSpec("output", is_decision=True)
    never = torch.zeros_like(rare)
    assert [compared(*pair, spec)[0].standing for pair in ((rare, never), (never, never), (rare, rare))] == [
        "unverified",
        "unverified",
        "sound",
    ]


@pytest.mark.parametrize("is_joined", [False, True])
def test_labels_move_with_their_boxes(is_joined):
    boxes, logits = detections()
    scores, labels = logits.softmax(-1)[..., :-1].max(-1)

    def returned(order, labels):
        parts = [boxes[:, order] * 640, scores[:, order], labels[:, order]]
        return [torch.cat([parts[0], torch.stack(parts[1:], -1)], -1)] if is_joined else parts

    wanted, order = returned(torch.arange(50), labels), torch.randperm(50)
    assert {each.standing for each in compared(wanted, returned(order, labels))} == {"sound"}
    assert {each.standing for each in compared(wanted, returned(order, labels + 1))} == {"poor"}


def test_the_graph_tells_the_axis_of_classes_and_counts_from_labels():
    def body(s, x):
        y = s.conv(x)
        return y.softmax(1), y.log_softmax(1).permute(0, 2, 3, 1), y.sigmoid(), (y > 0).sum(1), y.argmax(1)

    specs = Outline.of(export(Net(body, conv=nn.Conv2d(2, 3, 1)), (torch.randn(2, 2, 5, 7),))).outputs
    assert [spec.axis for spec in specs[:3]] == [1, -1, 1]
    assert [spec.is_amount for spec in specs[3:]] == [True, False]


def test_an_output_without_values_is_exact():
    assert compared(torch.zeros(8, 0), torch.zeros(8, 0))[0].standing == "sound"


def test_one_region_that_flips_in_one_sample_is_no_alarm():
    wanted = torch.zeros(16, 32, 32, dtype=torch.long)
    wanted[0, :8, :8] = 7
    assert compared(wanted, torch.zeros_like(wanted))[0].standing == "unverified"


@pytest.mark.parametrize("columns", [2, 8, 200])
def test_one_column_that_became_constant_is_poor(columns):
    wanted = torch.randn(8, columns) + torch.linspace(100, 200, columns)
    got = noisy(wanted, 0.01)
    assert compared(wanted, got, HEAD)[0].standing == "sound"
    got[:, 1] = wanted[:, 1].mean()
    (output,) = compared(wanted, got, HEAD)
    assert (output.standing, output.part) == ("poor", "in column 1") and output.sqnr > 40


def test_the_worst_of_many_columns_on_few_samples_is_no_alarm():
    for _ in range(20):
        wanted = torch.randn(8, 1000)
        assert compared(wanted, noisy(wanted, 0.05), HEAD)[0].standing == "sound"


def detections():
    boxes = torch.cat([torch.rand(8, 50, 2), torch.rand(8, 50, 2) * 0.1 + 0.05], -1)
    logits = torch.randn(8, 50, 6)
    logits[:, 3:, -1] += 10
    logits[:, :3, 2] += 10
    return boxes, logits


def test_detections_are_found_again_in_any_order_and_other_boxes_do_not_count():
    boxes, logits = detections()
    moved, order = boxes.clone(), torch.randperm(50)
    moved[:, 3:] = torch.rand(8, 47, 4)
    found = compared([boxes, logits], [moved[:, order], logits[:, order]])
    assert [(each.task, each.standing) for each in found] == [("detections", "sound")] * 2
    moved[:, :2, :2] += 0.2
    output, _ = compared([boxes, logits], [moved, logits])
    assert output.poor and figure(output, "detections found again").value == pytest.approx(1 / 3, abs=0.05)


def test_boxes_joined_to_scores_that_vanish_are_poor():
    boxes, logits = detections()
    wanted = torch.cat([boxes * 640, logits.softmax(-1)[..., :-1]], -1).mT
    (output,) = compared(wanted, (wanted / 2.5).round() * 2.5)
    assert (output.task, output.standing) == ("detections", "poor")


def test_four_numbers_per_sample_are_no_boxes():
    wanted = [torch.rand(32, 4), torch.rand(32, 3)]
    assert {each.task for each in compared(wanted, wanted)} == {"values"}


def test_a_selection_is_judged_by_what_it_holds_and_not_by_places():
    outline, scores = Outline((OutputSpec("output", is_selection=True),), False, {}), torch.randn(8, 2000)

    def standing(select):
        wanted, got = ([[select(row)] for row in each] for each in (scores, noisy(scores, 0.01)))
        return Comparison.of(outline, [Call((), [True])] * 8, wanted, got).outputs()[0].standing

    assert standing(lambda row: row[row > 0.3]) == standing(lambda row: (row > 0.3).nonzero()) == "sound"
    assert standing(lambda row: (row.abs() < 0.003).nonzero()) == "poor"


def test_a_fill_that_calibration_has_clipped_is_left_out():
    wanted = torch.randn(16, 12).index_fill(1, torch.tensor([3, 4]), -1e4)
    assert compared(wanted, noisy(wanted, 0.01).clamp_min(-20))[0].standing == "sound"


def test_nan_is_poor_in_the_quantized_model_and_no_evidence_in_the_float_one():
    wanted = torch.randn(16, 4)
    assert compared(wanted, wanted.index_fill(0, torch.tensor(0), torch.nan))[0].standing == "poor"
    assert compared(wanted * torch.nan, wanted)[0].standing == "unverified"


def test_a_mean_over_the_unmasked_tokens_of_a_norm_is_an_embedding():
    def body(s, x, mask):
        weights = mask.unsqueeze(-1).expand_as(x).float()
        return (s.norm(x) * weights).sum(1) / weights.sum(1).clamp(min=1e-9), s.norm(x) * x

    graph = export(Net(body, norm=nn.LayerNorm(8)), (torch.randn(2, 5, 8), torch.ones(2, 5)))
    assert [bool(spec.source & Trait.NORM) for spec in Outline.of(graph).outputs] == [True, False]


@given(st.integers(1, 20), st.integers(1, 7))
def test_a_batch_that_is_fitted_to_a_program_counts_each_row_once(rows, size):
    call = Call([torch.arange(rows)[:, None], "a constant"], [True] * rows)
    parts = fitted(call, [[range(size, size + 1), range(1, 2)], None], is_batched=True)
    assert {len(part.inputs[0]) for part in parts} == {size}
    assert torch.cat([part.inputs[0][torch.tensor(part.counted), 0] for part in parts]).tolist() == list(range(rows))


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("seconds", [0, 10, 1000])
def test_calls_end_at_the_time_limit(monkeypatch, has_state, seconds):
    clock = [0]

    def run(calls):
        clock[0] += len(calls)
        return [[torch.zeros(1)] for _ in calls]

    monkeypatch.setattr("opquant.analysis.running.time.monotonic", lambda: clock[0])
    done = list(within(seconds, run, [Call((), [True])] * 50, has_state))
    assert clock[0] <= max(seconds, 1) and len(done) >= min(max(seconds - 1, 1), 50)
