// Arithmetic on vectors of LANES floats. The including file gives the type and what differs between instruction sets.
#pragma once

#include <math.h>

typedef int32_t integers __attribute__((vector_size(sizeof(floats))));
typedef uint32_t naturals __attribute__((vector_size(sizeof(floats))));

VECTOR floats load(const void *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}

VECTOR void save(void *to, floats value) { memcpy(to, &value, sizeof value); }

// These two touch only the first `count` floats, if that is less than a vector.
VECTOR floats load_some(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    float padded[LANES] = {0};
    memcpy(padded, from, count * sizeof *from);
    return load(padded);
}

VECTOR void save_some(float *to, floats value, int64_t count) {
    if (count >= LANES) return save(to, value);
    float padded[LANES];
    save(padded, value);
    memcpy(to, padded, count * sizeof *to);
}

VECTOR floats choose(integers mask, floats yes, floats no) {
    return (floats)((mask & (integers)yes) | (~mask & (integers)no));
}

VECTOR floats magnitude(floats x) { return (floats)((integers)x & INT32_MAX); }

VECTOR floats counting_from(float first) {
    static const float steps[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return load(steps) + first;
}

VECTOR float sum_of(floats x) {
    float lanes[LANES];
    save(lanes, x);
    for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

VECTOR float peak_of(floats x) {
    float lanes[LANES];
    save(lanes, x);
    for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++)
            lanes[lane] = lanes[lane] > lanes[lane + half] ? lanes[lane] : lanes[lane + half];
    return lanes[0];
}

// For x up to 88. Below 1e-30 it gives 0, so that what it multiplies stays clear of slow subnormal numbers.
VECTOR floats exponential(floats x) {
    const floats shift = splat(0x1.8p23f + 127); // adding it rounds, and leaves the exponent in the lowest bits
    const floats shifted = multiply_add(x, splat(1.44269504f), shift), power = shifted - shift;
    const floats rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x));
    floats series = splat(1.0f / 720);
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    for (int term = 0; term < 6; term++) series = multiply_add(series, rest, splat(terms[term]));
    return (floats)(~(x < -69.0f) & (integers)(series * (floats)((naturals)shifted << 23)));
}

// x * sigmoid(gate)
VECTOR floats gated(floats x, floats gate) { return x / (1.0f + exponential(-larger(splat(-69), gate))); }

// Abramowitz and Stegun's 7.1.26 gives the normal distribution's tail to 1e-7.
VECTOR floats gelu(floats x) {
    const floats t = 1.0f / multiply_add(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1));
    floats series = splat(1.061405429f);
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    for (int term = 0; term < 4; term++) series = multiply_add(series, t, splat(terms[term]));
    const floats tail = 0.5f * t * series * exponential(-0.5f * x * x);
    return x * choose(x < 0.0f, tail, 1.0f - tail);
}
