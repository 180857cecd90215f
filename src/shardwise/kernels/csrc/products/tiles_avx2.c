// The x86 tiles with AVX2.
#ifdef __x86_64__
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define TILE_KERNELS sw_tiles_avx2
#include "../x86/vectors.h"

VECTOR __m256i add_word_products(__m256i sums, __m256i weights, __m256i x) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(weights, x));
}

// These sums are 16 bits wide. A unit adds 16 products of at most 15 * 127 to each, which fits.
VECTOR __m256i add_byte_products(__m256i sums, __m256i weights, __m256i x) {
    return _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, x));
}

VECTOR __m256i total_byte_products(__m256i sums) { return add_word_pairs(sums); }

#include "../x86/tiles.h"
#endif
