// What the files of the native library share. Python mirrors these structs in native.py.
#pragma once

#include <stdint.h>
#include <string.h>

#define ABI_VERSION 7
#define MAX_RANKS 64

enum dtype { F32, BF16, F16, F64 };

static inline int64_t dtype_size(int dtype) { return dtype == F64 ? 8 : dtype == F32 ? 4 : 2; }
static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The caller folds the bias corrections, the clipping and the loss scale into these.
struct adam {
    float grad_scale;
    float l2;    // weight decay added to the gradient
    float keep;  // what decoupled weight decay leaves of a weight
    float gain1; // 1 - beta1
    float beta2;
    float gain2; // 1 - beta2
    float step_size;
    float root_correction;
    float eps;
};

// Adam's moments in 8 bits, as moments.py describes them.
enum { MOMENT_BLOCK = 64 };
struct moments {
    int8_t *mean;
    float *mean_scales;
    uint8_t *variance;
    float *variance_scales;
    const float *dither; // for each place in a block
};

// The hot loops, compiled once for each instruction set.
struct loops {
    void (*adam)(const struct adam *, float *weight, const float *grad, float *mean, float *variance,
                 uint16_t *working, int working_dtype, int64_t count);
    double (*sum_squares)(const float *, int64_t count);
    void (*sum)(const void *const *terms, int term_count, int dtype, void *out, int64_t count, double scale,
                int accumulate);
    void (*adopt_edits)(float *master, const uint16_t *edited, int dtype, int64_t count);
    void (*copy)(char *target, char *second_target, const char *source, int64_t bytes);
    void (*unpack)(const struct moments *, int64_t start, int64_t count, float *mean, float *variance);
    void (*pack)(const struct moments *, int64_t start, int64_t count, const float *mean, const float *variance);
};

extern const struct loops *sw_loops;

// What sw_select allows beyond the loops above. Each level includes those before it, and AVX2 includes FMA and F16C.
enum instructions { USE_PORTABLE, USE_AVX2, USE_AVX512_VNNI };
extern enum instructions sw_instructions;
