// The decoder's loops for AVX2. They are bound by memory or are brief, so they serve under AVX-512 too.
#ifdef __x86_64__
#include <immintrin.h>

#include "decoder.h"
#include "../halves.h"

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define VECTOR TARGET INLINE

enum { LANES = 8 };
typedef float floats __attribute__((vector_size(4 * LANES)));

VECTOR floats splat(float value) { return _mm256_set1_ps(value); }
VECTOR floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
VECTOR floats larger(floats a, floats b) { return _mm256_max_ps(a, b); } // b, if either is NaN
VECTOR floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
VECTOR void save_halves(void *to, floats x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#include "decoder_pages.h"
#include "decoder_rows.h"

const struct decoder_loops sw_decoder_avx2 = {
    normalize, activate, activate_limited, rotate, store, attend, merge, finish,
};
#endif
