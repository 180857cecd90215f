// Conversions between float and the 16-bit formats, rounding to nearest even. Free of branches, so loops vectorize.
#pragma once

#include "common.h"

#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float from_bf16(uint16_t half) { return float_of((uint32_t)half << 16); }

INLINE uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return value != value ? 0x7FC0 : rounded;
}

INLINE float from_f16(uint16_t half) {
    int32_t magnitude = half & 0x7FFF;
    uint32_t normal = ((uint32_t)magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = bits_of((float)magnitude * 0x1p-24f);
    return float_of((magnitude < 0x400 ? subnormal : normal) | (uint32_t)(half & 0x8000) << 16);
}

INLINE uint16_t to_f16(float value) {
    uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
    uint32_t normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t finite = magnitude < 113u << 23 ? subnormal : normal;
    uint32_t beyond = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    return (magnitude >= 143u << 23 ? beyond : finite) | ((bits_of(value) >> 16) & 0x8000);
}
