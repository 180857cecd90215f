// Quantizes activations. Narrow codes keep their order; wide ones have the even places first, then the odd ones.
#pragma once

#include "vectors.h"

VECTOR void quantize_unit(const float *values, int64_t left, float limit, __m256i codes[4], float *scale,
                          int32_t *sum) {
    float padded[UNIT];
    if (left < UNIT) {
        float_unit((const uint8_t *)values, F32, left, 0, padded);
        values = padded;
    }
    __m256i largest = _mm256_setzero_si256(), total = largest;
    UNROLLED for (int i = 0; i < 4; i++)
        largest = _mm256_max_epi32(largest, _mm256_and_si256(load32(values + LANES * i), _mm256_set1_epi32(INT32_MAX)));
    largest = _mm256_max_epi32(largest, _mm256_permute2x128_si256(largest, largest, 1));
    largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0x4E));
    largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0xB1));
    if (!activation_scale(_mm_cvtsi128_si32(_mm256_castsi256_si128(largest)), limit, scale)) {
        codes[0] = codes[1] = codes[2] = codes[3] = total;
        *sum = 0;
        return;
    }
    __m256 inverse = _mm256_div_ps(_mm256_set1_ps(limit), _mm256_castsi256_ps(largest));
    UNROLLED for (int i = 0; i < 4; i++) {
        codes[i] = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(values + LANES * i), inverse));
        total = _mm256_add_epi32(total, codes[i]);
    }
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128(total), _mm256_extracti128_si256(total, 1));
    half = _mm_add_epi32(half, _mm_shuffle_epi32(half, 0x4E));
    *sum = _mm_cvtsi128_si32(_mm_add_epi32(half, _mm_shuffle_epi32(half, 0xB1)));
}

// Undoes the interleaving of halves that two rounds of packing cause.
VECTOR void store_in_order(void *target, __m256i packed) {
    store32(target, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

ROUTINE void prepare_narrow(const float *values, int64_t columns, struct narrow *out) {
    for (int64_t start = 0; start < columns; start += UNIT, out++) {
        __m256i codes[4];
        quantize_unit(values + start, columns - start, NARROW_LIMIT, codes, &out->scale, &out->sum);
        __m256i first = _mm256_packs_epi32(codes[0], codes[1]), second = _mm256_packs_epi32(codes[2], codes[3]);
        store_in_order(out->codes, _mm256_packs_epi16(first, second));
    }
}

ROUTINE void prepare_wide(const float *values, int64_t columns, struct wide *out) {
    for (int64_t start = 0; start < columns; start += UNIT, out++) {
        __m256i codes[4], low = _mm256_set1_epi32(0xFFFF);
        quantize_unit(values + start, columns - start, WIDE_LIMIT, codes, &out->scale, &out->sum);
        __m256i first = _mm256_packs_epi32(codes[0], codes[1]), second = _mm256_packs_epi32(codes[2], codes[3]);
        store_in_order(out->codes, _mm256_packus_epi32(_mm256_and_si256(first, low), _mm256_and_si256(second, low)));
        __m256i odd = _mm256_packus_epi32(_mm256_srli_epi32(first, 16), _mm256_srli_epi32(second, 16));
        store_in_order(out->codes + 16, odd);
    }
}
