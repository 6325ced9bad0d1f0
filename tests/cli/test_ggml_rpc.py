"""What `skiff worker --ggml-rpc` computes, against NumPy."""

import numpy as np
import pytest

from ggml_client import Client, Type, ggml_worker, rounded
from harness import relative_error, usable_devices

SWIGLU, SIGMOID = 2, 7


def tolerance_for(*kinds):
    """Those of `skiff check`."""
    return max({Type.F32: 1e-5, Type.F16: 3e-3}.get(kind, 1e-2) for kind in kinds)


# The interpreter stands for the GPUs, and checks every access of their kernels.
@pytest.fixture(scope="module", params=[*usable_devices(), pytest.param("interpreter", marks=pytest.mark.unsanitized)])
def worker(request):
    with ggml_worker("--ggml-rpc", "-dev", request.param) as started:
        yield started


@pytest.fixture
def client(worker):
    with Client(worker) as connected:
        yield connected


@pytest.fixture
def draw():
    generator = np.random.default_rng(1)
    return lambda *shape, kind=Type.F32: rounded(generator.uniform(-1, 1, shape), kind)


def softmax(scores, sinks=None):
    weights = np.exp(scores.astype(np.float64))
    return weights / (weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None]))


def attention(q, k, v, bias, scale, cap=0.0, sinks=None):
    """Takes [.., heads, tokens, width], and gives [.., tokens, heads, width]."""
    k, v = (np.repeat(plane, q.shape[-3] // k.shape[-3], -3) for plane in (k, v))
    scores = scale * q @ k.swapaxes(-1, -2)
    scores = cap * np.tanh(scores / cap) if cap else scores
    return (softmax(scores + bias, sinks) @ v).swapaxes(-2, -3)


def slopes_of_six_heads():
    """For a maximum bias of 8."""
    return 2.0 ** -np.array([2, 4, 6, 8, 1, 3])[:, None, None]


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.Q4_0])
@pytest.mark.parametrize(("matrices", "repeats"), [((1, 1), (2, 1)), ((2, 3), (2, 2))])
def test_products_broadcast_and_take_permuted_inputs(client, draw, kind, matrices, repeats):
    batch = np.multiply(matrices, repeats)
    weight, x = draw(*matrices, 16, 64, kind=kind), draw(batch[0], 3, batch[1], 64)
    turned = client.tensor(x).permuted(0, 2, 1, 3)
    product = client.node("MUL_MAT", (16, 3, *batch[::-1]), client.tensor(weight, kind), turned)
    expected = x.swapaxes(1, 2) @ weight.repeat(repeats[0], 0).repeat(repeats[1], 1).swapaxes(2, 3)
    assert relative_error(client.result(product), expected.squeeze()) < tolerance_for(kind)


def test_a_mixture_of_experts(client, draw):
    tokens, width, experts, used = 3, 32, 5, 2
    x, router, biases = draw(tokens, width), draw(experts, width), draw(experts, 16)
    weights = draw(experts, 16, width, kind=Type.Q8_0)
    stream = client.tensor(x)
    logits = client.node("MUL_MAT", (experts, tokens), client.tensor(router), stream)
    scores = client.node("SOFT_MAX", logits.sizes, logits, parameters=(1.0, 0.0))
    order = client.node("ARGSORT", client.empty(scores.sizes, Type.I32), scores, parameters=(1,))
    ids = order.view((used, tokens), order.strides)
    mix = client.node("GET_ROWS", (1, used, tokens), scores.view((1, experts, tokens)), ids).view((used, tokens))
    mix = client.node("DIV", mix.sizes, mix, client.node("SUM_ROWS", (1, tokens), mix))
    stack = client.tensor(weights, Type.Q8_0)
    each = client.node("MUL_MAT_ID", (16, used, tokens), stack, stream.view((width, 1, tokens)), ids)
    each = client.node("ADD_ID", each.sizes, each, client.tensor(biases), ids)
    each = client.node("MUL", each.sizes, each, mix.view((1, used, tokens)))
    total = client.node("ADD", (16, tokens), *[each.view((16, tokens), (4, used * 64), slot * 64) for slot in (0, 1)])

    chosen = np.argsort(-x @ router.T)[:, :used]
    shares = softmax(np.take_along_axis(x @ router.T, chosen, 1))
    expected = np.einsum("tu,tun->tn", shares, np.einsum("tunk,tk->tun", weights[chosen], x) + biases[chosen])
    assert relative_error(client.result(total), expected) < tolerance_for(Type.Q8_0)


@pytest.mark.parametrize(
    ("key_kind", "value_kind", "width"),
    [(Type.F16, Type.F32, 40), (Type.Q8_0, Type.Q4_0, 32), (Type.Q5_1, Type.F16, 32), (Type.F16, Type.F16, 3)],
)
def test_attention_with_every_option(client, draw, key_kind, value_kind, width):
    q, sinks, mask = draw(2, 6, 3, width), 3 * draw(6), draw(2, 1, 4, 70, kind=Type.F16)
    k, v = draw(2, 2, 70, width, kind=key_kind), draw(2, 2, 70, width, kind=value_kind)
    mask[..., 5:30] = -np.inf
    sources = [client.tensor(q), client.tensor(k, key_kind), client.tensor(v, value_kind)]
    sources += [client.tensor(mask, Type.F16), client.tensor(sinks)]
    result = client.node("FLASH_ATTN_EXT", (width, 6, 3, 2), *sources, parameters=(0.5, 8.0, 2.0))
    expected = attention(q, k, v, slopes_of_six_heads() * mask[:, :, :3], 0.5, 2.0, sinks)
    assert relative_error(client.result(result), expected) < tolerance_for(key_kind, value_kind)


def test_softmax_with_every_option(client, draw):
    x, mask, sinks = 200 * draw(6, 2, 13), draw(3, 13, kind=Type.F16), 100 * draw(6)
    sources = client.tensor(x), client.tensor(mask, Type.F16), client.tensor(sinks)
    result = client.node("SOFT_MAX", (13, 2, 6), *sources, parameters=(0.5, 8.0))
    expected = softmax(0.5 * x + slopes_of_six_heads() * mask[:2], sinks.astype(np.float64))
    assert relative_error(client.result(result), expected) < 1e-5


def test_rope_of_a_computed_view_with_factors(client, draw):
    x, factors, positions = draw(3, 2, 2, 8), 2 + draw(4), np.array([0, 7, 3])
    doubled = client.node("SCALE", (32, 3), client.tensor(x.reshape(3, 32)), parameters=(2.0, 0.0))
    second_half = doubled.view((8, 2, 3), (4, 32, 128), 64)
    sources = second_half, client.tensor(positions, Type.I32), client.tensor(factors)
    result = client.node("ROPE", (8, 2, 3), *sources, parameters=(0, 8, 2, 0, 0, 100.0, 1.0, 0.0, 1.0))
    angles = positions[:, None, None] * 100.0 ** (-np.arange(4) / 4) / factors
    turned = 2 * (x[:, 1, :, :4] + 1j * x[:, 1, :, 4:]) * np.exp(1j * angles)
    assert relative_error(client.result(result), np.concatenate([turned.real, turned.imag], -1)) < 1e-5


def test_elements_move_and_change_type(client, draw):
    a, b = draw(2, 3), draw(4, 2)
    repeated = client.node("REPEAT", (6, 4), client.tensor(a))
    joined = client.node("CONCAT", (8, 4), repeated, client.tensor(b), parameters=(0,))
    summed = client.node("ADD", joined.sizes, joined, client.tensor(b[:2]))
    halves = client.node("CPY", client.empty((4, 8), Type.F16), summed.permuted(1, 0, 2, 3))
    expected = np.concatenate([np.tile(a, (2, 2)), b], 1) + np.tile(b[:2], (2, 4))
    assert np.array_equal(client.result(halves), expected.T.astype(np.float16))


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_feed_forward_block_that_reuses_memory_is_one_launch(client, draw, tokens):
    x, norm_weight, gate, up, down = draw(tokens, 32), draw(32), draw(32, 32), draw(32, 32), draw(32, 32)
    stream, first, second = client.tensor(x), client.empty((32, tokens)), client.empty((32, tokens))
    normed = client.node("RMS_NORM", first, stream, parameters=(1e-5,))
    normed = client.node("MUL", first, normed, client.tensor(norm_weight))
    gates = client.node("MUL_MAT", second, client.tensor(gate), normed)
    ups = client.node("MUL_MAT", first.sizes, client.tensor(up), normed)
    hidden = client.node("GLU", first, gates, ups, parameters=(SWIGLU,))
    result = client.node("ADD", stream, client.node("MUL_MAT", second, client.tensor(down), hidden), stream)

    n = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * norm_weight
    h = (n @ gate.T) / (1 + np.exp(-n @ gate.T)) * (n @ up.T)
    assert relative_error(client.result(result), (x + h @ down.T).squeeze()) < 1e-5
    assert relative_error(client.read(hidden), h.squeeze()) < 1e-5
    assert client.leave() == [1, 1, 1, 3 * gate.nbytes]


def test_memory_ends_as_if_nodes_ran_in_turn(client, draw):
    """Random nodes on overlapping rows of one tensor, so that results are partly read and partly overwritten."""
    generator, expected = np.random.default_rng(2), draw(12, 4).copy()
    memory = client.tensor(expected)
    for _ in range(120):
        count, steps = generator.choice([1, 2, 2, 2]), generator.choice([1, 1, 2], 3)
        rows = [
            start + step * np.arange(count) for start, step in zip(generator.integers(0, 10, 3), steps, strict=True)
        ]
        y, a, b = (memory.view((4, count), (4, 16 * step), 16 * own[0]) for own, step in zip(rows, steps, strict=True))
        op = generator.choice(["ADD", "ADD", "UNARY", "CPY"])
        client.node(op, y, *[a, b][: 1 + (op == "ADD")], parameters=(SIGMOID,))
        a, b = expected[rows[1]], expected[rows[2]]
        expected[rows[0]] = {"ADD": a + b, "UNARY": 1 / (1 + np.exp(-a)), "CPY": a}[op]
        if generator.random() < 0.1:
            assert relative_error(client.result(memory), expected) < 1e-5


def test_nodes_that_are_empty_or_switched_off_do_nothing(client, draw):
    x = draw(4)
    tensor = client.tensor(x)
    client.nodes = [client.node("SCALE", tensor, tensor, parameters=(2.0,)).but(flags=0)]
    client.node("SCALE", (4, 0), tensor.view((4, 0)), parameters=(2.0,))
    client.node("SET_ROWS", tensor, tensor.view((4, 0)), client.empty((0,), Type.I64))
    assert np.array_equal(client.result(tensor), x)


def test_a_weight_is_repacked_once_until_it_is_written(client, draw):
    weight, x = draw(16, 32), draw(4, 32)
    matrix, inputs = client.tensor(weight), client.tensor(x)
    for tokens in (3, 4, 3):
        product = client.node("MUL_MAT", (16, tokens), matrix, inputs.view((32, tokens)))
        assert relative_error(client.result(product), x[:tokens] @ weight.T) < 1e-5
    weight = np.concatenate([weight[:15], draw(1, 32)])
    client.write(matrix, weight[15], offset=15 * 32 * 4)
    client.recompute()
    assert relative_error(client.read(product), x[:3] @ weight.T) < 1e-5
    assert client.leave() == [4, 4, 1, 2 * weight.nbytes]


def test_a_cache_sends_only_the_pages_that_were_written(client, draw):
    heads, width, kind = 2, 32, Type.F16
    stored, q = draw(256, heads * width, kind=kind).copy(), draw(heads, 1, width)
    cache, queries = client.tensor(stored, kind), client.tensor(q)
    page_bytes = 64 * heads * width * 2
    # The pages that each step must send: the view grows, an early slot is taken again, and the mirror is outgrown.
    steps = [(100, 99, 2), (128, 127, 1), (128, 64, 1), (128, 63, 1), (128, 200, 0), (192, 0, 3), (256, 255, 1)]
    for length, slot, _ in steps:
        stored[slot] = draw(heads * width, kind=kind) * 4
        client.node("SET_ROWS", cache, client.tensor(stored[slot]), client.tensor([slot], Type.I64), cache)
        plane = cache.view((width, length, heads), (2, cache.strides[1], 2 * width))
        result = client.node("FLASH_ATTN_EXT", (width, heads), queries, plane, plane, parameters=(1.0, 0.0, 0.0))
        seen = stored[:length].reshape(length, heads, width).swapaxes(0, 1)
        assert relative_error(client.result(result), attention(q, seen, seen, 0, 1).squeeze()) < tolerance_for(kind)
    _, _, plans, sent = client.leave()
    assert plans == 2
    # Keys and values share a mirror where they have one layout.
    assert sent / sum(pages * page_bytes for _, _, pages in steps) in (1, 2)


def test_a_mask_is_read_again_after_a_write(client, draw):
    q, k = draw(1, 2, 32), draw(1, 8, 32, kind=Type.F16)
    plane, mask = client.tensor(k, Type.F16), client.empty((8, 2), Type.F16)
    result = client.node("FLASH_ATTN_EXT", (32, 1, 2), client.tensor(q), plane, plane, mask, parameters=(1.0, 0.0, 0.0))
    client.compute()
    for seen in (2, 5):
        client.write(mask, np.where(np.arange(8) == [[seen], [seen + 1]], 0, -np.inf))
        client.recompute()
        assert relative_error(client.read(result), k[0, seen : seen + 2]) < 1e-5
