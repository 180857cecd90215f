// Many rows of activations against two bands. A chunk of the bands is first transposed into a panel, which stays in the
// first-level cache; each of its vectors holds a few neighbouring codes of eight rows.
#pragma once

#include "ahead.h"
#include "bands.h"

enum {
    STRIP = 4, // rows of activations whose sums are in registers at once
    NARROW_STEPS = UNIT / 4,
    WIDE_STEPS = UNIT / 2,
    PANEL_STEPS = 20 * WIDE_STEPS,
};

struct panel {
    struct band bands[BANDS];
    __m256i steps[PANEL_STEPS][BANDS];
    int units, bits;
};

// Up to 16 bytes of each row, as one vector for each four bytes.
VECTOR void transpose_bytes(const struct band *band, int64_t offset, int bytes, __m256i out[4]) {
    UNROLLED for (int i = 0; i < 4; i++) {
        const uint8_t *low = band->rows[i] + offset, *high = band->rows[i + 4] + offset;
        out[i] = bytes == 16  ? halves(load16(low), load16(high))
                 : bytes == 8 ? halves(load8(low), load8(high))
                              : _mm256_blend_epi32(repeat4(low), repeat4(high), 0xF0);
    }
    transpose_fours(out);
}

VECTOR void add_plane(const struct band *band, int64_t offset, int bits, int width, __m256i codes[NARROW_STEPS]) {
    if (!(bits & width)) return;
    int low = plane_start(bits, width);
    __m256i plane[4];
    transpose_bytes(band, offset + 4 * low, 4 * width, plane);
    UNROLLED for (int i = 0; i < NARROW_STEPS; i++)
        codes[i] |= _mm256_slli_epi32(low_bits(_mm256_srli_epi32(plane[i % width], i & -width), width), low);
}

// Wide steps have their zero point subtracted. Narrow ones cannot, since the instruction wants them unsigned.
VECTOR void fill_panel(struct panel *panel, int side, int bits, int symmetric) {
    const struct band *band = &panel->bands[side];
    for (int64_t unit = 0, units = panel->units; unit < units; unit++) {
        __m256i codes[NARROW_STEPS] = {0};
        if (bits == 8) {
            transpose_bytes(band, unit * UNIT, 16, codes);
            transpose_bytes(band, unit * UNIT + 16, 16, codes + 4);
        }
        add_plane(band, unit * 4 * bits, bits, 4, codes);
        add_plane(band, unit * 4 * bits, bits, 2, codes);
        add_plane(band, unit * 4 * bits, bits, 1, codes);
        if (bits <= NARROW_BITS) {
            UNROLLED for (int i = 0; i < NARROW_STEPS; i++) panel->steps[unit * NARROW_STEPS + i][side] = codes[i];
            continue;
        }
        __m256i zeros = _mm256_set1_epi16(1 << (bits - 1));
        if (!symmetric) zeros = zeros_of(band, unit) | _mm256_slli_epi32(zeros_of(band, unit), 16);
        UNROLLED for (int i = 0; i < NARROW_STEPS; i++) {
            panel->steps[unit * WIDE_STEPS + i][side] = _mm256_sub_epi16(even_bytes(codes[i]), zeros);
            panel->steps[unit * WIDE_STEPS + NARROW_STEPS + i][side] = _mm256_sub_epi16(odd_bytes(codes[i]), zeros);
        }
    }
}

enum panel_kind { WIDE, NARROW_SYMMETRIC, NARROW_ASYMMETRIC };

// The sums of one unit. `x` points at the codes of the first of `inputs` rows, which are `stride` bytes apart.
VECTOR void strip_dots(const __m256i (*steps)[BANDS], int wide, const char *x, int64_t stride, int inputs,
                       __m256i dots[STRIP][BANDS]) {
    int count = wide ? WIDE_STEPS : NARROW_STEPS;
    UNROLLED for (int step = 0; step < count; step++) {
        __m256i weights[BANDS] = {steps[step][0], steps[step][1]};
        UNROLLED for (int input = 0; input < inputs; input++) {
            __m256i codes = repeat4(x + input * stride + 4 * step);
            UNROLLED for (int side = 0; side < BANDS; side++) {
                __m256i sums = step ? dots[input][side] : _mm256_setzero_si256();
                sums = wide ? add_word_products(sums, weights[side], codes)
                            : add_byte_products(sums, weights[side], codes);
                KEEP_ORDER(sums);
                dots[input][side] = sums;
            }
        }
    }
}

VECTOR void multiply_strip(const struct panel *panel, enum panel_kind kind, const struct tile *tile, int64_t first,
                           int inputs, float *restrict sums, struct ahead *plan) {
    struct ahead ahead = *plan;
    int64_t size = kind == WIDE ? sizeof(struct wide) : sizeof(struct narrow), stride = tile->units * size;
    const char *x = kind == WIDE ? (const char *)(tile->wide + first) : (const char *)(tile->narrow + first);
    __m256i middle = _mm256_set1_epi32(1 << (panel->bits - 1));
    for (int64_t unit = 0, units = panel->units; unit < units; unit++, x += size) {
        request(&ahead, kind == WIDE ? 8 : 4);
        __m256i dots[STRIP][BANDS];
        int steps = kind == WIDE ? WIDE_STEPS : NARROW_STEPS;
        strip_dots(panel->steps + unit * steps, kind == WIDE, x, stride, inputs, dots);
        UNROLLED for (int side = 0; side < BANDS; side++) {
            __m256 scales = scales_of(&panel->bands[side], unit);
            __m256i zeros = kind == NARROW_ASYMMETRIC ? zeros_of(&panel->bands[side], unit) : middle;
            UNROLLED for (int input = 0; input < inputs; input++) {
                const struct wide *wide = (const void *)(x + input * stride);
                const struct narrow *narrow = (const void *)(x + input * stride);
                __m256i exact = dots[input][side];
                if (kind != WIDE) {
                    __m256i excess = _mm256_madd_epi16(repeat4(&narrow->sum), zeros); // the sum fits 16 bits
                    exact = _mm256_sub_epi32(total_byte_products(exact), excess);
                }
                float scale = kind == WIDE ? wide->scale : narrow->scale;
                float *total = sums + input * TILE_OUTPUTS + side * LANES;
                _mm256_store_ps(total, add_unit(_mm256_load_ps(total), exact, scales, scale));
            }
        }
    }
    *plan = ahead;
}

VECTOR void multiply_strips(const struct panel *panel, enum panel_kind kind, const struct tile *tile, int64_t start,
                            float *sums, struct ahead *ahead) {
    int input = 0;
    for (; input + STRIP <= tile->inputs; input += STRIP)
        multiply_strip(panel, kind, tile, input * tile->units + start, STRIP, sums + input * TILE_OUTPUTS, ahead);
    if (tile->inputs & 2)
        multiply_strip(panel, kind, tile, input * tile->units + start, 2, sums + input * TILE_OUTPUTS, ahead);
    input += tile->inputs & 2;
    if (tile->inputs & 1)
        multiply_strip(panel, kind, tile, input * tile->units + start, 1, sums + input * TILE_OUTPUTS, ahead);
}

ROUTINE void multiply_panel(const struct panel *panel, const struct tile *tile, int64_t start, float *sums,
                            struct ahead *ahead) {
    if (panel->bits > NARROW_BITS)
        multiply_strips(panel, WIDE, tile, start, sums, ahead);
    else if (tile->matrix->zeros)
        multiply_strips(panel, NARROW_ASYMMETRIC, tile, start, sums, ahead);
    else
        multiply_strips(panel, NARROW_SYMMETRIC, tile, start, sums, ahead);
}

VECTOR void multiply_by_panels(const struct tile *tile, int bits, float *sums) {
    const struct matrix *matrix = tile->matrix;
    int narrow = bits <= NARROW_BITS, strips = divide_up(tile->inputs, STRIP);
    int chunk = divide_up(tile->units, divide_up(tile->units, PANEL_STEPS / (narrow ? NARROW_STEPS : WIDE_STEPS)));
    int64_t requests = strips * tile->units * (narrow ? 4 : 8);
    struct ahead ahead = look_ahead(matrix, tile->first_row + TILE_OUTPUTS, TILE_OUTPUTS, requests);
    struct panel panel;
    panel.bits = bits;
    memset(sums, 0, tile->inputs * TILE_OUTPUTS * sizeof *sums);
    for (int64_t start = 0; start < tile->units; start += chunk) {
        panel.units = min64(chunk, tile->units - start);
        _Pragma("GCC unroll 1") for (int side = 0; side < BANDS; side++) {
            open_band(tile, side * LANES, start, panel.units, &panel.bands[side]);
            fill_panel(&panel, side, bits, !matrix->zeros);
        }
        multiply_panel(&panel, tile, start, sums, &ahead);
    }
}
