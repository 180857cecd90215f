// y = x W^T + bias, for float32 activations and packed or float weights. Nothing here allocates or checks shapes.
// An output depends only on its row of x and its row of W: not on the other rows, nor on the threads.
#pragma once

#include "../team.h"

// Mirrored by `Matrix` in matrices.py. No pointer needs to be aligned.
struct matrix {
    const uint8_t *data;     // codes, or floats
    const uint8_t *scales;   // float16; null for floats
    const uint8_t *zeros;    // null for floats and for symmetric codes
    int64_t rows, columns;   // out_features and in_features
    int64_t data_stride, scale_stride, zero_stride; // bytes from one row to the next
    int32_t bits;            // 2 to 8, or 0 for floats
    int32_t group_size;
    int32_t dtype;           // of floats: F32, BF16 or F16
};

struct product {
    const struct matrix *matrix;
    const float *bias;  // [matrix->rows], or null
    float *out;         // [input rows, matrix->rows]; overlaps neither the input nor another product's output
    int64_t out_stride; // in floats
    int32_t accumulate; // add to `out` instead of overwriting it
    float gain;         // multiplies the product with its bias, unless it is 0
};

struct input {
    const float *values;           // [rows, columns]
    int64_t rows, columns, stride; // the stride is in floats
    void *scratch;                 // sw_scratch_bytes(rows, columns) bytes, with any alignment
};

// Never shrinks when `rows` or `columns` grows.
int64_t sw_scratch_bytes(int64_t rows, int64_t columns);

// Runs `count` products that share an input, in at most two phases. Their formats may differ. With a null team it
// runs on the calling thread, and may be called from inside an item of work.
void sw_multiply(struct team *, const struct input *, const struct product *, int count);

// The two halves of sw_multiply, for a caller that prepares each row in the phase that computes it. Different rows
// may be prepared at the same time.
void sw_prepare_row(const struct input *, int64_t row, const struct product *, int count);
void sw_multiply_prepared(struct team *, const struct input *, const struct product *, int count);

// Each product has an input of its own, whose rows have been prepared. The matrices are of one height.
void sw_multiply_each(struct team *, const struct input *, const struct product *, int count);

// One row of a matrix as `columns` floats, as an embedding needs it.
void sw_matrix_row(const struct matrix *, int64_t row, float *out);
// All of them, back to back.
void sw_dequantize(const struct matrix *, float *out, int threads);

// One product of contiguous rows, in a region of its own. It alone allocates, and returns 0 if that fails.
int sw_linear(const struct matrix *, const float *bias, const float *x, int64_t rows, float *out, int threads);
