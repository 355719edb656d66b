from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from vqaflow.config import components
from vqaflow.models import mcan
from vqaflow.models.attention import LengthGroups, create_head_layout
from vqaflow.models.ban import ObjectCounter
from vqaflow.models.batch import RaggedLayout, Sizes, compute_inner_products
from vqaflow.models.guided_attention import MFB
from vqaflow.models.layers import Dropout, NormedLinear
from vqaflow.models.parts import linear
from vqaflow.models.parts.recurrent import GRU, LSTM
from vqaflow.objectives.warm_up import QuestionOnlyBranch

from tests.support import batches


def count_parameters(build_module):
    with torch.device("meta"):
        return sum(weight.numel() for weight in build_module().parameters())


@pytest.mark.parametrize(
    ("name", "settings", "word_count", "answer_count", "expected"),
    [
        ("updn", {}, 19_902, 3129, 24_851_177),
        ("updn", {}, 19_902, 2274, 23_099_282),
        ("ban", {}, 19_902, 3129, 90_618_566 - 136),  # the reference has eight unused counter functions
        ("ban", {"counter": False}, 19_902, 3129, 90_495_406),
        ("mcan", {}, 20_572, 3129, 57_812_491),
        ("mcan", {"hidden": 1024}, 20_572, 3129, 201_722_891),
        ("guided_attention", {}, 19_902, 3129, 59_326_216),
        ("guided_attention", {"mfb_output": 500}, 19_902, 3129, 43_956_216),
        ("guided_attention", {"mfb_output": 500, "encoder": "lstm"}, 19_902, 3129, 45_981_176),
        ("guided_attention", {"fusion": "product", "hidden": 1024}, 19_902, 1000, 20_487_831),
    ],
)
def test_parameter_count_matches_reference(name, settings, word_count, answer_count, expected):
    sizes = Sizes(word_count, answer_count, word_width=300, max_tokens=14, region_width=2048)
    config = components.ComponentConfig(name, settings)
    assert count_parameters(lambda: components.build_component("Model", config, sizes)) == expected


def test_question_only_branch_has_expected_parameter_count():
    assert count_parameters(lambda: QuestionOnlyBranch(Sizes(19_902, 3129, 300, 14, 2048), 1024)) == 20_962_020


@pytest.mark.parametrize("name", batches.MODEL_CONFIGS)
def test_logits_are_independent_of_other_questions_in_batch(name):
    model = batches.create_model(name).eval()
    batched = model(batches.create_batch()).logits
    unbatched = torch.cat([model(batches.create_batch([index])).logits for index in range(6)])
    assert_close(unbatched, batched, atol=1e-5, rtol=1e-4)
    assert_close(model(batches.create_batch([4, 0])).logits, batched[[4, 0]], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", batches.MODEL_CONFIGS)
def test_shared_and_copied_regions_give_equal_logits(name):
    model, batch = batches.create_model(name).eval(), batches.create_batch()
    shared = batch.regions.permute_images(np.array([1, 1, 3, 0, 3, 1]))
    copied = batches.create_batch([1, 1, 3, 0, 3, 1]).regions
    assert_close(model(replace(batch, regions=shared)).logits, model(replace(batch, regions=copied)).logits)


@pytest.mark.parametrize("name", batches.MODEL_CONFIGS)
def test_all_gradients_are_finite_in_bfloat16(name):
    model = batches.create_model(name)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(batches.create_batch())
    output.logits.float().square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
    if output.attention is not None:
        assert_close(batches.create_batch().regions.layout.sum(output.attention), torch.ones(6), atol=0.02, rtol=0)


@pytest.mark.parametrize("rnn_class", [GRU, LSTM])
def test_packed_rnn_matches_native_rnn_on_padded_words(rnn_class):
    layer, layout = rnn_class(5, 7), batches.create_batch().questions.layout
    words = torch.randn(layout.lengths.sum(), 5, requires_grad=True)
    pairs = [
        (layer(words, layout), layout.pack(layer.run_native(layout.pad(words)))),
        (layer.encode_left_padded(words, layout, 14), layer.run_native(layout.pad_left(words, 14))[:, -1]),
        (layer.encode_right_padded(words, layout, 14), layer.run_native(layout.pad_right(words, 14))[:, -1]),
    ]
    for packed, padded in pairs:
        assert_close(packed, padded)
        gradients = [torch.autograd.grad(out.sin().sum(), [words, *layer.parameters()]) for out in (packed, padded)]
        assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_weight_normalisation_gradient_matches_autograd():
    layer, inputs = NormedLinear(5, 3), torch.randn(4, 5)
    layer.gain.data *= 2
    expected = inputs @ (layer.gain * layer.direction / layer.direction.norm()).T + layer.bias
    assert_close(*(torch.autograd.grad(out.sin().sum(), list(layer.parameters())) for out in (layer(inputs), expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_matches_probability_and_preserves_mean(dtype):
    torch.manual_seed(0)
    dropped = Dropout(0.2)(torch.ones(1001, 1001, dtype=dtype))
    assert dropped.unique().tolist() == [0, 1.25]
    assert (dropped == 0).double().mean().item() == pytest.approx(0.2, abs=0.002)
    assert not torch.equal(dropped, Dropout(0.2)(torch.ones_like(dropped)))


def test_object_counter_counts_duplicate_box_once():
    attended_boxes = [[0.0, 0, 0.2, 0.2]] * 2 + [[0.3, 0.3, 0.4, 0.4], [0.5, 0.5, 0.6, 0.6]]
    boxes = torch.tensor(attended_boxes + [[0.8, 0.8, 1, 1]] * 6)
    logits = torch.tensor([30.0] * 4 + [-30.0] * 6)
    assert_close(ObjectCounter()(boxes[None], logits[None, None])[0, 0], torch.eye(11)[3], atol=1e-4, rtol=0)


def test_object_counter_matches_formula_with_random_slopes():
    torch.manual_seed(0)
    counter, logits = ObjectCounter(), torch.randn(10).sort(descending=True).values
    counter.slopes.data[:, 1:] = torch.randn(8, 16)
    lefts = torch.rand(10) / 2
    boxes = torch.stack([lefts, torch.zeros(10), lefts + 0.5, torch.ones(10)], 1)
    increments = counter.slopes.detach().abs().numpy()

    def f(index, x):
        return np.interp(x, np.linspace(0, 1, 17), increments[index].cumsum() / increments[index].sum())

    a, shift = logits.sigmoid().numpy(), (lefts[:, None] - lefts).abs().numpy()
    outer, distance = np.outer(a, a), 1 - (0.5 - shift) / (0.5 + shift)
    adjacency = f(3, outer) * f(4, distance)
    similarity = f(2, 1 - abs(a[:, None] - a)) * f(2, 1 - abs(adjacency[:, :, None] - adjacency[:, None])).prod(0)
    scale = 1 / similarity.sum(1)
    count = np.sqrt((f(0, outer) * f(1, distance) * np.outer(scale, scale)).sum() + (scale * f(0, a**2)).sum())
    confidence = f(7, abs(f(5, a) - 0.5).mean() + abs(f(6, distance) - 0.5).mean())
    expected = confidence * (1 - abs(count - np.arange(11))).clip(0)
    assert counter(boxes[None], logits[None, None])[0, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_object_counter_backward_makes_at_most_100_additions_per_element():
    """A GPU serialises atomic additions to the same element."""
    max_counts = []

    class AdditionCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.overloadpacket.__name__.startswith(("scatter_add", "index_add")):
                destination, dim, index, source = args
                counts = operation(torch.zeros_like(destination), dim, index, torch.ones_like(source))
                max_counts.append(counts.max())
            return operation(*args, **kwargs or {})

    output = ObjectCounter()(torch.rand(32, 12, 4), torch.randn(32, 8, 12))
    with AdditionCounter():
        output.sum().backward()
    assert max(max_counts) <= 100


def compute_derivatives(output, inputs):
    """Return `output`, with a first and a second derivative with respect to `inputs`."""
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return output, first, torch.autograd.grad(first[0].square().sum(), inputs)


@pytest.mark.parametrize("counts", [[10, 40, 13, 27, 10, 19], [5] * 6], ids=["varied", "uniform"])
def test_grouped_attention_matches_per_question_attention(counts):
    query_layout = RaggedLayout(np.array(counts), batches.CPU)
    key_layout = RaggedLayout(np.array([1, 20, 5, 6, 3, 9]), batches.CPU)
    rows = torch.randn(sum(counts), 6, dtype=torch.float64, requires_grad=True)
    memory = torch.randn(key_layout.lengths.sum(), 12, dtype=torch.float64, requires_grad=True)
    groups = LengthGroups(query_layout)
    heads = create_head_layout(groups, 2, rows.dtype)
    memory_heads = create_head_layout(LengthGroups(key_layout, grouped_as=groups), 2, rows.dtype)
    actual = heads.attend(*heads.split(rows, 1), *memory_heads.split(memory, 2), memory_heads, Dropout(0))

    def compute_attention(queries, keys_and_values):
        parts = zip(queries.chunk(2, 1), *(half.chunk(2, 1) for half in keys_and_values.chunk(2, 1)), strict=True)
        return torch.cat([(query @ key.T / 3**0.5).softmax(1) @ value for query, key, value in parts], 1)

    per_question = map(compute_attention, rows.split(counts), memory.split(key_layout.lengths.tolist()), strict=True)
    expected = torch.cat(list(per_question))
    assert_close(compute_derivatives(actual, [rows, memory]), compute_derivatives(expected, [rows, memory]))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("relu", [False, True])
def test_onednn_linear_matches_torch_linear(monkeypatch, relu):
    monkeypatch.setattr(linear, "is_onednn_faster", lambda dtype, has_bias: dtype == torch.float32)
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) / 8).requires_grad_() for shape in ((300, 200), (400, 200), (400,))]
    actual, reference = linear.apply_linear(*inputs, relu), F.linear(*inputs)
    expected = reference * (actual > 0) if relu else reference  # rounding may change the sign of a value near zero
    assert "OneDNN" in actual.grad_fn.name()
    assert_close(actual, reference.relu() if relu else reference)
    assert_close(compute_derivatives(actual, inputs), compute_derivatives(expected, inputs), atol=1e-3, rtol=1e-3)


def test_large_linear_product_follows_autocast():
    inputs = [(torch.randn(shape) / 8).requires_grad_() for shape in ((300, 200), (400, 200), (400,))]
    with torch.autocast("cpu", torch.bfloat16):
        outputs = linear.apply_linear(*inputs), F.linear(*inputs)
    assert_close(*outputs, atol=0.01, rtol=0.02)
    assert_close(*(torch.autograd.grad(output.sum(), inputs) for output in outputs), atol=0.01, rtol=0.02)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)], ids=str)
def test_feed_forward_expansion_matches_linear_relu_dropout(monkeypatch, dtype, tolerance, is_large):
    monkeypatch.setattr(linear, "MIN_ONEDNN_MULTIPLY_COUNT", 0 if is_large else np.inf)
    torch.manual_seed(0)
    expansion = mcan.FeedForwardExpansion(mcan.Settings(hidden=16, dropout=0.3))
    rows = torch.randn(50, 16, requires_grad=True)
    layer, dropout = expansion

    def compute_tensors(forward):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            outputs = forward(rows)
        outputs, first, second = compute_derivatives(outputs.float(), [rows, layer.weight, layer.bias])
        return outputs, *first, *second

    def apply_unfused(inputs):
        return dropout(F.linear(inputs, layer.weight, layer.bias).relu())

    for actual, expected in zip(compute_tensors(expansion), compute_tensors(apply_unfused), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("row_count", [1, 3])
def test_inner_products_pass_first_and_second_gradient_checks(row_count):
    left, right = (torch.randn(2, count, 5, dtype=torch.float64, requires_grad=True) for count in (row_count, 4))
    assert_close(compute_inner_products(left, right), left @ right.mT)
    assert torch.autograd.gradcheck(compute_inner_products, [left, right])
    assert torch.autograd.gradgradcheck(compute_inner_products, [left, right])


def test_training_invalidates_cached_normalised_weight():
    layer, inputs = NormedLinear(5, 3), torch.randn(4, 5)
    with torch.inference_mode():
        before = layer(inputs) - layer.bias
        assert layer.weight is layer.weight
    layer(inputs)
    layer.gain.data *= 2
    with torch.inference_mode():
        assert_close(layer(inputs) - layer.bias, 2 * before)


def test_mfb_matches_explicit_bilinear_form():
    fusion, question, image = MFB(input_width=4, output_width=3, factor_count=5), torch.randn(2, 4), torch.randn(2, 4)
    # With a 1 appended to each input, the biases become part of U and V.
    u, v = (
        torch.cat([part.weight, part.bias[:, None]], 1)[:15].view(3, 5, 5) for part in (fusion.question, fusion.image)
    )
    x, y = (torch.cat([vector, torch.ones(2, 1)], 1) for vector in (question, image))
    explicit = torch.stack([((x @ (u[i].T @ v[i])) * y).sum(1) for i in range(3)], 1)
    assert_close(fusion.pool_factors(question, image)[:, 0], explicit)
    signed_sqrt = explicit.sign() * explicit.abs().sqrt()
    assert_close(fusion(question, image)[:, :3], signed_sqrt / signed_sqrt.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("bfloat16", [False, True])
def test_mfb_gradient_is_finite_at_zero(bfloat16):
    fusion, inputs = MFB(4, 3, 5), torch.tensor([[0.0] * 4, [1e-12] * 4, [1.0] * 4], requires_grad=True)
    fusion.question.bias.data.zero_()
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        fusion(inputs, inputs).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (inputs, *fusion.parameters()))
