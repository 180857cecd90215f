// The decoder's loops over one row: norms, activations, rotary positions, and the writing of the cache.
#pragma once

#include "decoder_vectors.h"

// The sum of the row, less `mean` in each place, or of the squares of that.
VECTOR float moment(const float *in, int64_t count, float mean, int squares) {
    floats sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        for (int k = 0; k < 4; k++) {
            const floats x = load(in + i + k * LANES) - mean;
            sums[k] = squares ? multiply_add(x, x, sums[k]) : sums[k] + x;
        }
    float rest = 0;
    for (; i < count; i++) rest += squares ? (in[i] - mean) * (in[i] - mean) : in[i] - mean;
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3])) + rest;
}

TARGET static void normalize(const struct norm *norm, const float *in, float *out, int64_t count) {
    if (!norm->present) return (void)memmove(out, in, count * sizeof *in);
    const float mean = norm->centered ? moment(in, count, 0, 0) / count : 0, offset = norm->offset;
    const float factor = 1 / sqrtf(moment(in, count, mean, 1) / count + norm->eps);
    const float *weight = norm->weight, *bias = norm->bias;
    for (int64_t i = 0; i < count; i += LANES) {
        floats x = (load_some(in + i, count - i) - mean) * factor;
        if (weight) x *= load_some(weight + i, count - i) + offset;
        if (bias) x += load_some(bias + i, count - i);
        save_some(out + i, x, count - i);
    }
}

VECTOR floats activated(enum activation kind, floats x) {
    switch (kind) {
    case SILU: return gated(x, x);
    case GELU: return gelu(x);
    case GELU_TANH: return gated(x, x * multiply_add(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case QUICK_GELU: return gated(x, 1.702f * x);
    case RELU: return larger(splat(0), x);
    default: return larger(splat(0), x) * larger(splat(0), x);
    }
}

VECTOR void activate_all(enum activation kind, const float *in, const float *factors, float *out, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        save(out + i, activated(kind, load(in + i)) * (factors ? load(factors + i) : splat(1)));
    if (i == count) return;
    const floats last = activated(kind, load_some(in + i, count - i));
    save_some(out + i, factors ? last * load_some(factors + i, count - i) : last, count - i);
}

TARGET static void activate(int64_t kind, const float *in, const float *factors, float *out, int64_t count) {
    if (kind == SILU) activate_all(SILU, in, factors, out, count);
    else if (kind == GELU) activate_all(GELU, in, factors, out, count);
    else if (kind == GELU_TANH) activate_all(GELU_TANH, in, factors, out, count);
    else activate_all(kind, in, factors, out, count);
}

// gpt-oss's activation. Each gate is followed by its factor.
TARGET static void activate_limited(float limit, float slope, const float *in, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        floats gate = splat(0), factor = gate;
        for (int64_t lane = 0; lane < min64(LANES, count - i); lane++)
            gate[lane] = in[2 * (i + lane)], factor[lane] = in[2 * (i + lane) + 1];
        gate = -larger(splat(-limit), -gate), factor = -larger(splat(-limit), -larger(splat(-limit), factor));
        save_some(out + i, gated(gate, slope * gate) * (factor + 1), count - i);
    }
}

VECTOR void turn(float *restrict first, float *restrict second, int64_t step, const float *restrict cosines,
                 const float *restrict sines, int64_t pairs) {
    for (int64_t i = 0; i < pairs; i++) {
        const float x = first[i * step], y = second[i * step];
        first[i * step] = x * cosines[i] - y * sines[i];
        second[i * step] = y * cosines[i] + x * sines[i];
    }
}

TARGET static void rotate(float *head, const float *cosines, const float *sines, int64_t pairs, int64_t neighbours) {
    if (neighbours) turn(head, head + 1, 2, cosines, sines, pairs);
    else turn(head, head + pairs, 1, cosines, sines, pairs);
}

TARGET static int store(const float *in, char *out, int64_t stride, int64_t count, int64_t half) {
    if (!half) {
        for (int64_t i = 0; i < count; i++) ((float *)out)[i * stride] = in[i];
        return 0;
    }
    floats peak = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const floats x = load_some(in + i, count - i);
        uint16_t halves[LANES], *to = (uint16_t *)out + i * stride;
        peak = larger(magnitude(x), peak);
        if (stride == 1 && i + LANES <= count) {
            save_halves(to, x);
            continue;
        }
        save_halves(halves, x);
        for (int64_t lane = 0; lane < min64(LANES, count - i); lane++) to[lane * stride] = halves[lane];
    }
    return peak_of(peak) > 65504;
}
