"""Tensors from Python: their errors, their memory and their files."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import skiff
from built_library import needs_plain_build
from skiff import ops

pytestmark = needs_plain_build


def ones(*shape):
    return skiff.tensor(np.ones(shape))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ones(2, 3) + ones(4), "add of f32[2, 3], f32[4]: the shapes do not broadcast"),
        (lambda: ones(2, 3) @ ones(2, 3), "matmul of f32[2, 3], f32[2, 3]: it needs matrices of [M, K] and [K, N]"),
        (lambda: ops.reshape(ones(6), (4, -1)), "reshape of f32[6]: it cannot be seen as [4, -1]"),
        (lambda: ops.sum(ones(2), 1), "sum of f32[2]: there is no axis 1"),
        (lambda: ops.sum(1.0, 0), "there is no axis 0"),
        (lambda: ops.softmax(1.0), "needs at least 1 axis"),
        (lambda: ops.permute(ones(2, 2), (0, 0)), "axis 0 is named twice"),
        (lambda: ops.concat([ones(2, 3), ones(2, 4)]), "they differ on another axis than 0"),
        (lambda: ops.concat([ones(2, 3)] * 9 + [ones(2, 4)]), "f32[2, 3] and 2 more: they differ"),
        (lambda: ops.conv(ones(1, 2, 4), ones(5, 3, 4)), "conv of f32[1, 2, 4], f32[5, 3, 4]: the weight is not"),
        (lambda: ops.conv(ones(1, 2, 4), ones(5, 2, 3), dilation=2), "a window of 5 reaches past an axis of 4"),
        (lambda: ops.conv(ones(1, 2, 4), ones(5, 2, 3), stride=(1, 1)), "stride has 2 values, not 1"),
        (lambda: ops.conv(ones(1, 2, 4), ones(5, 2, 3), stride=0.5), "stride has 0.5, not a whole number"),
        (lambda: ops.pad(ones(2, 2, 2), [2**31 - 1] * 3, 0), "too large"),
        (lambda: ops.pad(ones(2), 1, 1, "mirror"), "mode is 'mirror', none of zeros, reflect"),
        (lambda: ops.strided(ones(6), (2, 3), (4, 1)), "is not within"),
        (lambda: ops.cast(ones(33), "q8_0"), "not whole blocks of 32"),
        (lambda: ops.cast(ones(256), "q4_K"), "it cannot round to q4_K"),
        (lambda: ops.attention(ones(2, 3, 8), ones(2, 2, 8), ones(2, 2, 8)), "do not fit"),
        (lambda: ops.custom("(x) -> y { }", [None], [1]), "custom: input 0 is missing"),
        (lambda: ops.exp(ones(0)), "has an empty axis"),
        (lambda: skiff.tensor([2**31]), "does not fit in i32"),
        (lambda: skiff.gradients(ones(2) * 2, [ones(2)]), "not computed from tensor 0"),
        (lambda: ops.cast(ones(32), "q8_0").numpy(), "NumPy has no q8_0"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    with pytest.raises(skiff.ArgumentError) as raised:
        mistake()
    assert message in str(raised.value)


def custom_gradient():
    x = ones(1)
    return skiff.gradients(ops.custom("(x) -> y { if index == 0 { y[0] = x[0]; } }", [x], [1]), [x])[0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.take(ones(3, 2), [0, 3]), "take of f32[3, 2], i32[2]: an index is not a whole number from 0 to 2"),
        (lambda: ops.take_along(ones(3), [-1]), "an index is not a whole number"),
        (lambda: ops.cross_entropy(ones(1, 3), [0.5]), "an index is not a whole number"),
        (lambda: ops.set_rows(ones(3, 2), [1, 1], ones(2, 2)), "an index is given twice"),
        (lambda: skiff.tensor([2**24 + 1]) + 1, "too large to be exact"),
        (custom_gradient, "custom has no gradient"),
    ],
)
def test_a_mistake_in_the_values_fails_the_evaluation(mistake, message, device):
    with pytest.raises(skiff.ComputeError) as raised:
        skiff.Device(device).evaluate(mistake())
    assert message in str(raised.value)


@pytest.mark.parametrize("name", ["cpu", "interpreter"])
def test_a_tensor_of_terabytes_fails_the_evaluation(name):
    x = ops.arange(2**20)
    with pytest.raises(skiff.ComputeError, match=f"a tensor of {2**40} elements does not fit"):
        skiff.Device(name).evaluate(ops.sum(ops.outer(x, x)))


def test_one_plan_serves_other_values(device):
    evaluator, x = skiff.Device(device), ones(3)
    for step in range(1, 6):
        x, same, unchanged = evaluator.evaluate(*[x * step] * 2, ops.reshape(x, 3))
        assert x.numpy().tolist() == same.numpy().tolist() == (unchanged.numpy() * step).tolist()
    assert x.numpy().tolist() == [120] * 3


def test_a_tensor_has_a_gradient_of_its_own():
    x = ones(3)
    alias = ops.reshape(x, 3)
    by_x, by_alias = skiff.gradients(x * 2 + alias * 5, [x, alias])
    assert (by_x.numpy()[0], by_alias.numpy()[0]) == (7, 5)


def test_a_gradient_has_a_gradient():
    x = skiff.tensor(2.0)
    (slope,) = skiff.gradients(x * x * x, [x])
    assert (slope.item(), skiff.gradients(slope, [x])[0].item()) == (12, 12)


def test_a_scans_gradient_has_a_gradient():
    x = skiff.tensor([[[3.0]]])
    (slope,) = skiff.gradients(ops.linear_attention(x, x, x, x, x)[0], [x])  # of 2 x^3
    assert (slope.item(), skiff.gradients(slope, [x])[0].item()) == (54, 36)


def test_a_long_chain_is_freed():
    x = one = skiff.tensor(1.0)
    for _ in range(50_000):
        x = ops.add(x, one)
    assert x.shape == ()
    del x


def test_devices_and_threads_share_tensors():
    devices = [skiff.Device("cpu", threads=1), skiff.Device("interpreter")]
    made = [device.evaluate(ones(4) * 3)[0] for device in devices]
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda i: devices[i % 2].evaluate(ops.sum(made[0] * made[1]) + i)[0].item(), range(40))
    assert list(sums) == [36 + i for i in range(40)]
    for device in devices:
        device.close()
    assert made[0].numpy().tolist() == [3] * 4


def test_values_are_copied_in_and_shared_out():
    source = np.arange(6).reshape(2, 3).T
    x = skiff.tensor(source)
    source[:] = 0
    result = x[1:] * 2
    assert (x.type, x[0].type, result.type) == ("i32", "i32", "f32")
    assert np.from_dlpack(result).tolist() == [[2, 8], [4, 10]]
    assert np.from_dlpack(result).ctypes.data == np.asarray(result).ctypes.data
    assert isinstance(np.ones(2) + x, skiff.Tensor)


def test_equality_is_by_element():
    x = skiff.tensor([0.0, 1.0, np.nan])
    assert ops.where(x == 0, 5, 7).numpy().tolist() == [5, 7, 7]
    assert (np.ones(3) != x).numpy().tolist() == [1, 0, 1]
    assert {x: "kept"}[x] == "kept" and x not in [None]


def test_safetensors(tmp_path):
    arrays = {"F16": np.float16([[1.5, 2]]), "I64": np.int64(7), "BOOL": np.array([True])}
    header, data = {}, b""
    for kind, array in arrays.items():
        header[kind] = {"dtype": kind, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    for source in (tmp_path, tmp_path / "model.safetensors"):
        file = skiff.TensorFile(source)
        assert sorted(file) == sorted(arrays) and file.path == str(source) and "absent" not in file and "BOOL" in file
        assert (file["F16"] * file["I64"]).numpy().tolist() == [[10.5, 14]]
        with pytest.raises(skiff.LoadError, match="BOOL: a tensor cannot have the type BOOL"):
            file["BOOL"]


def test_a_failed_save_leaves_nothing(tmp_path):
    with pytest.raises(skiff.ArgumentError):
        skiff.save(tmp_path / "a.gguf", {"fine": ones(2), "five axes": ones(1, 2, 1, 2, 1)})
    assert not list(tmp_path.iterdir())
