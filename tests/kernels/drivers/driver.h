// What the drivers share. test_sanitizers.py builds each .c file here against the library, and runs it.
#pragma once

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "common.h"

int sw_select(const char *name);
void sw_borrow_threads(void *gomp_parallel);

#define REQUIRE(condition, ...) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: ", __LINE__), fprintf(stderr, __VA_ARGS__), exit(1)))

// Selects one of the `enum instructions`. Returns 0 if this processor lacks it.
static inline int use_instructions(enum instructions wanted) {
#ifdef EMULATE_VNNI
    if (wanted == USE_AVX512_VNNI && use_instructions(USE_AVX2)) return sw_instructions = wanted;
#endif
    return sw_select((const char *[]){"portable", "avx2", "avx512"}[wanted]) && sw_instructions == wanted;
}

static inline uint32_t random_bits(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 32;
}

static inline float random_float(void) { return (int32_t)random_bits() * 0x1p-31f; }

struct region {
    void (*body)(void *);
    void *data;
};

static inline void *enter_region(void *region) {
    ((struct region *)region)->body(((struct region *)region)->data);
    return NULL;
}

// Stands in for GOMP_parallel: give it to sw_borrow_threads.
static inline void run_on_pthreads(void (*body)(void *), void *data, unsigned count, unsigned flags) {
    (void)flags;
    pthread_t threads[count];
    struct region region = {body, data};
    for (unsigned i = 1; i < count; i++)
        REQUIRE(!pthread_create(&threads[i], NULL, enter_region, &region), "no thread");
    body(data);
    for (unsigned i = 1; i < count; i++) pthread_join(threads[i], NULL);
}
