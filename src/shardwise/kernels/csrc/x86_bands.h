// A band is eight rows of a packed matrix, one for each lane. Every kernel sums a unit exactly, in integers, and then
// adds the units in order with `add_unit`. That is why they all give the same bits.
#pragma once

#include "x86_vectors.h"

enum { MAX_CHUNK = 48 }; // units whose scales are at hand at once

struct band {
    const uint8_t *rows[LANES];
    __m256 scales[MAX_CHUNK];
    __m256i zeros[MAX_CHUNK]; // of asymmetric matrices only
};

VECTOR __m256 add_unit(__m256 total, __m256i dots, __m256 weight_scales, float input_scale) {
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), _mm256_mul_ps(weight_scales, _mm256_set1_ps(input_scale)), total);
}

// Lanes past the end of the matrix repeat its last row.
VECTOR void find_rows(const uint8_t *first, int64_t stride, int64_t left, const uint8_t *rows[LANES]) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) rows[lane] = first + min64(lane, left - 1) * stride;
}

// Eight entries of each row, from `start` on, as one vector for each entry: scales if `size` is 2, zero points if 1.
VECTOR void transpose_entries(const uint8_t *const rows[LANES], int64_t start, int size, __m256i *out) {
    UNROLLED for (int half = 0; half < 2; half++) {
        __m256i v[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const uint8_t *low = rows[i] + (start + 4 * half) * size, *high = rows[i + 4] + (start + 4 * half) * size;
            if (size == 2)
                v[i] = _mm256_castps_si256(_mm256_cvtph_ps(_mm_unpacklo_epi64(load8(low), load8(high))));
            else
                v[i] = _mm256_cvtepu8_epi32(_mm256_castsi256_si128(_mm256_unpacklo_epi32(repeat4(low), repeat4(high))));
        }
        transpose_fours(v);
        UNROLLED for (int i = 0; i < 4; i++) out[4 * half + i] = v[i];
    }
}

VECTOR void load_entries(const uint8_t *first, int64_t stride, int64_t left, int size, int count, __m256i *out) {
    const uint8_t *rows[LANES];
    find_rows(first, stride, left, rows);
    if (count >= LANES) {
        for (int done = 0; done < count; done += LANES) {
            int start = min64(done, count - LANES); // the last step overlaps, rather than read past the end
            transpose_entries(rows, start, size, out + start);
        }
        return;
    }
    uint8_t padded[LANES][2 * LANES] = {{0}};
    for (int lane = 0; lane < LANES; lane++) {
        for (int i = 0; i < count * size; i++) padded[lane][i] = rows[lane][i];
        rows[lane] = padded[lane];
    }
    transpose_entries(rows, 0, size, out);
}

// Makes `units` units, from `first_unit` on, of the band that starts at `row` ready for use.
ROUTINE void open_band(const struct matrix *matrix, int64_t row, int64_t first_unit, int units, struct band *band) {
    int64_t left = matrix->rows - row, per_group = matrix->group_size / UNIT, group = first_unit;
    int groups = units;
    if (per_group > 1) {
        group = first_unit / per_group;
        groups = (first_unit + units - 1) / per_group - group + 1;
    }
    const uint8_t *codes = matrix->data + row * matrix->data_stride + first_unit * 4 * matrix->bits;
    find_rows(codes, matrix->data_stride, left, band->rows);
    const uint8_t *scales = matrix->scales + row * matrix->scale_stride + 2 * group;
    load_entries(scales, matrix->scale_stride, left, 2, groups, (__m256i *)band->scales);
    if (matrix->zeros)
        load_entries(matrix->zeros + row * matrix->zero_stride + group, matrix->zero_stride, left, 1, groups, band->zeros);
    if (per_group == 1) return;
    for (int unit = units - 1; unit > 0; unit--) {
        if ((group + groups - 1) * per_group > first_unit + unit) groups--;
        band->scales[unit] = band->scales[groups - 1];
        if (matrix->zeros) band->zeros[unit] = band->zeros[groups - 1];
    }
}

// The size of the fewest chunks of about equal size that cover `units`.
INLINE int chunk_size(int64_t units, int most) { return units <= most ? units : divide_up(units, divide_up(units, most)); }
