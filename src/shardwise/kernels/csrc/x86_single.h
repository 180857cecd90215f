// One row of activations against a band, straight from the packed bytes: the kernel of decoding.
#pragma once

#include "x86_ahead.h"
#include "x86_bands.h"

// A plane of a unit, with each code's bits in their place in its own byte.
VECTOR __m256i spread_plane(const uint8_t *unit, int bits, int width) {
    if (!(bits & width)) return _mm256_setzero_si256();
    int low = plane_start(bits, width);
    const uint8_t *plane = unit + 4 * low;
    __m256i repeated = width == 4   ? _mm256_broadcastsi128_si256(load16(plane))
                       : width == 2 ? _mm256_broadcastq_epi64(load8(plane))
                                    : repeat4(plane);
    __m256i shifts = _mm256_and_si256(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(-width));
    return _mm256_slli_epi32(low_bits(_mm256_srlv_epi32(repeated, shifts), width), low);
}

VECTOR __m256i unit_codes(const uint8_t *unit, int bits) {
    if (bits == 8) return load32(unit);
    return spread_plane(unit, bits, 4) | spread_plane(unit, bits, 2) | spread_plane(unit, bits, 1);
}

VECTOR __m256i less_zeros(__m256i dots, const struct band *band, int unit, int bits, int symmetric, int32_t sum) {
    __m256i sums = _mm256_set1_epi32(sum);
    return _mm256_sub_epi32(dots, symmetric ? _mm256_slli_epi32(sums, bits - 1) : _mm256_mullo_epi32(sums, band->zeros[unit]));
}

// In each half, the totals of four rows.
VECTOR __m256i four_wide_dots(const uint8_t *const *rows, int64_t offset, int bits, __m256i even, __m256i odd) {
    __m256i v[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        __m256i codes = unit_codes(rows[i] + offset, bits);
        KEEP_ORDER(codes);
        v[i] = add_word_products(_mm256_madd_epi16(even_bytes(codes), even), odd_bytes(codes), odd);
    }
    __m256i first = _mm256_add_epi32(_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[0], v[1]));
    __m256i second = _mm256_add_epi32(_mm256_unpacklo_epi32(v[2], v[3]), _mm256_unpackhi_epi32(v[2], v[3]));
    return _mm256_add_epi32(_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second));
}

VECTOR __m256 single_wide(const struct band *band, int units, int bits, int symmetric, const struct wide *x,
                          __m256 total, struct ahead *ahead) {
    for (int64_t unit = 0; unit < units; unit++) {
        request(ahead, 4);
        __m256i even = load32(x[unit].codes), odd = load32(x[unit].codes + 16);
        __m256i first = four_wide_dots(band->rows, unit * 4 * bits, bits, even, odd);
        __m256i second = four_wide_dots(band->rows + 4, unit * 4 * bits, bits, even, odd);
        __m256i dots = _mm256_add_epi32(_mm256_blend_epi32(first, second, 0xF0), _mm256_permute2x128_si256(first, second, 0x21));
        total = add_unit(total, less_zeros(dots, band, unit, bits, symmetric, x[unit].sum), band->scales[unit], x[unit].scale);
    }
    return total;
}

// The totals of four rows for one unit in the low half and, if `both`, for the next in the high half. `front` and
// `back` hold the first and the last 16 activations of each. No 16-bit sum has more than 16 products of 15 * 127.
VECTOR __m256i four_narrow_dots(const uint8_t *const *rows, int64_t offset, int bits, int both, __m256i front, __m256i back) {
    __m256i v[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        const uint8_t *unit = rows[i] + offset;
        __m256i early, late;
        if (bits == 4) {
            __m256i bytes = both ? load32(unit) : _mm256_broadcastsi128_si256(load16(unit));
            KEEP_ORDER(bytes);
            early = low_bits(bytes, 4);
            late = low_bits(_mm256_srli_epi16(bytes, 4), 4);
        } else {
            __m256i first = unit_codes(unit, bits), second = both ? unit_codes(unit + 4 * bits, bits) : first;
            early = low_halves(first, second);
            late = high_halves(first, second);
        }
        v[i] = add_word_pairs(_mm256_add_epi16(_mm256_maddubs_epi16(early, front), _mm256_maddubs_epi16(late, back)));
    }
    __m256i first = add_word_pairs(_mm256_packs_epi32(v[0], v[1])), second = add_word_pairs(_mm256_packs_epi32(v[2], v[3]));
    return add_word_pairs(_mm256_packs_epi32(first, second));
}

VECTOR __m256 add_narrow_units(const struct band *band, int64_t unit, int both, int bits, int symmetric,
                               const struct narrow *x, __m256 total) {
    __m256i front = halves(load16(x[unit].codes), load16(x[unit + both].codes));
    __m256i back = halves(load16(x[unit].codes + 16), load16(x[unit + both].codes + 16));
    __m256i first = four_narrow_dots(band->rows, unit * 4 * bits, bits, both, front, back);
    __m256i second = four_narrow_dots(band->rows + 4, unit * 4 * bits, bits, both, front, back);
    UNROLLED for (int i = 0; i <= both; i++, unit++) {
        __m256i dots = i ? high_halves(first, second) : low_halves(first, second);
        total = add_unit(total, less_zeros(dots, band, unit, bits, symmetric, x[unit].sum), band->scales[unit], x[unit].scale);
    }
    return total;
}

VECTOR __m256 single_narrow(const struct band *band, int units, int bits, int symmetric, const struct narrow *x,
                            __m256 total, struct ahead *ahead) {
    int64_t unit = 0;
    for (; unit + 2 <= units; unit += 2) {
        request(ahead, 4);
        total = add_narrow_units(band, unit, 1, bits, symmetric, x, total);
    }
    if (unit == units) return total;
    request(ahead, 2);
    return add_narrow_units(band, unit, 0, bits, symmetric, x, total);
}

VECTOR void multiply_singly(const struct tile *tile, int bits, tile_sums *sums) {
    const struct matrix *matrix = tile->matrix;
    int symmetric = !matrix->zeros;
    for (int output = 0; output < tile->outputs; output += LANES) {
        int64_t row = tile->first_output + output, requests = tile->inputs * tile->units * (bits <= NARROW_BITS ? 2 : 4);
        struct ahead ahead = look_ahead(matrix, row + AHEAD, LANES, requests);
        for (int64_t start = 0, chunk = MAX_CHUNK; start < tile->units; start += chunk) {
            int units = min64(chunk, tile->units - start);
            struct band band;
            open_band(matrix, row, start, units, &band);
            for (int input = 0; input < tile->inputs; input++) {
                int64_t first = input * tile->units + start;
                __m256 total = start ? _mm256_load_ps(sums[input] + output) : _mm256_setzero_ps();
                if (bits <= NARROW_BITS)
                    total = single_narrow(&band, units, bits, symmetric, tile->narrow + first, total, &ahead);
                else
                    total = single_wide(&band, units, bits, symmetric, tile->wide + first, total, &ahead);
                _mm256_store_ps(sums[input] + output, total);
            }
        }
    }
}
