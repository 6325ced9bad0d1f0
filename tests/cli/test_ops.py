"""Every op against NumPy, and every gradient against finite differences of NumPy's formula."""

import re
import zlib

import gguf
import numpy as np
import pytest

import op_formulas as formulas
import skiff
from built_library import needs_plain_build
from harness import ROOT, usable_devices
from op_cases import CASES
from skiff import ops

pytestmark = needs_plain_build
NAMES = {
    name for name, value in vars(ops).items() if getattr(value, "__module__", "") == ops.__name__ and name[0] != "_"
}


# The interpreter runs the kernels that every GPU gets.
@pytest.fixture(scope="module", params=[*usable_devices(), "interpreter"])
def evaluator(request):
    with skiff.Device(request.param) as opened:
        yield opened


def listed(results):
    return results if isinstance(results, list) else [results]


def inputs_of(case):
    random = np.random.default_rng(zlib.crc32(case.name.encode()))
    return random, [np.float32(random.uniform(-2, 2, shape)).astype(float) for shape in case.shapes]


def assert_close(actual, expected, tolerance):
    assert actual.shape == np.shape(expected)
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values(case, evaluator):
    _, inputs = inputs_of(case)
    results = evaluator.evaluate(*listed(case.program(*map(skiff.tensor, inputs))))
    for result, expected in zip(results, listed(case.formula(*inputs)), strict=True):
        assert (result.type == "i32") == np.issubdtype(np.asarray(expected).dtype, np.integer)
        assert_close(result.numpy(), np.float64(expected), 1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if case.has_gradient], ids=lambda case: case.name)
def test_gradients(case, evaluator):
    random, inputs = inputs_of(case)
    tensors = [*map(skiff.tensor, inputs)]
    results = listed(case.program(*tensors))
    weights = [random.standard_normal(result.shape) * (result.type == "f32") for result in results]
    total = sum(ops.sum(result * weight) for result, weight in zip(results, weights, strict=True))

    def moved(index, place, step):
        changed = [np.array(values) for values in inputs]
        changed[index][place] += step
        return sum(
            np.sum(result * weight) for result, weight in zip(listed(case.formula(*changed)), weights, strict=True)
        )

    for index, gradient in enumerate(evaluator.evaluate(*skiff.gradients(total, tensors))):
        every = list(np.ndindex(inputs[index].shape))
        places = [every[i] for i in random.permutation(len(every))[:24]]
        slopes = np.array([(moved(index, place, 1e-6) - moved(index, place, -1e-6)) / 2e-6 for place in places])
        assert gradient.shape == inputs[index].shape
        assert_close(np.array([gradient.numpy()[place] for place in places]), slopes, 1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_convolution_with_f16_filters(seed, evaluator):
    """Small whole numbers make every sum exact. One pixel is infinite, and may spoil only its own windows."""
    random = np.random.default_rng(seed)
    taps, stride, dilation, padding = (random.integers(*bounds, 2) for bounds in ((1, 4), (1, 4), (1, 3), (0, 3)))
    options = {"stride": stride.tolist(), "dilation": dilation.tolist(), "padding": padding.tolist()}
    channels, filters, images = random.integers((16, 32, 1), (40, 80, 4))
    x = np.float64(random.integers(-8, 9, (images, channels, *random.integers(5, (9, 40)))))
    weight = np.float64(random.integers(1, 5, (filters, channels, *taps)))
    x[0, 0, 0, 0] = np.inf
    (result,) = evaluator.evaluate(ops.conv(np.float32(x), skiff.tensor(np.float16(weight)), **options))
    expected = formulas.conv(x, weight, **options)
    finite = np.isfinite(expected)
    assert (np.isfinite(result.numpy()) == finite).all()
    assert (result.numpy()[finite] == expected[finite]).all()


def test_every_op_has_a_case_a_wrapper_and_a_row():
    sources = "".join(path.read_text() for path in (ROOT / "src/tensor/ops").glob("*.cpp"))
    assert set(re.findall(r'\{"(\w+)", \d', sources)) == NAMES
    assert {"custom", *(case.name.split("/")[0] for case in CASES)} >= NAMES
    header = (ROOT / "include/skiff/ops.hpp").read_text()
    assert {
        *re.findall(r'apply_op<\d>\(\s*"(\w+)"', header),
        *re.findall(r"^SKIFF_\w+\((\w+)\)", header, re.M),
    } == NAMES
    assert set(re.findall(r"`(\w+)", (ROOT / "docs/ops.md").read_text().split("## From ggml")[0])) >= NAMES


def test_special_values(evaluator):
    def values(result):
        return evaluator.evaluate(result)[0].numpy().tolist()

    nan, inf = np.nan, np.inf
    assert values(ops.round([0.5, -2.5, 0.49999997, inf])) == [1, -3, 0, inf]
    assert values(ops.expm1(1e-10)) == pytest.approx(1e-10, rel=1e-6, abs=0)
    assert np.isnan([values(ops.relu(nan)), values(ops.clamp(nan, 0, 1))]).all()
    assert values(ops.softmax([[-inf, -inf], [1e30, -inf]])) == [[0, 0], [1, 0]]
    assert values(ops.cross_entropy([[200.0, -inf, 200.0]], [[1.0, 0, 0]])) == pytest.approx([np.log(2)])
    assert values(ops.argsort([nan, inf, -0.0, 0, -1])) == [4, 2, 3, 1, 0]
    assert values(ops.pad([inf], 1, 1)) == [0, inf, 0]
    x = skiff.tensor([0.0, -1.0])
    assert values(skiff.gradients(ops.gelu(x), [x])[0])[0] == pytest.approx(0.5)
    assert values(skiff.gradients(ops.where(x < 0, 1, ops.detach(x) * x + x), [x])[0]) == [1, 0]


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q5_1", "bf16"])
def test_quantized_rows(name, evaluator, tmp_path):
    def rounded(x):
        return gguf.dequantize(gguf.quantize(x, kind), kind)

    kind, random = gguf.GGMLQuantizationType[name.upper()], np.random.default_rng(1)
    table, rows, x = (np.float32(random.standard_normal(shape)) for shape in [(70, 96), (2, 96), (5, 96)])
    stored = evaluator.evaluate(ops.set_rows(ops.cast(table, name), [69, 3], rows))[0]
    table[[69, 3]] = rows
    skiff.save(tmp_path / "a.gguf", {"table": stored})
    (written,) = gguf.GGUFReader(tmp_path / "a.gguf").tensors
    expected = gguf.dequantize(written.data, written.tensor_type)
    assert written.tensor_type == kind
    assert np.linalg.norm(expected - table) <= 1.001 * np.linalg.norm(rounded(table) - table)

    # From a file it gets the device's layout. The product rounds x to eight bits.
    weight, x = skiff.TensorFile(tmp_path / "a.gguf")["table"], skiff.tensor(x)
    product = ops.linear(x, weight)
    taken, product, slope = evaluator.evaluate(ops.take(weight, [69, 0]), product, *skiff.gradients(product, [x]))
    assert np.allclose(taken.numpy(), expected[[69, 0]], rtol=0, atol=1e-6)
    assert_close(product.numpy(), x.numpy() @ expected.T, 1e-2)
    assert_close(slope.numpy(), np.tile(expected.sum(0), (5, 1)), 1e-5)
