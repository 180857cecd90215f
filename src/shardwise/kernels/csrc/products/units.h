// Reading and writing weights a unit of 32 at a time, in plain C. docs/formats/quantized.md specifies the planes.
#pragma once

#include "../halves.h"

#ifndef UNROLLED // builds with sanitizers define it and INLINE otherwise, which saves minutes
#define UNROLLED _Pragma("GCC unroll 16")
#endif

enum { UNIT = 32 };

INLINE uint16_t half_at(const uint8_t *halves, int64_t index) {
    uint16_t half;
    memcpy(&half, halves + 2 * index, sizeof half);
    return half;
}

// The lowest bit of a code that the plane of this width holds. The plane starts at four times as many bytes.
INLINE int plane_start(int bits, int width) { return bits & ~(2 * width - 1); }

INLINE void unpack_plane(const uint8_t *restrict unit, int bits, int width, uint8_t *restrict codes) {
    if (!(bits & width)) return;
    int low = plane_start(bits, width), bytes = 4 * width;
    for (int field = 0; field < 8 / width; field++)
        for (int i = 0; i < bytes; i++)
            codes[field * bytes + i] |= (unit[4 * low + i] >> field * width & ((1 << width) - 1)) << low;
}

INLINE void unpack_unit(const uint8_t *restrict unit, int bits, uint8_t *restrict codes) {
    memset(codes, 0, UNIT);
    unpack_plane(unit, bits, 8, codes);
    unpack_plane(unit, bits, 4, codes);
    unpack_plane(unit, bits, 2, codes);
    unpack_plane(unit, bits, 1, codes);
}

INLINE void pack_plane(const uint8_t *restrict codes, int bits, int width, uint8_t *restrict unit) {
    if (!(bits & width)) return;
    int low = plane_start(bits, width), bytes = 4 * width;
    uint8_t plane[UNIT] = {0};
    for (int field = 0; field < 8 / width; field++)
        for (int i = 0; i < bytes; i++)
            plane[i] |= (codes[field * bytes + i] >> low & ((1 << width) - 1)) << field * width;
    memcpy(unit + 4 * low, plane, bytes);
}

INLINE void pack_unit(const uint8_t *restrict codes, int bits, uint8_t *restrict unit) {
    pack_plane(codes, bits, 8, unit);
    pack_plane(codes, bits, 4, unit);
    pack_plane(codes, bits, 2, unit);
    pack_plane(codes, bits, 1, unit);
}

INLINE void widen_floats(const uint8_t *restrict source, int dtype, int64_t count, float *restrict out) {
    if (dtype == F32) memcpy(out, source, count * sizeof(float));
    if (dtype == BF16)
        for (int64_t i = 0; i < count; i++) out[i] = from_bf16(half_at(source, i));
    if (dtype == F16)
        for (int64_t i = 0; i < count; i++) out[i] = from_f16(half_at(source, i));
}

// A unit of a row of `columns` floats, with zeros past the row's end.
INLINE void float_unit(const uint8_t *restrict row, int dtype, int64_t columns, int64_t unit, float *restrict out) {
    const uint8_t *source = row + unit * UNIT * dtype_size(dtype);
    int64_t left = columns - unit * UNIT;
    if (left >= UNIT) {
        widen_floats(source, dtype, UNIT, out);
    } else {
        memset(out, 0, UNIT * sizeof(float));
        widen_floats(source, dtype, left, out);
    }
}

// To the nearest integer, ties to even, for magnitudes below 2^22. Unlike rintf, it vectorizes everywhere.
INLINE float nearest(float value) { return value + 0x1.8p23f - 0x1.8p23f; }
