// Float weights, read where they lie. Each output has one vector of partial sums, whatever the number of inputs.
#pragma once

#include "ahead.h"

enum { FLOAT_OUTPUTS = 4, FLOAT_INPUTS = 3 };

typedef __m256 float_partials[FLOAT_INPUTS][FLOAT_OUTPUTS];

VECTOR __m256 load_weights(const uint8_t *source, int dtype) {
    if (dtype == F32) return _mm256_castsi256_ps(load32(source));
    if (dtype == F16) return _mm256_cvtph_ps(load16(source));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load16(source)), 16));
}

VECTOR void add_floats(const uint8_t *const *rows, int dtype, const float *x, int64_t stride, int inputs,
                       int64_t column, float_partials partials) {
    __m256 values[FLOAT_INPUTS];
    UNROLLED for (int input = 0; input < inputs; input++) values[input] = _mm256_loadu_ps(x + input * stride + column);
    UNROLLED for (int output = 0; output < FLOAT_OUTPUTS; output++) {
        __m256 weights = load_weights(rows[output] + column * dtype_size(dtype), dtype);
        KEEP_ORDER(weights);
        UNROLLED for (int input = 0; input < inputs; input++)
            partials[input][output] = _mm256_fmadd_ps(weights, values[input], partials[input][output]);
    }
}

// The last columns of the rows, padded with zeros to a whole vector.
struct float_ends {
    float weights[DEEP_BANDS * LANES][LANES], values[TILE_INPUTS][LANES];
};

VECTOR void multiply_float_block(const struct tile *tile, int dtype, int output, int first_input, int inputs,
                                 const struct float_ends *ends, float *sums, struct ahead *plan) {
    const struct matrix *matrix = tile->matrix;
    const uint8_t *rows[FLOAT_OUTPUTS];
    UNROLLED for (int i = 0; i < FLOAT_OUTPUTS; i++)
        rows[i] = matrix->data + row_of(tile, output + i) * matrix->data_stride;
    const float *x = tile->values + first_input * tile->value_stride;
    float_partials partials;
    UNROLLED for (int i = 0; i < inputs * FLOAT_OUTPUTS; i++)
        partials[i / FLOAT_OUTPUTS][i % FLOAT_OUTPUTS] = _mm256_setzero_ps();
    struct ahead ahead = *plan;
    for (int64_t column = 0; column + LANES <= matrix->columns; column += LANES) {
        request(&ahead, 1);
        add_floats(rows, dtype, x, tile->value_stride, inputs, column, partials);
    }
    *plan = ahead;
    if (matrix->columns % LANES) {
        UNROLLED for (int i = 0; i < FLOAT_OUTPUTS; i++) rows[i] = (const uint8_t *)ends->weights[output + i];
        add_floats(rows, F32, (const float *)ends->values + first_input * LANES, LANES, inputs, 0, partials);
    }
    UNROLLED for (int input = 0; input < inputs; input++) {
        const __m256 *p = partials[input];
        __m256 totals = _mm256_hadd_ps(_mm256_hadd_ps(p[0], p[1]), _mm256_hadd_ps(p[2], p[3]));
        float *target = sums + (first_input + input) * tile->width + output;
        _mm_store_ps(target, _mm256_castps256_ps128(totals) + _mm256_extractf128_ps(totals, 1));
    }
}

VECTOR void multiply_floats(const struct tile *tile, int dtype, const struct float_ends *ends, float *sums) {
    int64_t requests = divide_up(tile->inputs, FLOAT_INPUTS) * divide_up(tile->matrix->columns, LANES);
    for (int output = 0; output < tile->outputs; output += FLOAT_OUTPUTS) {
        struct ahead ahead = {(uintptr_t)tile, 0};
        if (tile->inputs > FEW_INPUTS)
            ahead = look_ahead(tile->matrix, tile->first_row + output + FLOAT_OUTPUTS, FLOAT_OUTPUTS, requests);
        int input = 0;
        for (; input + 3 <= tile->inputs; input += 3)
            multiply_float_block(tile, dtype, output, input, 3, ends, sums, &ahead);
        if (tile->inputs - input == 2) multiply_float_block(tile, dtype, output, input, 2, ends, sums, &ahead);
        if (tile->inputs - input == 1) multiply_float_block(tile, dtype, output, input, 1, ends, sums, &ahead);
    }
}

static void copy_ends(const struct tile *tile, struct float_ends *ends) {
    const struct matrix *matrix = tile->matrix;
    int64_t count = matrix->columns % LANES, start = matrix->columns - count;
    memset(ends, 0, sizeof *ends);
    for (int output = 0; output < tile->outputs; output++) {
        const uint8_t *row = matrix->data + row_of(tile, output) * matrix->data_stride;
        widen_floats(row + start * dtype_size(matrix->dtype), matrix->dtype, count, ends->weights[output]);
    }
    for (int input = 0; input < tile->inputs; input++)
        memcpy(ends->values[input], tile->values + input * tile->value_stride + start, count * sizeof(float));
}

ROUTINE void floats(const struct tile *tile, float *sums) {
    struct float_ends ends;
    if (tile->matrix->columns % LANES) copy_ends(tile, &ends);
    if (tile->matrix->dtype == F32) multiply_floats(tile, F32, &ends, sums);
    if (tile->matrix->dtype == BF16) multiply_floats(tile, BF16, &ends, sums);
    if (tile->matrix->dtype == F16) multiply_floats(tile, F16, &ends, sums);
}
