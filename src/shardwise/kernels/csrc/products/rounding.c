// Quantizes weights to exactly the bytes of formats.quantize. Each lane of a vector tries another scale.
#include <math.h>
#include <stdatomic.h>

#include "product.h"
#include "units.h"

enum { TRIALS = 8, ROWS_PER_ITEM = 8 };

#define LARGEST_SCALE 65504.0f

struct rounding {
    const struct matrix *source, *target;
    const float *spans; // [TRIALS]
    _Atomic int refused;
};

struct trials {
    float scale[TRIALS], inverse[TRIALS], zero[TRIALS], lowest[TRIALS], highest[TRIALS];
};

INLINE float smaller(float a, float b) { return a < b ? a : b; }
INLINE float larger(float a, float b) { return a > b ? a : b; }

INLINE float step_of(const struct trials *trials, int trial, float value) {
    return nearest(smaller(larger(value * trials->inverse[trial], trials->lowest[trial]), trials->highest[trial]));
}

// Returns 0 if a value is not finite, or the scale would be too large.
INLINE int plan_trials(const struct rounding *job, const uint8_t *row, int64_t first, int64_t end,
                       struct trials *trials) {
    // Floats of one sign are ordered as their bits are, and integers need no care for NaN.
    int32_t above = 0;
    uint32_t below = 1u << 31;
    for (int64_t unit = first; unit < end; unit++) {
        float values[UNIT];
        float_unit(row, job->source->dtype, job->source->columns, unit, values);
#pragma GCC unroll 1
        for (int i = 0; i < UNIT; i++) {
            uint32_t bits = bits_of(values[i]);
            above = (int32_t)bits > above ? (int32_t)bits : above;
            below = bits > below ? bits : below;
        }
    }
    int bits = job->target->bits, symmetric = !job->target->zeros;
    float high = float_of(above), depth = float_of(below << 1 >> 1);
    float reach = symmetric ? larger(high, depth) : high + depth;
    if (!isfinite(high + depth) || reach / job->spans[0] > LARGEST_SCALE) return 0;
    float sign = symmetric && high > depth ? -1 : 1, top = (1 << bits) - 1, bottom = symmetric && bits == 8;
    float middle = 1 << (bits - 1), least_zero = symmetric ? middle : 0, most_zero = symmetric ? middle : top;
#pragma GCC unroll 1
    for (int trial = 0; trial < TRIALS; trial++) {
        float wanted = smaller(reach / job->spans[trial], LARGEST_SCALE);
        uint16_t half = to_f16(wanted);
        float scale = from_f16(half + (from_f16(half) < wanted)) * sign, inverse = scale == 0 ? 0 : 1 / scale;
        float zero = nearest(smaller(larger(depth * inverse, least_zero), most_zero));
        trials->scale[trial] = scale;
        trials->inverse[trial] = inverse;
        trials->zero[trial] = zero;
        trials->lowest[trial] = bottom - zero;
        trials->highest[trial] = top - zero;
    }
    return 1;
}

INLINE int best_trial(const struct matrix *source, const uint8_t *row, int64_t first, int64_t end,
                      const struct trials *trials) {
    float errors[8][TRIALS] = {{0}}; // eight partial sums, in the twin's order
    for (int64_t unit = first; unit < end; unit++) {
        float values[UNIT];
        float_unit(row, source->dtype, source->columns, unit, values);
#pragma GCC unroll 1
        for (int i = 0; i < UNIT; i++)
#pragma GCC unroll 1
            for (int trial = 0; trial < TRIALS; trial++) {
                float error = step_of(trials, trial, values[i]) * trials->scale[trial] - values[i];
                errors[i % 8][trial] += error * error * fabsf(values[i]);
            }
    }
    for (int half = 4; half; half /= 2)
        for (int i = 0; i < half; i++)
#pragma GCC unroll 1
            for (int trial = 0; trial < TRIALS; trial++) errors[i][trial] += errors[i + half][trial];
    int best = 0;
    for (int trial = 1; trial < TRIALS; trial++) best = errors[0][trial] < errors[0][best] ? trial : best;
    return best;
}

INLINE int round_row(const struct rounding *job, int64_t index) {
    const struct matrix *source = job->source, *target = job->target;
    const uint8_t *row = source->data + index * source->data_stride;
    uint8_t *packed = (uint8_t *)target->data + index * target->data_stride;
    int64_t units = divide_up(source->columns, UNIT), per_group = target->group_size / UNIT;
    for (int64_t group = 0, first = 0; first < units; group++, first += per_group) {
        int64_t end = min64(units, first + per_group);
        struct trials trials;
        if (!plan_trials(job, row, first, end, &trials)) return 0;
        int best = best_trial(source, row, first, end, &trials);
        uint16_t scale = to_f16(trials.scale[best]);
        memcpy((uint8_t *)target->scales + index * target->scale_stride + 2 * group, &scale, sizeof scale);
        if (target->zeros) ((uint8_t *)target->zeros)[index * target->zero_stride + group] = trials.zero[best];
        for (int64_t unit = first; unit < end; unit++) {
            float values[UNIT];
            uint8_t codes[UNIT];
            float_unit(row, source->dtype, source->columns, unit, values);
            for (int i = 0; i < UNIT; i++) codes[i] = (int32_t)(step_of(&trials, best, values[i]) + trials.zero[best]);
            pack_unit(codes, target->bits, packed + unit * 4 * target->bits);
        }
    }
    return 1;
}

#define COMPILE_ROUNDING(name, target)                                                            \
    target static void name(void *context, int64_t item, int thread) {                            \
        (void)thread;                                                                             \
        struct rounding *job = context;                                                           \
        int64_t end = min64(job->source->rows, (item + 1) * ROWS_PER_ITEM);                       \
        for (int64_t row = item * ROWS_PER_ITEM; row < end; row++)                                \
            if (!round_row(job, row)) job->refused = 1;                                           \
    }
COMPILE_ROUNDING(round_portable, )
#ifdef __x86_64__
COMPILE_ROUNDING(round_avx2, __attribute__((target("avx2"))))
#endif

// Writes through the pointers of `target`. Returns 0 if some group cannot be quantized.
int sw_quantize(const struct matrix *source, const struct matrix *target, const float *spans, int threads) {
    struct rounding job = {source, target, spans, 0};
    void (*work)(void *, int64_t, int) = round_portable;
#ifdef __x86_64__
    if (sw_instructions >= USE_AVX2) work = round_avx2;
#endif
    sw_spread_once(threads, divide_up(source->rows, ROWS_PER_ITEM), work, &job);
    return !job.refused;
}
