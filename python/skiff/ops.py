"""The ops on tensors, which docs/ops.md describes. Each also takes numbers and other libraries' arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from skiff._tensor import Tensor, TensorLike, apply, apply_one

Ints = int | Sequence[int]


def _unary(name: str) -> Callable[[TensorLike], Tensor]:
    return lambda x: apply_one(name, x)


def _binary(name: str) -> Callable[[TensorLike, TensorLike], Tensor]:
    return lambda a, b: apply_one(name, a, b)


# ---- Elementwise

abs = _unary("abs")
sign = _unary("sign")
negative = _unary("negative")
square = _unary("square")
sqrt = _unary("sqrt")
exp = _unary("exp")
expm1 = _unary("expm1")
log = _unary("log")
sin = _unary("sin")
cos = _unary("cos")
tanh = _unary("tanh")
floor = _unary("floor")
ceil = _unary("ceil")
round = _unary("round")
trunc = _unary("trunc")
detach = _unary("detach")
sigmoid = _unary("sigmoid")
softplus = _unary("softplus")
relu = _unary("relu")
elu = _unary("elu")
hard_sigmoid = _unary("hard_sigmoid")
hard_swish = _unary("hard_swish")
silu = _unary("silu")
gelu = _unary("gelu")
gelu_tanh = _unary("gelu_tanh")
gelu_quick = _unary("gelu_quick")
add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide")
minimum = _binary("minimum")
maximum = _binary("maximum")
less = _binary("less")
less_equal = _binary("less_equal")
equal = _binary("equal")


def clamp(x: TensorLike, low: float | None = None, high: float | None = None) -> Tensor:
    return apply_one("clamp", x, low=low, high=high)


def leaky_relu(x: TensorLike, slope: float = 0.01) -> Tensor:
    return apply_one("leaky_relu", x, slope=slope)


def xielu(x: TensorLike, alpha_p: float, alpha_n: float, beta: float = 0.5, epsilon: float = -1e-6) -> Tensor:
    return apply_one("xielu", x, alpha_p=alpha_p, alpha_n=alpha_n, beta=beta, epsilon=epsilon)


def where(condition: TensorLike, a: TensorLike, otherwise: TensorLike) -> Tensor:
    return apply_one("where", condition, a, otherwise)


# ---- Reductions and orders


def sum(x: TensorLike, axes: Ints | None = None, keep_axes: bool = False) -> Tensor:
    return apply_one("sum", x, axes=axes, keep_axes=keep_axes)


def mean(x: TensorLike, axes: Ints | None = None, keep_axes: bool = False) -> Tensor:
    return apply_one("mean", x, axes=axes, keep_axes=keep_axes)


def max(x: TensorLike, axes: Ints | None = None, keep_axes: bool = False) -> Tensor:
    return apply_one("max", x, axes=axes, keep_axes=keep_axes)


def min(x: TensorLike, axes: Ints | None = None, keep_axes: bool = False) -> Tensor:
    return apply_one("min", x, axes=axes, keep_axes=keep_axes)


def argmax(x: TensorLike, axis: int = -1, keep_axes: bool = False) -> Tensor:
    return apply_one("argmax", x, axis=axis, keep_axes=keep_axes)


def cumsum(x: TensorLike, axis: int = -1) -> Tensor:
    return apply_one("cumsum", x, axis=axis)


def argsort(x: TensorLike, axis: int = -1, descending: bool = False) -> Tensor:
    return apply_one("argsort", x, axis=axis, descending=descending)


def sort(x: TensorLike, axis: int = -1, descending: bool = False) -> Tensor:
    return apply_one("sort", x, axis=axis, descending=descending)


def top_k(x: TensorLike, k: int) -> list[Tensor]:
    return apply("top_k", 2, x, k=k)


# ---- Shapes

diag = _unary("diag")


def arange(count: int, start: float = 0, step: float = 1) -> Tensor:
    return apply_one("arange", count=count, start=start, step=step)


def full(shape: Ints, value: float = 0) -> Tensor:
    return apply_one("full", shape=shape, value=value)


def reshape(x: TensorLike, shape: Ints) -> Tensor:
    return apply_one("reshape", x, shape=shape)


def permute(x: TensorLike, axes: Ints) -> Tensor:
    return apply_one("permute", x, axes=axes)


def slice(x: TensorLike, axis: int, start: int, stop: int | None = None, step: int = 1) -> Tensor:
    return apply_one("slice", x, axis=axis, start=start, stop=stop, step=step)


def strided(x: TensorLike, shape: Ints, strides: Ints, offset: int = 0) -> Tensor:
    return apply_one("strided", x, shape=shape, strides=strides, offset=offset)


def broadcast(x: TensorLike, shape: Ints) -> Tensor:
    return apply_one("broadcast", x, shape=shape)


def concat(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    return apply_one("concat", *parts, axis=axis)


def tile(x: TensorLike, counts: Ints) -> Tensor:
    return apply_one("tile", x, counts=counts)


def pad(
    x: TensorLike, before: Ints, after: Ints, mode: Literal["zeros", "reflect", "circular", "edge"] = "zeros"
) -> Tensor:
    return apply_one("pad", x, before=before, after=after, mode=mode)


def roll(x: TensorLike, shift: int, axis: int = -1) -> Tensor:
    return apply_one("roll", x, shift=shift, axis=axis)


def flip(x: TensorLike, axis: int = -1) -> Tensor:
    return apply_one("flip", x, axis=axis)


def tril(x: TensorLike, diagonal: int = 0, fill: float = 0) -> Tensor:
    return apply_one("tril", x, diagonal=diagonal, fill=fill)


def triu(x: TensorLike, diagonal: int = 0, fill: float = 0) -> Tensor:
    return apply_one("triu", x, diagonal=diagonal, fill=fill)


def set_slice(x: TensorLike, part: TensorLike, start: Ints) -> Tensor:
    return apply_one("set_slice", x, part, start=start)


# ---- Indices and types


def take(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    return apply_one("take", x, indices, axis=axis)


def take_along(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    return apply_one("take_along", x, indices, axis=axis)


def scatter_add(x: TensorLike, indices: TensorLike, terms: TensorLike, axis: int = 0) -> Tensor:
    return apply_one("scatter_add", x, indices, terms, axis=axis)


def set_rows(x: TensorLike, indices: TensorLike, rows: TensorLike) -> Tensor:
    return apply_one("set_rows", x, indices, rows)


def cast(x: TensorLike, type: str) -> Tensor:
    return apply_one("cast", x, type=type)


# ---- Linear algebra

matmul = _binary("matmul")
outer = _binary("outer")
hadamard = _unary("hadamard")


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    return apply_one("linear", x, weight, bias)


def expert_linear(x: TensorLike, weight: TensorLike, ids: TensorLike, bias: TensorLike | None = None) -> Tensor:
    return apply_one("expert_linear", x, weight, ids, bias)


def solve_triangular(a: TensorLike, b: TensorLike, upper: bool = False) -> Tensor:
    return apply_one("solve_triangular", a, b, upper=upper)


# ---- Signals and images


def conv(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    return apply_one("conv", x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


def conv_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    output_padding: Ints = 0,
) -> Tensor:
    return apply_one(
        "conv_transpose",
        x,
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        output_padding=output_padding,
    )


def unfold(x: TensorLike, window: Ints, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1) -> Tensor:
    return apply_one("unfold", x, window=window, stride=stride, padding=padding, dilation=dilation)


def fold(patches: TensorLike, size: Ints, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1) -> Tensor:
    return apply_one("fold", patches, size=size, stride=stride, padding=padding, dilation=dilation)


def max_pool(x: TensorLike, window: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1) -> Tensor:
    return apply_one("max_pool", x, window=window, stride=stride, padding=padding, dilation=dilation)


def average_pool(
    x: TensorLike, window: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1
) -> Tensor:
    return apply_one("average_pool", x, window=window, stride=stride, padding=padding, dilation=dilation)


def resize(
    x: TensorLike,
    size: Ints,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    return apply_one("resize", x, size=size, mode=mode, align_corners=align_corners, antialias=antialias)


def to_windows(x: TensorLike, size: int) -> Tensor:
    return apply_one("to_windows", x, size=size)


def from_windows(x: TensorLike, height: int, width: int) -> Tensor:
    return apply_one("from_windows", x, height=height, width=width)


# ---- Networks


def layer_norm(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    return apply_one("layer_norm", x, weight, bias, epsilon=epsilon)


def rms_norm(x: TensorLike, weight: TensorLike | None = None, *, epsilon: float = 1e-5) -> Tensor:
    return apply_one("rms_norm", x, weight, epsilon=epsilon)


def group_norm(
    x: TensorLike,
    groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    epsilon: float = 1e-5,
) -> Tensor:
    return apply_one("group_norm", x, weight, bias, groups=groups, epsilon=epsilon)


def l2_norm(x: TensorLike, epsilon: float = 1e-12) -> Tensor:
    return apply_one("l2_norm", x, epsilon=epsilon)


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    return apply_one("softmax", x, axis=axis)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    return apply_one("log_softmax", x, axis=axis)


def attention(
    queries: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    bias: TensorLike | None = None,
    sinks: TensorLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int = 0,
    soft_cap: float = 0,
) -> Tensor:
    return apply_one(
        "attention", queries, keys, values, bias, sinks, causal=causal, scale=scale, window=window, soft_cap=soft_cap
    )


def linear_attention(
    queries: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    decays: TensorLike,
    state: TensorLike | None = None,
    erase: TensorLike | None = None,
    write: TensorLike | None = None,
    bonus: TensorLike | None = None,
) -> list[Tensor]:
    return apply("linear_attention", 2, queries, keys, values, decays, state, erase, write, bonus)


def rope(
    x: TensorLike,
    positions: TensorLike,
    frequencies: TensorLike,
    split_halves: bool = False,
    offset: int = 0,
    magnitude: float = 1,
) -> Tensor:
    return apply_one("rope", x, positions, frequencies, split_halves=split_halves, offset=offset, magnitude=magnitude)


def relative_positions(table: TensorLike) -> Tensor:
    return apply_one("relative_positions", table)


def timestep_embedding(times: TensorLike, size: int, max_period: float = 10000) -> Tensor:
    return apply_one("timestep_embedding", times, size=size, max_period=max_period)


def custom(
    source: str, inputs: Sequence[TensorLike], shape: Sequence[int], groups: int | None = None, group_size: int = 128
) -> Tensor:
    return apply_one("custom", *inputs, source=source, shape=shape, groups=groups, group_size=group_size)


# ---- Training


def cross_entropy(logits: TensorLike, labels: TensorLike) -> Tensor:
    return apply_one("cross_entropy", logits, labels)


def adamw_step(
    parameter: TensorLike,
    gradient: TensorLike,
    mean: TensorLike,
    square: TensorLike,
    learning_rate: TensorLike,
    step: TensorLike,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0,
) -> list[Tensor]:
    return apply(
        "adamw_step",
        3,
        parameter,
        gradient,
        mean,
        square,
        learning_rate,
        step,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        weight_decay=weight_decay,
    )


def sgd_step(
    parameter: TensorLike,
    gradient: TensorLike,
    learning_rate: TensorLike,
    velocity: TensorLike | None = None,
    *,
    momentum: float = 0,
    weight_decay: float = 0,
) -> list[Tensor]:
    return apply(
        "sgd_step", 2, parameter, gradient, learning_rate, velocity, momentum=momentum, weight_decay=weight_decay
    )
