"""What the longer ops compute, in NumPy and float64. They share no method with Skiff's compositions."""

import itertools
import math

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def standardized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def windows(x, taps, stride, padding, dilation=1, fill=0.0):
    """[B, C, sizes..] -> [B, C, places.., taps..]"""
    count = x.ndim - 2
    taps, stride, padding, dilation = (np.broadcast_to(value, count) for value in (taps, stride, padding, dilation))
    padded = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)], constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(padded, tuple((taps - 1) * dilation + 1), tuple(range(2, x.ndim)))
    return view[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]


def conv(x, weight, stride=1, padding=0, dilation=1, groups=1):
    patches, count = windows(x, weight.shape[2:], stride, padding, dilation), x.ndim - 2
    axes = [1, *range(-count, 0)]
    pairs = zip(np.split(patches, groups, 1), np.split(weight, groups), strict=True)
    return np.concatenate([np.moveaxis(np.tensordot(part, own, (axes, axes)), -1, 1) for part, own in pairs], 1)


def conv_transpose(x, weight, size, stride, padding, dilation=1, groups=1):
    result = np.zeros((len(x), weight.shape[1] * groups, *size))
    for channel, place, tap in itertools.product(
        range(len(weight)), np.ndindex(x.shape[2:]), np.ndindex(weight.shape[2:])
    ):
        at = np.array(place) * stride + np.array(tap) * dilation - padding
        first = channel // (len(weight) // groups) * weight.shape[1]
        if np.all((at >= 0) & (at < size)):
            term = np.outer(x[(slice(None), channel, *place)], weight[(channel, slice(None), *tap)])
            result[(slice(None), slice(first, first + weight.shape[1]), *at)] += term
    return result


def fold(patches, size, stride, padding):
    """In one dimension."""
    result = np.zeros((len(patches), patches.shape[2], size + 2 * padding))
    for place in range(patches.shape[1]):
        result[:, :, place * stride :][..., : patches.shape[3]] += patches[:, place]
    return result[..., padding : padding + size]


def resampling(old, new, mode, align_corners=False, antialias=False):
    """The matrix that resizes one axis, as PyTorch defines it."""

    def kernel(d):
        a, d = -0.5 if antialias else -0.75, abs(d)
        cubic = (a + 2) * d**3 - (a + 3) * d**2 + 1 if d < 1 else a * (d - 1) * (d - 2) ** 2 if d < 2 else 0
        return max(1 - d, 0) if mode == "linear" else cubic

    matrix = np.zeros((new, old))
    for i in range(new):
        center = i * (old - 1) / (new - 1) if align_corners else (i + 0.5) * old / new - 0.5
        if mode == "nearest":
            matrix[i, i * old // new] = 1
        elif antialias:
            matrix[i] = [kernel((j - center) / max(old / new, 1)) for j in range(old)]
        else:
            for j in range(-3, old + 3):
                matrix[i, np.clip(j, 0, old - 1)] += kernel(j - center)
    return matrix / matrix.sum(1, keepdims=True)


def resize(x, size, *how):
    return resampling(x.shape[-2], size[0], *how) @ x @ resampling(x.shape[-1], size[1], *how).T


def to_windows(x, size):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % size), (0, -x.shape[2] % size), (0, 0)])
    corners = itertools.product(padded, range(0, x.shape[1], size), range(0, x.shape[2], size))
    return np.stack([image[row : row + size, column : column + size] for image, row, column in corners])


def attention(q, k, v, bias=0, sinks=None, causal=False, window=0, soft_cap=0):
    k, v = (np.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = np.einsum("...thd,...shd->...hts", q, k) / math.sqrt(q.shape[-1])
    scores = (soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + bias
    tokens, length = scores.shape[-2:]
    behind = np.arange(length - tokens, length)[:, None] - np.arange(length)
    weights = np.exp(scores) * ((behind >= 0) | (not causal)) * (behind < (window or length))
    totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("...hts,...shd->...thd", weights / totals, v)


def rope(x, positions, frequencies, split_halves=False, offset=0):
    turns = np.exp(1j * (positions.reshape(len(positions), -1) @ frequencies.reshape(len(frequencies), -1).T))[:, None]
    pairs, result = len(frequencies), x.copy()
    first = offset + np.arange(pairs) * (1 if split_halves else 2)
    second = first + (pairs if split_halves else 1)
    turned = (x[..., first] + 1j * x[..., second]) * turns
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def hadamard(x):
    bits = np.arange(x.shape[-1])
    return x @ (-1.0) ** np.bitwise_count(bits[:, None] & bits) / math.sqrt(len(bits))


def recurrence(step, state, *sequences):
    """`step` takes a state [H, V, K] and each sequence's token, and gives the result and the next state."""
    results = []
    for token in zip(*sequences, strict=True):
        result, state = step(state, *token)
        results.append(result)
    return [np.stack(results), state]


def times(state, vector):
    return np.einsum("hvk,hk->hv", state, vector)


def outer(value, key):
    return value[:, :, None] * key[:, None, :]


def gated_linear_attention(state, q, k, v, g):
    state = state * g[:, None] + outer(v, k)
    return times(state, q), state


def rwkv6(bonus):
    return lambda state, r, k, v, w: (times(state + outer(v, k * bonus), r), state * w[:, None] + outer(v, k))


def rwkv7(state, r, k, v, w, a, b):
    state = state * w[:, None] + outer(times(state, a), b) + outer(v, k)
    return times(state, r), state


def gated_delta_net(state, q, k, v, g, beta):
    state = state * np.exp(g)[:, None]
    state = state + outer(beta * (v - times(state, k)), k)
    return times(state, q), state


def mamba(rates):
    def step(state, x, dt, b, c):
        dt = np.logaddexp(0, dt)
        state = state * np.exp(dt * rates)[:, None] + outer(x * dt, b)
        return times(state, c), state

    return step


def adamw(parameter, gradient, mean, square, rate, step, decay):
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
    change = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return [parameter * (1 - rate * decay) - rate * change, mean, square]


def assigned(x, key, part):
    result = x.copy()
    result[key] = part
    return result


def added_at(x, key, terms):
    result = x.copy()
    np.add.at(result, key, terms)
    return result
