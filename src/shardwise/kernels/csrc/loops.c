// The hot loops in plain C, and the choice of the instruction set that they run with.
#include <float.h>
#include <math.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "halves.h"

enum { TILE = 1024, LANES = 16 }; // a tile of floats stays in the first-level cache between passes

INLINE void adam_loop(const struct adam *settings, float *restrict weight, const float *restrict grad,
                      float *restrict mean, float *restrict variance, uint16_t *restrict working, int working_dtype,
                      int64_t count) {
    const struct adam s = *settings;
    for (int64_t start = 0; start < count; start += TILE) {
        int64_t stop = min64(count, start + TILE);
        for (int64_t i = start; i < stop; i++) {
            float g = grad[i] * s.grad_scale + s.l2 * weight[i];
            float m = mean[i] + s.gain1 * (g - mean[i]);
            float v = variance[i] * s.beta2 + s.gain2 * g * g;
            mean[i] = m;
            variance[i] = v;
            weight[i] = weight[i] * s.keep - s.step_size * m / (sqrtf(v) / s.root_correction + s.eps);
        }
        if (working_dtype == BF16)
            for (int64_t i = start; i < stop; i++) working[i] = to_bf16(weight[i]);
        if (working_dtype == F16)
            for (int64_t i = start; i < stop; i++) working[i] = to_f16(weight[i]);
    }
}

INLINE void unpack_loop(const struct moments *packed, int64_t start, int64_t count, float *restrict mean,
                        float *restrict variance) {
    for (int64_t at = start; at < start + count; at += MOMENT_BLOCK, mean += MOMENT_BLOCK, variance += MOMENT_BLOCK) {
        const float mean_scale = packed->mean_scales[at / MOMENT_BLOCK];
        const float variance_scale = packed->variance_scales[at / MOMENT_BLOCK];
        const int8_t *restrict mean_codes = packed->mean + at;
        const uint8_t *restrict variance_codes = packed->variance + at;
        for (int i = 0; i < MOMENT_BLOCK; i++) {
            const float root = mean_codes[i] * (1.0f / 127), fourth_root = variance_codes[i] * (1.0f / 255);
            mean[i] = root * fabsf(root) * mean_scale;
            variance[i] = fourth_root * fourth_root * (fourth_root * fourth_root) * variance_scale;
        }
    }
}

// By the bits, whose maximum the compiler vectorizes.
INLINE float largest_in_block(const float *values) {
    int32_t most = 0, bits;
    for (int i = 0; i < MOMENT_BLOCK; i++) {
        memcpy(&bits, values + i, sizeof bits);
        most = (bits & INT32_MAX) > most ? bits & INT32_MAX : most;
    }
    float largest;
    memcpy(&largest, &most, sizeof largest);
    return largest;
}

INLINE void pack_loop(const struct moments *packed, int64_t start, int64_t count, const float *restrict mean,
                      const float *restrict variance) {
    const float *restrict dither = packed->dither;
    for (int64_t at = start; at < start + count; at += MOMENT_BLOCK, mean += MOMENT_BLOCK, variance += MOMENT_BLOCK) {
        const float mean_scale = packed->mean_scales[at / MOMENT_BLOCK] = largest_in_block(mean);
        const float variance_scale = packed->variance_scales[at / MOMENT_BLOCK] = largest_in_block(variance);
        const float per_mean = 1 / (mean_scale > FLT_MIN ? mean_scale : FLT_MIN);
        const float per_variance = 1 / (variance_scale > FLT_MIN ? variance_scale : FLT_MIN);
        int8_t *restrict mean_codes = packed->mean + at;
        uint8_t *restrict variance_codes = packed->variance + at;
        for (int i = 0; i < MOMENT_BLOCK; i++) {
            const float code = sqrtf(fabsf(mean[i]) * per_mean) * 127 + dither[i];
            mean_codes[i] = (int32_t)copysignf(code < 127 ? code : 127, mean[i]);
        }
        for (int i = 0; i < MOMENT_BLOCK; i++) {
            const float code = sqrtf(sqrtf(variance[i] * per_variance)) * 255 + dither[i];
            const float least = variance[i] > 0 ? 1 : 0, raised = code > least ? code : least;
            variance_codes[i] = (int32_t)(raised < 255 ? raised : 255);
        }
    }
}

INLINE double sum_squares_loop(const float *restrict values, int64_t count) {
    double lanes[LANES] = {0}, total = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += (double)values[i + lane] * values[i + lane];
    for (; i < count; i++) total += (double)values[i] * values[i];
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
    return total;
}

INLINE void adopt_edits_loop(float *restrict master, const uint16_t *restrict edited, int dtype, int64_t count) {
    if (dtype == BF16)
        for (int64_t i = 0; i < count; i++)
            master[i] = to_bf16(master[i]) == edited[i] ? master[i] : from_bf16(edited[i]);
    if (dtype == F16)
        for (int64_t i = 0; i < count; i++)
            master[i] = to_f16(master[i]) == edited[i] ? master[i] : from_f16(edited[i]);
}

typedef char half_line __attribute__((vector_size(32), aligned(1), may_alias));

// Reads `source` once for both targets, of which the second may be null. It leaves them in the cache, where a peer or
// a matrix product reads them next.
INLINE void copy_loop(char *target, char *second_target, const char *source, int64_t bytes) {
    int64_t done = 0;
    for (; done + 64 <= bytes; done += 64) {
        __builtin_prefetch(source + done + 1024);
        half_line low = ((const half_line *)(source + done))[0], high = ((const half_line *)(source + done))[1];
        ((half_line *)(target + done))[0] = low;
        ((half_line *)(target + done))[1] = high;
        if (second_target) {
            ((half_line *)(second_target + done))[0] = low;
            ((half_line *)(second_target + done))[1] = high;
        }
    }
    memcpy(target + done, source + done, bytes - done);
    if (second_target) memcpy(second_target + done, source + done, bytes - done);
}

#define SAME(value) (value)
#define SUM_TILES(wide, narrow, widen)                                                       \
    for (int64_t start = 0; start < count; start += TILE) {                                  \
        int64_t size = min64(TILE, count - start);                                           \
        wide total[TILE], factor = scale, *restrict target = (wide *)out + start;            \
        const narrow *restrict term = (const narrow *)terms[0] + start;                      \
        for (int64_t i = 0; i < size; i++) total[i] = widen(term[i]);                        \
        for (int k = 1; k < term_count; k++) {                                               \
            term = (const narrow *)terms[k] + start;                                         \
            for (int64_t i = 0; i < size; i++) total[i] += widen(term[i]);                   \
        }                                                                                    \
        if (accumulate)                                                                      \
            for (int64_t i = 0; i < size; i++) target[i] += total[i] * factor;               \
        else                                                                                 \
            for (int64_t i = 0; i < size; i++) target[i] = total[i] * factor;                \
    }

// `out` holds doubles for F64 terms, and floats for the others.
INLINE void sum_loop(const void *const *terms, int term_count, int dtype, void *out, int64_t count, double scale,
                     int accumulate) {
    if (dtype == F32) SUM_TILES(float, float, SAME)
    if (dtype == BF16) SUM_TILES(float, uint16_t, from_bf16)
    if (dtype == F16) SUM_TILES(float, uint16_t, from_f16)
    if (dtype == F64) SUM_TILES(double, double, SAME)
}

#define COMPILE_LOOPS(name, target)                                                                                 \
    target static void name##_adam(const struct adam *settings, float *weight, const float *grad, float *mean,     \
                                   float *variance, uint16_t *working, int working_dtype, int64_t count) {         \
        adam_loop(settings, weight, grad, mean, variance, working, working_dtype, count);                          \
    }                                                                                                              \
    target static double name##_sum_squares(const float *values, int64_t count) {                                  \
        return sum_squares_loop(values, count);                                                                    \
    }                                                                                                              \
    target static void name##_sum(const void *const *terms, int term_count, int dtype, void *out, int64_t count,   \
                                  double scale, int accumulate) {                                                  \
        sum_loop(terms, term_count, dtype, out, count, scale, accumulate);                                         \
    }                                                                                                              \
    target static void name##_copy(char *first, char *second, const char *source, int64_t bytes) {                 \
        copy_loop(first, second, source, bytes);                                                                   \
    }                                                                                                              \
    target static void name##_adopt_edits(float *master, const uint16_t *edited, int dtype, int64_t count) {       \
        adopt_edits_loop(master, edited, dtype, count);                                                            \
    }                                                                                                              \
    target static void name##_unpack(const struct moments *packed, int64_t start, int64_t count, float *mean,      \
                                     float *variance) {                                                            \
        unpack_loop(packed, start, count, mean, variance);                                                         \
    }                                                                                                              \
    target static void name##_pack(const struct moments *packed, int64_t start, int64_t count, const float *mean,  \
                                   const float *variance) {                                                        \
        pack_loop(packed, start, count, mean, variance);                                                           \
    }                                                                                                              \
    static const struct loops name = {name##_adam, name##_sum_squares, name##_sum, name##_adopt_edits,             \
                                      name##_copy, name##_unpack, name##_pack};

COMPILE_LOOPS(portable, )
#ifdef __x86_64__
COMPILE_LOOPS(avx2, __attribute__((target("avx2"))))
COMPILE_LOOPS(avx512, __attribute__((target("avx512f,avx512bw,avx512vl"))))
#endif

const struct loops *sw_loops = &portable;
enum instructions sw_instructions = USE_PORTABLE;

static enum instructions instructions_beside(const struct loops *loops) {
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    if (loops != &portable && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_FMA && ecx & bit_F16C)
        return loops == &avx512 && __builtin_cpu_supports("avx512vnni") ? USE_AVX512_VNNI : USE_AVX2;
#endif
    (void)loops;
    return USE_PORTABLE;
}

int sw_abi_version(void) { return ABI_VERSION; }

// Returns 0, and changes nothing, if this processor lacks the instruction set.
int sw_select(const char *name) {
    const struct loops *chosen = strcmp(name, "portable") == 0 ? &portable : NULL;
#ifdef __x86_64__
    if (strcmp(name, "avx2") == 0 && __builtin_cpu_supports("avx2")) chosen = &avx2;
    if (strcmp(name, "avx512") == 0 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        chosen = &avx512;
#endif
    if (!chosen) return 0;
    sw_loops = chosen;
    sw_instructions = instructions_beside(chosen);
    return 1;
}
