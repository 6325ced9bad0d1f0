"""Kernels that users write."""

import re

import numpy as np
import pytest

import skiff
from built_library import needs_plain_build
from harness import ROOT, usable_devices
from skiff import ops
from test_gpu_apis import software_device

pytestmark = needs_plain_build
X = np.float32(np.random.default_rng(0).uniform(-2, 2, (5, 300)))


@pytest.fixture(scope="module", params=[*usable_devices(), "interpreter", "software vulkan", "software opencl"])
def run(request):
    name = request.param.removeprefix("software ")
    with skiff.Device(name if name == request.param else software_device(name)) as device:
        yield lambda *arguments, **options: device.evaluate(ops.custom(*arguments, **options))[0].numpy()


def test_a_softmax_of_rows(run):
    source = """(x) -> y {
        var most = -1e30;  // of this lane's
        for i in lane..size(x, -1) step group_size { most = max(most, x[group, i]); }
        let top = group_max(most);
        var sum = 0.0;
        for i in lane..size(x, 1) step group_size { y[group, i] = exp(x[group, i] - top); sum += y[group, i]; }
        let total = group_sum(sum);
        for i in lane..size(x, 1) step group_size { y[group * size(x, 1) + i] *= 1 / total; }
    }"""
    expected = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    np.testing.assert_allclose(run(source, [X], X.shape, groups=5, group_size=64), expected, rtol=1e-5)


def test_shared_memory_and_integer_inputs(run):
    source = """(x, shifts) -> y {
        shared row[group_size];
        row[lane] = x[group, lane];
        barrier;
        y[index] = row[(lane + shifts[group]) % group_size];
    }"""
    expected = [np.roll(X[row, :128], -3 * row) for row in range(5)]
    assert np.array_equal(run(source, [X, np.arange(5, dtype=np.int32) * 3], [5, 128]), expected)


def test_arithmetic(run):
    formulas = {
        "-7 / 2 + -7 % 4 * 10": -33,
        "7 / 2.0 - 1 - 1": 1.5,
        "1 << 2 + 1 | 6 & 3 ^ 1": 11,
        "-n >> 1": -2,
        "int(-2.7) + round(2.5) + abs(-n) + float(n) / 2": 5.5,
        "choose(n > 2 && !(n >= 4) || n != n, min(n, 2.5), 0)": 2.5,
        "choose(n & 1 == 1 && n <= 3, max(n, -4), 0)": 3,
        "sqrt(4) + log(exp(1)) + tanh(0) + sin(0) + cos(0) + sigmoid(0) + 2.5e-1": 4.75,
        "sum": -2 + 0 + 2,
        "sum2": -6,
    }
    branches = " else ".join(f"if index == {i} {{ y[{i}] = {formula}; }}" for i, formula in enumerate(formulas))
    source = f"""() -> y {{
        let n = 3; var sum = 0; var sum2 = 0;
        for i in -2..n step 2 {{ sum += i; }}
        for i in n..0 {{ sum += 1; }}
        for i in 1..n + 1 {{ sum2 -= i; }}
        {branches}
    }}"""
    np.testing.assert_allclose(run(source, [], [len(formulas)]), list(formulas.values()), rtol=1e-6)


def test_the_manuals_example(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/custom-ops.md").read_text(), re.S)[1])
    assert capsys.readouterr().out == "[20. 20. 20.]\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[0] = z;", "line 2: 'z' is not defined"),
        ("x[0] = 1;", "'x' cannot be changed"),
        ("y[0.5] = 1;", "an int is needed, not a float"),
        ("var n = 0; n += 0.5;", "an int is needed, not a float"),
        ("if 1 { }", "a condition is needed, not an int"),
        ("if lane == 0 { let a = 1; } y[0] = a;", "'a' is not defined"),
        ("let lane = 1;", "'lane' is defined twice"),
        ("y[0] = x[0, 1, 2];", "one for each of its 2 axes"),
        ("y[0] = size(x, 2);", "'x' has 2 axes"),
        ("y[0] = pow(1, 2);", "no function 'pow'"),
        ("y[0] = min(1);", "min takes 2, not 1 arguments"),
        ("y[0] = 3000000000;", "too large for an int"),
        ("y[0] = 1.2.3;", "'1.2.3' is not a float"),
        ("y[0] = 1", "line 3: expected ';', not '}'"),
        ("for i in 0..2 step lane { }", "without arithmetic"),
        ("shared a[4096]; shared b[1];", "16400 bytes of shared memory"),
        ("y[0] = " + "(" * 20000, "nested more than 64 deep"),
        ("} {", "expected the end"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(body, message):
    with pytest.raises(skiff.Error, match=re.escape(message)):
        ops.custom(f"(x) -> y {{\n{body}\n}}", [X], [1])


@pytest.mark.parametrize(
    ("body", "message"),
    [("y[index] = 1;", "out of bounds"), ("y[0] = lane;", "race"), ("if lane == 0 { barrier; }", "barrier")],
)
def test_the_cpu_finds_faults(body, message):
    with skiff.Device("cpu") as device, pytest.raises(skiff.Error, match=message):
        device.evaluate(ops.custom(f"() -> y {{ {body} }}", [], [100]))
