// Attention over one page of the cache. A query's result depends neither on the other queries nor on the threads.
#pragma once

#include "decoder_vectors.h"
#include "../products/units.h"

enum { TILE_VECTORS = TILE / LANES };

// `count` rows of TILE cached numbers, `stride` bytes apart. As many bytes from `ahead` on are fetched meanwhile.
struct cached {
    const char *rows, *ahead;
    int64_t count, stride;
};

// out[r] = the sum over i of factors[r][i] * cached row i
VECTOR void add_rows(int rows, int half, const float *factors, int64_t factor_stride, struct cached cached, float *out,
                     int64_t out_stride) {
    floats sums[QUERY_ROWS][TILE_VECTORS];
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = splat(0);
    for (int64_t i = 0; i < cached.count; i++, cached.rows += cached.stride) {
        for (int line = 0; line < 2 - half; line++, cached.ahead += 64) __builtin_prefetch(cached.ahead, 0, 2);
        floats factor[QUERY_ROWS];
        for (int r = 0; r < rows; r++) factor[r] = splat(factors[r * factor_stride + i]);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            const floats x = half ? load_halves(cached.rows + 2 * v * LANES) : load(cached.rows + 4 * v * LANES);
            for (int r = 0; r < rows; r++) sums[r][v] = multiply_add(factor[r], x, sums[r][v]);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < TILE_VECTORS; v++) save(out + r * out_stride + v * LANES, sums[r][v]);
}

// Turns the scores from `first` to `stop` into weights, and gives 0 to those outside [from, to).
VECTOR void weigh(float *scores, int64_t first, int64_t stop, int64_t from, int64_t to, float *peak, float *weight) {
    floats peaks = splat(-INFINITY), total = splat(0);
    for (int64_t i = first; i < stop; i += LANES) {
        floats x = load(scores + i);
        if (i < from || i + LANES > to) {
            const floats place = counting_from(i);
            save(scores + i, x = choose((place >= (float)from) & (place < (float)to), x, splat(-INFINITY)));
        }
        peaks = larger(x, peaks);
    }
    const float highest = from < to ? peak_of(peaks) : 0;
    for (int64_t i = first; i < stop; i += LANES) {
        const floats x = exponential(load(scores + i) - highest);
        save(scores + i, x);
        total += x;
    }
    *peak = highest;
    *weight = sum_of(total);
}

TARGET static void merge(float *state, const float *other, int64_t size) {
    const int64_t peak = peak_at(size), weight = weight_at(size);
    if (other[weight] == 0) return;
    if (state[weight] == 0) return (void)memcpy(state, other, (weight + 1) * sizeof *state);
    const float lead = other[peak] - state[peak], lower = exponential(splat(-fabsf(lead)))[0];
    const float own = lead > 0 ? lower : 1, theirs = lead > 0 ? 1 : lower;
    for (int64_t i = 0; i < size; i += LANES)
        save(state + i, multiply_add(load(state + i), splat(own), load(other + i) * theirs));
    state[weight] = state[weight] * own + other[weight] * theirs;
    state[peak] = lead > 0 ? other[peak] : state[peak];
}

TARGET static void finish(const float *restrict state, float *restrict out, int64_t size) {
    const float factor = 1 / state[weight_at(size)];
    for (int64_t i = 0; i < size; i++) out[i] = state[i] * factor;
}

// Takes a page into the states of `rows` queries, from the query `index` on.
VECTOR void attend_rows(int rows, int half, const struct queries *queries, int64_t index, const char *keys,
                        int64_t base, const char *next, float *scratch) {
    const int64_t size = queries->head_size, stride = state_size(size), width = half ? 2 : 4;
    int64_t from[QUERY_ROWS], to[QUERY_ROWS], own[QUERY_ROWS]; // what each query sees of this page, and its own place
    for (int r = 0; r < rows; r++) {
        own[r] = queries->position + (uint32_t)(index + r) / (uint32_t)queries->group - base;
        from[r] = queries->window ? max64(0, own[r] + 1 - queries->window) : 0;
        to[r] = min64(PAGE, own[r] + 1);
    }
    const int64_t first = from[0], stop = to[rows - 1];
    if (first >= stop) return;
    const char *values = keys + PAGE * size * width;
    _Alignas(64) float scores[QUERY_ROWS][PAGE];
    for (int64_t start = first / TILE * TILE; start < stop; start += TILE) {
        const struct cached tile = {keys + start * size * width, next + start * size * width, size, TILE * width};
        add_rows(rows, half, queries->values + index * size, size, tile, scores[0] + start, PAGE);
    }
    float *states = queries->states + index * stride;
    int is_first = 1; // then the page's results are the states
    for (int r = 0; r < rows; r++) is_first &= states[r * stride + weight_at(size)] == 0;
    float *out = is_first ? states : scratch;
    for (int r = 0; r < rows; r++) {
        if (queries->slopes)
            for (int64_t i = from[r]; i < to[r]; i++)
                scores[r][i] += queries->slopes[(index + r) % queries->group] * (float)(i - own[r]);
        float *state = out + r * stride;
        weigh(scores[r], first / LANES * LANES, stop, from[r], to[r], state + peak_at(size), state + weight_at(size));
    }
    for (int64_t start = 0; start < size; start += TILE) {
        const char *ahead = next + (PAGE * size + start * (stop - first)) * width;
        const struct cached tile = {values + (first * size + start) * width, ahead, stop - first, size * width};
        add_rows(rows, half, scores[0] + first, PAGE, tile, out + start, stride);
    }
    for (int r = 0; r < rows && !is_first; r++) merge(states + r * stride, scratch + r * stride, size);
}

VECTOR void attend_all(int half, const struct queries *queries, const char *page, int64_t base, const char *next,
                       float *scratch) {
    for (int64_t index = 0, rows; index < queries->count; index += rows) {
        const int64_t left = queries->count - index;
        rows = left == 4 ? 2 : min64(left, QUERY_ROWS); // one row alone waits for its own sums
        if (rows == 3) attend_rows(3, half, queries, index, page, base, next, scratch);
        if (rows == 2) attend_rows(2, half, queries, index, page, base, next, scratch);
        if (rows == 1) attend_rows(1, half, queries, index, page, base, next, scratch);
    }
}

TARGET static void attend(const struct queries *queries, const char *page, int64_t base, int64_t half, const char *next,
                          float *scratch) {
    if (half) attend_all(1, queries, page, base, next, scratch);
    else attend_all(0, queries, page, base, next, scratch);
}
