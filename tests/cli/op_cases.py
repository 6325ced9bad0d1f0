"""Each op as a program of tensors, beside the same in NumPy."""

import math
from collections import namedtuple

import numpy as np

import op_formulas as f
from skiff import ops

# `shapes` are those of the inputs, whose elements lie between -2 and 2.
Case = namedtuple("Case", "name program formula shapes has_gradient")
CASES = []


def case(name, program, formula, *shapes, has_gradient=True):
    CASES.append(Case(name, program, formula, shapes, has_gradient))


erf = np.vectorize(math.erf)
for name, formula in {
    "abs": np.abs,
    "sign": np.sign,
    "negative": np.negative,
    "square": np.square,
    "exp": np.exp,
    "expm1": np.expm1,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.round,
    "trunc": np.trunc,
    "sigmoid": f.sigmoid,
    "softplus": lambda x: np.logaddexp(0, x),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "silu": lambda x: x * f.sigmoid(x),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "gelu_quick": lambda x: x * f.sigmoid(1.702 * x),
}.items():
    case(name, lambda x, name=name: getattr(ops, name)(2 * x), lambda x, formula=formula: formula(2 * x), (3, 11))
case("sqrt", lambda x: ops.sqrt(x + 3), lambda x: np.sqrt(x + 3), (9,))
case("log", lambda x: ops.log(x + 3), lambda x: np.log(x + 3), ())
case("detach", ops.detach, lambda x: x, (4,), has_gradient=False)
case("clamp", lambda x: ops.clamp(x, -1, 0.5), lambda x: np.clip(x, -1, 0.5), (20,))
case(
    "xielu",
    lambda x: ops.xielu(x, 0.8, 0.3),
    lambda x: np.where(x > 0, 0.8 * x * x, 0.3 * (np.expm1(x) - x)) + x / 2,
    (20,),
)
for name in ("add", "subtract", "multiply", "minimum", "maximum", "less", "less_equal"):
    case(name, getattr(ops, name), lambda a, b, name=name: getattr(np, name)(a, b) * 1.0, (2, 1, 5), (3, 1))
case("divide", lambda a, b: ops.divide(a, b + 3), lambda a, b: a / (b + 3), (4,), (3, 4))
case("equal", lambda a, b: ops.equal(ops.floor(a), ops.floor(b)), lambda a, b: 1.0 * (a // 1 == b // 1), (9, 1), (9,))
case("where", lambda c, a, b: ops.where(c > 0, a, b), lambda c, a, b: np.where(c > 0, a, b), (3, 4), (4,), ())
case(
    "operators",
    lambda a, b: (1 - a) @ -b / 4 + (a <= 0.5) * 2,
    lambda a, b: (1 - a) @ -b / 4 + (a <= 0.5) * 2,
    (3, 3),
    (3, 3),
)

for name in ("sum", "mean", "max", "min"):
    ours, theirs = getattr(ops, name), getattr(np, name)
    case(
        name,
        lambda x, r=ours: [r(x), r(x, (0, -1)), r(x, 1, True)],
        lambda x, r=theirs: [r(x), r(x, (0, -1)), r(x, 1, keepdims=True)],
        (3, 4, 5),
    )
case("argmax", lambda x: ops.argmax(ops.floor(x), 1), lambda x: np.argmax(x // 1, 1), (3, 7, 2), has_gradient=False)
case("cumsum", lambda x: ops.cumsum(x, 1), lambda x: np.cumsum(x, 1), (2, 13, 3))
case(
    "argsort",
    lambda x: ops.argsort(ops.floor(x), 0, True),
    lambda x: np.argsort(-(x // 1), 0, kind="stable"),
    (9, 3),
    has_gradient=False,
)
case("sort", ops.sort, np.sort, (2, 11))
case("top_k", lambda x: ops.top_k(x, 4), lambda x: [-np.sort(-x)[..., :4], np.argsort(-x)[..., :4]], (2, 2, 9))

case("arange", lambda x: x * ops.arange(5, 2, -0.5), lambda x: x * (2 - np.arange(5) / 2), ())
case("full", lambda x: x * ops.full((2, 3), 7), lambda x: x * np.full((2, 3), 7), (3,))
case("reshape", lambda x: ops.reshape(x, (-1, 3, 2)), lambda x: x.reshape(-1, 3, 2), (4, 3))
case("permute", lambda x: ops.permute(x, (2, 0, -1, 1)), lambda x: x.transpose(2, 0, 3, 1), (2, 3, 4, 5))
case("slice", lambda x: ops.slice(x, 1, 1, -1, 3), lambda x: x[:, 1:-1:3], (2, 9, 3))
case("subscripts", lambda x: [x[-1, ..., 5:0:-2], x[:, 1]], lambda x: [x[-1, ..., 5:0:-2], x[:, 1]], (2, 3, 7))
case(
    "strided",
    lambda x: ops.strided(x, (3, 2, 4), (2, 0, 1), 1),
    lambda x: np.stack([[x[i : i + 4]] * 2 for i in (1, 3, 5)]),
    (9,),
)
case("broadcast", lambda x: ops.broadcast(x, (2, 3, 4)), lambda x: np.broadcast_to(x, (2, 3, 4)), (3, 1))
case("concat", lambda a, b: ops.concat([a, b] * 4, 1), lambda a, b: np.concatenate([a, b] * 4, 1), (2, 3, 2), (2, 1, 2))
case("tile", lambda x: ops.tile(x, (2, 3)), lambda x: np.tile(x, (2, 3)), (3, 2))
for mode, theirs in {"zeros": "constant", "reflect": "reflect", "circular": "wrap", "edge": "edge"}.items():
    case(
        f"pad/{mode}",
        lambda x, mode=mode: ops.pad(x, (2, 0), (1, 3), mode),
        lambda x, mode=theirs: np.pad(x, [(0, 0), (2, 1), (0, 3)], mode),
        (2, 3, 4),
    )
case("roll", lambda x: ops.roll(x, -7, 0), lambda x: np.roll(x, -7, 0), (5, 2))
case("flip", lambda x: ops.flip(x, 1), lambda x: x[:, ::-1], (2, 5, 2))
case("tril", lambda x: ops.tril(x, 1, -9), lambda x: np.where(np.tri(4, 6, 1), x, -9), (2, 4, 6))
case("triu", lambda x: ops.triu(x, -1), lambda x: np.triu(x, -1), (5, 4))
case("diag", ops.diag, lambda x: x[..., None] * np.eye(4), (2, 4))
case(
    "set_slice",
    lambda x, part: ops.set_slice(x, part, (1, 2)),
    lambda x, part: f.assigned(x, np.s_[1:3, 2:5], part),
    (4, 6),
    (2, 3),
)

LIST, GRID = np.array([3, 0, 3, 1]), np.array([[2, 0, 2], [1, 3, 3]])
case("take", lambda x: [ops.take(x, GRID), ops.take(x, LIST, -1)], lambda x: [x[GRID], x[..., LIST]], (4, 2, 5))
case("take_along", lambda x: ops.take_along(x, GRID, 0), lambda x: np.take_along_axis(x, GRID, 0), (4, 3))
case(
    "scatter_add",
    lambda x, t: ops.scatter_add(x, LIST, t, 1),
    lambda x, t: f.added_at(x, np.s_[:, LIST], t),
    (2, 5),
    (2, 4),
)
case(
    "scatter_add/along",
    lambda x, t: ops.scatter_add(x, GRID, t, 1),
    lambda x, t: f.added_at(x, ([[0], [1]], GRID), t),
    (2, 5),
    (2, 3),
)
case(
    "set_rows",
    lambda x, rows: ops.set_rows(x, [4, 1], rows),
    lambda x, rows: f.assigned(x, [4, 1], rows),
    (5, 2, 3),
    (2, 2, 3),
)
case(
    "cast",
    lambda x: [ops.cast(ops.cast(x, "f16"), "f32"), ops.cast(x * 9, "i32")],
    lambda x: [x.astype(np.float16), (x * 9).astype(int)],
    (3, 7),
    has_gradient=False,
)

case("matmul", ops.matmul, np.matmul, (2, 5, 7), (7, 3))
case("matmul/batches", ops.matmul, np.matmul, (2, 1, 5, 7), (3, 7, 4))
case("linear", ops.linear, lambda x, w, b: x @ w.T + b, (2, 3, 9), (20, 9), (20,))
for shape in [(2, 6), (2, 3, 6)]:
    case(
        f"expert_linear/{len(shape)}",
        lambda x, w, b: ops.expert_linear(x, w, GRID, b),
        lambda x, w, b: (w[GRID] @ x.reshape(2, -1, 6, 1))[..., 0] + b[GRID],
        shape,
        (4, 5, 6),
        (4, 5),
    )
case("outer", ops.outer, lambda a, b: a[:, :, None] * b, (2, 3), (4,))
HEAVY = 4 * np.eye(7)
case(
    "solve_triangular",
    lambda a, b: ops.solve_triangular(a + HEAVY, b),
    lambda a, b: np.linalg.solve(np.tril(a + HEAVY), b),
    (2, 7, 7),
    (2, 7, 3),
)
case(
    "solve_triangular/upper",
    lambda a, b: ops.solve_triangular(a + HEAVY, b, True),
    lambda a, b: np.linalg.solve(np.triu(a + HEAVY), b),
    (7, 7),
    (7, 1),
)
for width in (8, 64, 1024):
    case(f"hadamard/{width}", ops.hadamard, f.hadamard, (2, width))

for name, (image, weight, options) in {
    "1d": ((2, 3, 11), (4, 3, 3), {"stride": 2, "padding": 2, "dilation": 2}),
    "2d": ((2, 3, 6, 7), (17, 3, 3, 2), {"stride": (2, 1), "padding": (1, 0)}),
    "3d": ((1, 4, 3, 4, 5), (6, 2, 2, 2, 3), {"padding": 1, "groups": 2}),
    "depthwise": ((2, 3, 5, 5), (3, 1, 3, 3), {"padding": 1, "groups": 3}),
}.items():
    case(
        f"conv/{name}",
        lambda x, w, b, o=options: ops.conv(x, w, b, **o),
        lambda x, w, b, o=options: (f.conv(x, w, **o).T + b[:, None]).T,
        image,
        weight,
        weight[:1],
    )
case(
    "conv_transpose/1d",
    lambda x, w: ops.conv_transpose(x, w, stride=3, dilation=2),
    lambda x, w: f.conv_transpose(x, w, (14,), 3, 0, 2),
    (2, 3, 4),
    (3, 2, 3),
)
case(
    "conv_transpose/2d",
    lambda x, w: ops.conv_transpose(x, w, stride=2, padding=1, output_padding=(1, 0), groups=2),
    lambda x, w: f.conv_transpose(x, w, (6, 6), 2, 1, 1, 2),
    (2, 4, 3, 4),
    (4, 3, 3, 2),
)
case(
    "unfold",
    lambda x: ops.unfold(x, (2, 3), 2, 1),
    lambda x: np.moveaxis(f.windows(x, (2, 3), 2, 1), 1, 3),
    (2, 2, 5, 6),
)
case("fold", lambda x: ops.fold(x, 8, 2, 1), lambda x: f.fold(x, 8, 2, 1), (2, 4, 3, 3))
case(
    "max_pool",
    lambda x: ops.max_pool(x, 3, 2, 1),
    lambda x: f.windows(x, 3, 2, 1, fill=-np.inf).max((-2, -1)),
    (2, 2, 6, 7),
)
case("average_pool", lambda x: ops.average_pool(x, 3, padding=1), lambda x: f.windows(x, 3, 3, 1).mean(-1), (2, 2, 10))
for how in [("nearest",), ("linear",), ("linear", True), ("linear", False, True), ("cubic",), ("cubic", False, True)]:
    case(
        f"resize/{how}",
        lambda x, how=how: ops.resize(x, (4, 13), *how),
        lambda x, how=how: f.resize(x, (4, 13), *how),
        (2, 11, 5),
    )
case("to_windows", lambda x: ops.to_windows(x, 3), lambda x: f.to_windows(x, 3), (2, 5, 7, 2))
case("from_windows", lambda x: ops.from_windows(ops.to_windows(x, 3), 5, 7), lambda x: x, (2, 5, 7, 2))

case("layer_norm", ops.layer_norm, lambda x, w, b: f.standardized(x, -1) * w + b, (2, 3, 9), (9,), (9,))
case("rms_norm", ops.rms_norm, lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w, (3, 9), (9,))
case(
    "group_norm",
    lambda x, w, b: ops.group_norm(x, 2, w, b),
    lambda x, w, b: f.standardized(x.reshape(4, -1), 1).reshape(x.shape) * w[:, None] + b[:, None],
    (2, 6, 5),
    (6,),
    (6,),
)
case("l2_norm", ops.l2_norm, lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True), (3, 9))
case("softmax", lambda x: ops.softmax(x, 1), lambda x: f.softmax(x, 1), (2, 7, 3))
case("log_softmax", ops.log_softmax, lambda x: np.log(f.softmax(x)), (3, 7))
case("attention", ops.attention, f.attention, (5, 2, 8), (7, 2, 8), (7, 2, 3))
EVERY_OPTION = {"causal": True, "window": 3, "soft_cap": 2}
case(
    "attention/options",
    lambda *x: ops.attention(*x, **EVERY_OPTION),
    lambda *x: f.attention(*x, **EVERY_OPTION),
    (2, 5, 6, 8),
    (2, 7, 2, 8),
    (2, 7, 2, 3),
    (6, 5, 7),
    (6,),
)
PLACES, PACES = np.array([0, 5, 70]), np.array([1, 0.25, 0.0625])
case("rope", lambda x: ops.rope(x, PLACES, PACES), lambda x: f.rope(x, PLACES, PACES), (2, 3, 2, 6))
case(
    "rope/axes",
    lambda x: ops.rope(x, GRID.T, GRID.T / 8, True, 1),
    lambda x: f.rope(x, GRID.T, GRID.T / 8, True, 1),
    (3, 2, 8),
)
case(
    "relative_positions",
    ops.relative_positions,
    lambda table: np.array([[table[q - k + 2] for k in range(3)] for q in range(3)]),
    (5, 4),
)
ANGLES = 10000 ** -(np.arange(4) / 4)
case(
    "timestep_embedding",
    lambda t: ops.timestep_embedding(t, 9),
    lambda t: np.hstack([np.cos(t[:, None] * ANGLES), np.sin(t[:, None] * ANGLES), np.zeros((3, 1))]),
    (3,),
)


# As docs/ops.md spells ggml's recurrent ops. Shapes are [T, H, K], [T, H, V] and [H, V, K].
def recurrent(name, program, formula, *shapes):
    case(f"linear_attention/{name}", program, formula, *shapes)


KEY, VALUE, STATE, GATE = (5, 2, 4), (5, 2, 3), (2, 3, 4), (5, 2, 1)
recurrent(
    "gated",
    ops.linear_attention,
    lambda q, k, v, g, s: f.recurrence(f.gated_linear_attention, s, q, k, v, g),
    KEY,
    KEY,
    VALUE,
    KEY,
    STATE,
)
recurrent(
    "batches",
    lambda *x: ops.linear_attention(*x)[0],
    lambda *x: np.stack(
        [f.recurrence(f.gated_linear_attention, np.zeros(STATE), *one)[0] for one in zip(*x, strict=True)]
    ),
    *[(2, *shape) for shape in (KEY, KEY, VALUE, GATE)],
)
recurrent(
    "rwkv6",
    lambda r, k, v, w, s, u: ops.linear_attention(r, k, v, w, s, bonus=u),
    lambda r, k, v, w, s, u: f.recurrence(f.rwkv6(u), s, r, k, v, w),
    KEY,
    KEY,
    VALUE,
    KEY,
    STATE,
    (2, 4),
)
recurrent(
    "rwkv7",
    ops.linear_attention,
    lambda r, k, v, w, s, a, b: f.recurrence(f.rwkv7, s, r, k, v, w, a, b),
    KEY,
    KEY,
    VALUE,
    KEY,
    STATE,
    KEY,
    KEY,
)
recurrent(
    "delta",
    lambda q, k, v, g, beta, s: ops.linear_attention(q, k, beta * v, ops.exp(g), s, -beta * ops.exp(g) * k, k),
    lambda q, k, v, g, beta, s: f.recurrence(f.gated_delta_net, s, q, k, v, g, beta),
    KEY,
    KEY,
    VALUE,
    GATE,
    GATE,
    STATE,
)
recurrent(
    "mamba",
    lambda x, dt, a, b, c, s: ops.linear_attention(c, b, x * ops.softplus(dt), ops.exp(ops.softplus(dt) * a), s),
    lambda x, dt, a, b, c, s: f.recurrence(f.mamba(a), s, x, dt, b, c),
    VALUE,
    GATE,
    (2, 4),
    KEY,
    KEY,
    STATE,
)

case(
    "cross_entropy/classes",
    lambda x: ops.cross_entropy(x, GRID),
    lambda x: -np.log(np.take_along_axis(f.softmax(x), GRID[..., None], -1))[..., 0],
    (2, 3, 5),
)
case("cross_entropy/probabilities", ops.cross_entropy, lambda x, p: -(p * np.log(f.softmax(x))).sum(-1), (3, 5), (3, 5))
case(
    "adamw_step",
    lambda p, g, m, v: ops.adamw_step(p, g, m, v + 2.5, 0.1, 3, weight_decay=0.2),
    lambda p, g, m, v: f.adamw(p, g, m, v + 2.5, 0.1, 3, 0.2),
    *[(3, 4)] * 4,
    has_gradient=False,
)
case(
    "sgd_step",
    lambda p, g, v: ops.sgd_step(p, g, 0.1, v, momentum=0.9, weight_decay=0.2),
    lambda p, g, v: [p * 0.98 - 0.1 * (0.9 * v + g), 0.9 * v + g],
    *[(3, 4)] * 3,
)
