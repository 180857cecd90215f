// A band is eight rows of a packed matrix, one for each lane. Every kernel sums a unit exactly, in integers, and then
// adds the units in order with `add_unit`. That is why they all give the same bits.
#pragma once

#include "vectors.h"

enum { MAX_CHUNK = 80 }; // units whose scales are at hand at once

struct band {
    const uint8_t *rows[LANES];
    __m128i scales[MAX_CHUNK], zeros[MAX_CHUNK]; // 16 bits for each lane; a symmetric matrix leaves the zeros unset
};

VECTOR __m256 scales_of(const struct band *band, int64_t unit) { return _mm256_cvtph_ps(band->scales[unit]); }
VECTOR __m256i zeros_of(const struct band *band, int64_t unit) { return _mm256_cvtepu16_epi32(band->zeros[unit]); }

VECTOR __m256 add_unit(__m256 total, __m256i dots, __m256 weight_scales, float input_scale) {
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), _mm256_mul_ps(weight_scales, _mm256_set1_ps(input_scale)), total);
}

// Eight entries of each row, from `start` on, as one vector for each entry: scales if `size` is 2, zero points if 1.
VECTOR void transpose_entries(const uint8_t *const rows[LANES], int64_t start, int size, __m128i *out) {
    __m256i v[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        const uint8_t *low = rows[i] + start * size, *high = rows[i + 4] + start * size;
        v[i] = size == 2 ? halves(load16(low), load16(high))
                         : _mm256_cvtepu8_epi16(_mm_unpacklo_epi64(load8(low), load8(high)));
    }
    __m256i low01 = _mm256_unpacklo_epi16(v[0], v[1]), high01 = _mm256_unpackhi_epi16(v[0], v[1]);
    __m256i low23 = _mm256_unpacklo_epi16(v[2], v[3]), high23 = _mm256_unpackhi_epi16(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi32(low01, low23);
    v[1] = _mm256_unpackhi_epi32(low01, low23);
    v[2] = _mm256_unpacklo_epi32(high01, high23);
    v[3] = _mm256_unpackhi_epi32(high01, high23);
    UNROLLED for (int i = 0; i < 4; i++) store32(out + 2 * i, _mm256_permute4x64_epi64(v[i], 0xD8));
}

VECTOR void prefetch_lanes(const uint8_t *const rows[LANES], int64_t offset) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) prefetch((uintptr_t)rows[lane] + offset);
}

// Lanes past the tile's last output repeat it.
VECTOR void find_rows(const struct tile *tile, int output, const uint8_t *data, int64_t stride,
                      const uint8_t *rows[LANES]) {
    const uint8_t *first = data + row_of(tile, output) * stride;
    int64_t step = tile->lane_step * stride;
    if (output + LANES <= tile->outputs) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) rows[lane] = first + lane * step;
    } else {
        UNROLLED for (int lane = 0; lane < LANES; lane++) rows[lane] = data + row_of(tile, output + lane) * stride;
    }
}

VECTOR void load_entries(const struct tile *tile, int output, const uint8_t *data, int64_t stride, int size, int count,
                         __m128i *out) {
    const uint8_t *rows[LANES];
    find_rows(tile, output, data, stride, rows);
    uint8_t padded[LANES][16];
    if (count < 8) {
        memset(padded, 0, sizeof padded);
        UNROLLED for (int lane = 0; lane < LANES; lane++) rows[lane] = memcpy(padded[lane], rows[lane], count * size);
        count = 8;
    }
    for (int done = 0; done < count; done += 8) {
        int64_t start = min64(done, count - 8); // the last step overlaps, rather than read past the end
        transpose_entries(rows, start, size, out + start);
    }
}

// Makes `units` units, from `first_unit` on, of the band that starts at `output` ready for use.
ROUTINE void open_band(const struct tile *tile, int output, int64_t first_unit, int units, struct band *band) {
    const struct matrix *matrix = tile->matrix;
    int64_t per_group = matrix->group_size / UNIT, group = first_unit;
    int groups = units;
    if (per_group > 1) {
        group = first_unit / per_group;
        groups = (first_unit + units - 1) / per_group - group + 1;
    }
    find_rows(tile, output, matrix->data + first_unit * 4 * matrix->bits, matrix->data_stride, band->rows);
    load_entries(tile, output, matrix->scales + 2 * group, matrix->scale_stride, 2, groups, band->scales);
    if (matrix->zeros) load_entries(tile, output, matrix->zeros + group, matrix->zero_stride, 1, groups, band->zeros);
    if (per_group == 1) return;
    for (int unit = units - 1; unit > 0; unit--) {
        if ((group + groups - 1) * per_group > first_unit + unit) groups--;
        band->scales[unit] = band->scales[groups - 1];
        if (matrix->zeros) band->zeros[unit] = band->zeros[groups - 1];
    }
}
