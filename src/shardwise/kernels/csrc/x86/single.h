// One row of activations against a band, straight from the packed bytes: the kernel of decoding.
#pragma once

#include "bands.h"

enum { CODES_AHEAD = 320, SCALES_AHEAD = 192 }; // how many bytes ahead of each lane are prefetched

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

// The units of one row of activations, and of a band whose scales and zero points start at `entry`.
struct pairing {
    const struct band *band;
    const struct narrow *narrow;
    const struct wide *wide;
    int64_t entry, units;
    int bits, symmetric;
};

// Adds a unit to the total, given its dot products with the codes as they are stored.
VECTOR __m256 add_stored_unit(struct pairing p, int64_t unit, __m256i dots, __m256 total) {
    int narrow = p.bits <= NARROW_BITS;
    __m256i sum = repeat4(narrow ? &p.narrow[unit].sum : &p.wide[unit].sum);
    sum = p.symmetric ? _mm256_slli_epi32(sum, p.bits - 1) : _mm256_mullo_epi32(sum, zeros_of(p.band, p.entry + unit));
    float scale = narrow ? p.narrow[unit].scale : p.wide[unit].scale;
    return add_unit(total, _mm256_sub_epi32(dots, sum), scales_of(p.band, p.entry + unit), scale);
}

VECTOR __m256i wide_dots(struct pairing p, int64_t unit) {
    int64_t offset = unit * 4 * p.bits;
    prefetch_lanes(p.band->rows, offset + CODES_AHEAD);
    __m256i even = load32(p.wide[unit].codes), odd = load32(p.wide[unit].codes + 16);
    __m256i first = four_wide_dots(p.band->rows, offset, p.bits, even, odd);
    __m256i second = four_wide_dots(p.band->rows + 4, offset, p.bits, even, odd);
    return _mm256_add_epi32(_mm256_blend_epi32(first, second, 0xF0), _mm256_permute2x128_si256(first, second, 0x21));
}

// Each turn adds the last turn's unit: its own would make too long a chain for the processor to overlap.
VECTOR __m256 add_wide_units(struct pairing p, __m256 total) {
    __m256i last = wide_dots(p, 0);
    for (int64_t unit = 1; unit < p.units; unit++) {
        __m256i dots = wide_dots(p, unit);
        total = add_stored_unit(p, unit - 1, last, total);
        last = dots;
    }
    return add_stored_unit(p, p.units - 1, last, total);
}

// The totals of four rows for one unit in the low half and, if `both`, for the next in the high half. `front` and
// `back` hold the first and the last 16 activations of each. No 16-bit sum has more than 16 products of 15 * 127.
VECTOR __m256i four_narrow_dots(const uint8_t *const *rows, int64_t offset, int bits, int both, __m256i front,
                                __m256i back) {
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
        v[i] = _mm256_add_epi16(_mm256_maddubs_epi16(early, front), _mm256_maddubs_epi16(late, back));
    }
    __m256i first = _mm256_add_epi16(_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[0], v[1]));
    __m256i second = _mm256_add_epi16(_mm256_unpacklo_epi32(v[2], v[3]), _mm256_unpackhi_epi32(v[2], v[3]));
    return add_word_pairs(_mm256_add_epi16(_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second)));
}

struct two_units {
    __m256i first, second;
};

VECTOR struct two_units narrow_dots(struct pairing p, int64_t unit, int both) {
    int64_t offset = unit * 4 * p.bits;
    prefetch_lanes(p.band->rows, offset + CODES_AHEAD);
    __m256i front = halves(load16(p.narrow[unit].codes), load16(p.narrow[unit + both].codes));
    __m256i back = halves(load16(p.narrow[unit].codes + 16), load16(p.narrow[unit + both].codes + 16));
    __m256i first = four_narrow_dots(p.band->rows, offset, p.bits, both, front, back);
    __m256i second = four_narrow_dots(p.band->rows + 4, offset, p.bits, both, front, back);
    return (struct two_units){low_halves(first, second), high_halves(first, second)};
}

VECTOR __m256 add_narrow_units(struct pairing p, __m256 total) {
    int64_t unit = 0;
    if (p.units >= 2) {
        struct two_units last = narrow_dots(p, 0, 1);
        for (unit = 2; unit + 2 <= p.units; unit += 2) {
            struct two_units dots = narrow_dots(p, unit, 1);
            total = add_stored_unit(p, unit - 1, last.second, add_stored_unit(p, unit - 2, last.first, total));
            last = dots;
        }
        total = add_stored_unit(p, unit - 1, last.second, add_stored_unit(p, unit - 2, last.first, total));
    }
    return unit == p.units ? total : add_stored_unit(p, unit, narrow_dots(p, unit, 0).first, total);
}

// Where a lane's next row has its scales right after this row's, several bands can be opened as one long one.
VECTOR int bands_opened_together(const struct tile *tile) {
    const struct matrix *matrix = tile->matrix;
    int dense = matrix->scale_stride == 2 * tile->units && (!matrix->zeros || matrix->zero_stride == tile->units);
    if (!dense || tile->band_step != 1 || matrix->group_size != UNIT || tile->units > MAX_CHUNK) return 1;
    return MAX_CHUNK / tile->units;
}

// Bytes `start` to `stop` of each lane, counted from the row of `output`.
VECTOR void prefetch_band(const struct tile *tile, int output, const uint8_t *data, int64_t stride, int64_t start,
                          int64_t stop) {
    uintptr_t first = (uintptr_t)data + row_of(tile, output) * stride, step = tile->lane_step * stride;
    for (; start < stop; start += 64) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) prefetch(first + start + lane * step);
    }
}

VECTOR void multiply_singly(const struct tile *tile, int bits, float *sums) {
    const struct matrix *matrix = tile->matrix;
    int together = bands_opened_together(tile);
    prefetch_band(tile, 0, matrix->scales, matrix->scale_stride, 0, SCALES_AHEAD);
    prefetch_band(tile, 0, matrix->data, matrix->data_stride, 0, CODES_AHEAD);
    struct band band;
    for (int output = 0, entry = 0, entries = 0; output < tile->outputs; output += LANES) {
        for (int64_t start = 0; start < tile->units; start += MAX_CHUNK) {
            int units = min64(MAX_CHUNK, tile->units - start);
            if (entry == entries) {
                entry = 0;
                entries = units * min64(together, divide_up(tile->outputs - output, LANES));
                open_band(tile, output, start, entries, &band);
            } else {
                UNROLLED for (int lane = 0; lane < LANES; lane++) band.rows[lane] += matrix->data_stride;
            }
            int64_t next = SCALES_AHEAD + start;
            prefetch_band(tile, output, matrix->scales, matrix->scale_stride, next + start, next + start + 2 * units);
            if (matrix->zeros) prefetch_band(tile, output, matrix->zeros, matrix->zero_stride, next, next + units);
            for (int input = 0; input < tile->inputs; input++) {
                int64_t unit = input * tile->units + start;
                struct pairing p = {&band, tile->narrow + unit, tile->wide + unit, entry, units, bits, !matrix->zeros};
                float *target = sums + input * tile->width + output;
                __m256 total = start ? _mm256_load_ps(target) : _mm256_setzero_ps();
                _mm256_store_ps(target, bits <= NARROW_BITS ? add_narrow_units(p, total) : add_wide_units(p, total));
            }
            entry += units;
        }
    }
}
