// Tiles in plain C, in loops that compilers vectorize.
#include "tiles.h"

enum { PARTIALS = 16 };

INLINE float quantize_unit(const float *row, int64_t columns, int64_t unit, float limit, int32_t *restrict codes) {
    float values[UNIT], scale;
    float_unit((const uint8_t *)row, F32, columns, unit, values);
    int32_t largest = 0;
    for (int i = 0; i < UNIT; i++) {
        int32_t magnitude = bits_of(values[i]) & 0x7FFFFFFF;
        largest = magnitude > largest ? magnitude : largest;
    }
    if (activation_scale(largest, limit, &scale)) {
        float inverse = limit / float_of(largest);
        for (int i = 0; i < UNIT; i++) codes[i] = nearest(values[i] * inverse);
    } else {
        memset(codes, 0, UNIT * sizeof *codes);
    }
    return scale;
}

#define PREPARE(kind, limit)                                                             \
    static void prepare_##kind(const float *values, int64_t columns, struct kind *out) { \
        for (int64_t unit = 0; unit * UNIT < columns; unit++) {                          \
            int32_t codes[UNIT];                                                         \
            out[unit].scale = quantize_unit(values, columns, unit, limit, codes);        \
            for (int i = 0; i < UNIT; i++) out[unit].codes[i] = codes[i];                \
        }                                                                                \
    }
PREPARE(narrow, NARROW_LIMIT)
PREPARE(wide, WIDE_LIMIT)

INLINE void packed_row(const struct tile *tile, int bits, int output, float *sums) {
    const struct matrix *matrix = tile->matrix;
    int64_t row = row_of(tile, output), unit = 0;
    for (int64_t group = 0; unit < tile->units; group++) {
        float scale = from_f16(half_at(matrix->scales + row * matrix->scale_stride, group));
        int16_t zero = matrix->zeros ? matrix->zeros[row * matrix->zero_stride + group] : 1 << (bits - 1);
        for (int64_t end = min64(tile->units, unit + matrix->group_size / UNIT); unit < end; unit++) {
            uint8_t codes[UNIT];
            int16_t weights[UNIT];
            unpack_unit(matrix->data + row * matrix->data_stride + unit * 4 * bits, bits, codes);
            for (int i = 0; i < UNIT; i++) weights[i] = codes[i] - zero;
            for (int input = 0; input < tile->inputs; input++) {
                const struct narrow *narrow = tile->narrow + input * tile->units + unit;
                int32_t dot = 0;
                if (bits <= NARROW_BITS) {
#pragma GCC unroll 1
                    for (int i = 0; i < UNIT; i++) dot += weights[i] * (int16_t)narrow->codes[i];
                    sums[input * tile->width + output] += dot * (scale * narrow->scale);
                } else {
                    const struct wide *wide = tile->wide + input * tile->units + unit;
#pragma GCC unroll 1
                    for (int i = 0; i < UNIT; i++) dot += weights[i] * wide->codes[i];
                    sums[input * tile->width + output] += dot * (scale * wide->scale);
                }
            }
        }
    }
}

static void packed(const struct tile *tile, float *sums) {
    memset(sums, 0, tile->inputs * tile->width * sizeof *sums);
    int bits = tile->matrix->bits;
    for (int output = 0; output < tile->outputs; output++) {
        if (bits == 8)
            packed_row(tile, 8, output, sums);
        else if (bits == 4)
            packed_row(tile, 4, output, sums);
        else
            packed_row(tile, bits, output, sums);
    }
}

static float dot_floats(const float *restrict first, const float *restrict second, int64_t count) {
    float lanes[PARTIALS] = {0}, total = 0;
    int64_t i = 0;
    for (; i + PARTIALS <= count; i += PARTIALS)
        for (int lane = 0; lane < PARTIALS; lane++) lanes[lane] += first[i + lane] * second[i + lane];
    for (; i < count; i++) total += first[i] * second[i];
    for (int lane = 0; lane < PARTIALS; lane++) total += lanes[lane];
    return total;
}

static void floats(const struct tile *tile, float *sums) {
    enum { CHUNK = 1024 };
    const struct matrix *matrix = tile->matrix;
    memset(sums, 0, tile->inputs * tile->width * sizeof *sums);
    for (int output = 0; output < tile->outputs; output++) {
        const uint8_t *row = matrix->data + row_of(tile, output) * matrix->data_stride;
        for (int64_t start = 0; start < matrix->columns; start += CHUNK) {
            int64_t count = min64(CHUNK, matrix->columns - start);
            float weights[CHUNK];
            widen_floats(row + start * dtype_size(matrix->dtype), matrix->dtype, count, weights);
            for (int input = 0; input < tile->inputs; input++) {
                const float *values = tile->values + input * tile->value_stride + start;
                sums[input * tile->width + output] += dot_floats(weights, values, count);
            }
        }
    }
}

const struct tile_kernels sw_tiles_portable = {prepare_narrow, prepare_wide, packed, floats};
