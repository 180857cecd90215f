// What the files of the fused decoder share. kernels/decoder/structs.py mirrors the structs from `linear` to `step`.
//
// A sequence's cache is a series of pages, each for PAGE positions. A page holds, for each layer and KV head, the keys
// as [PAGE / TILE][head_size][TILE] and then the values as [PAGE][head_size]. Both halves of attention are then sums
// of rows, each times one number, so that neither needs a sum across a vector.
#pragma once

#include "../products/product.h"

enum {
    CHUNK = 128, // the most tokens in a step
    PAGE = 128,
    TILE = 32,
    QUERIES = 48,     // how many queries share one pass over the cache, unless one KV head has more
    PARTS = 32,       // the most pieces into which threads cut one query's context
    PARTED_ROWS = 8,  // the most sequences for which they do so
    MOST_LINEARS = 3, // that share an input
    MOST_EXPERTS = 1024,
};
enum activation { SILU, GELU, GELU_TANH, QUICK_GELU, RELU, RELU_SQUARED };

struct linear {
    struct matrix weight, down, up; // `scale * up @ down` is added to the weight, if `up` has columns
    const float *bias;
    const int64_t *spans; // where the inputs start and stop among the columns, unless they are all of them
    int64_t span_count;
    float scale, gain; // the gain multiplies all that the layer gives, unless it is 0
};

struct norm {
    const float *weight, *bias; // either may be null
    int64_t present, centered;
    float eps, offset;
};

// The router chooses among all experts. `up` and `down` have the rows of this rank's `own`, from the `first` on.
struct mixture {
    struct linear router, up, down;
    const float *preferences; // null, or added to the scores for the choice alone
    int64_t first, own, chosen, sigmoid, normalizes, groups, chosen_groups;
    float gain;
    float limit, slope; // if not 0: gates and factors alternate, and are clamped
};

struct block {
    struct norm attention_norm, query_norm, key_norm, mlp_norm;
    struct linear qkv[3], up[2], output, down; // those that a block lacks have no rows
    struct mixture mixture;
    const float *sinks; // null, or for each head a score that takes its share of the softmax and has no value
    int64_t rotates, window, gated, activation, parallel;
    float scaling;
};

struct network {
    struct linear embedding, head; // the embedding's `down` has a row for each token
    struct matrix positions;
    struct norm embedding_norm, final_norm;
    const struct block *blocks;
    const int64_t *queries, *keys, *values; // where each head starts among the outputs of `qkv`
    const float *slopes, *frequencies;
    int64_t layers, hidden, heads, kv_heads, head_size, pairs, neighbours;
    int64_t embedding_is_cut, first_token, tokens, first_position, leads, page_size, widest, largest_rank, padded;
    int64_t most_experts, most_chosen, widest_expert;
    float embedding_scale, rotary_gain;
};

// New tokens of one sequence, of which the last `wanted` get logits.
struct run {
    char *pages;
    int64_t start, count, wanted;
};

struct step {
    const struct network *network;
    const struct run *runs;
    const int64_t *tokens;
    float *logits, *workspace;
    void *channel; // to the other tensor ranks, or null
    int64_t run_count, half, threads, is_split;
    int64_t wide_layers; // so many of the first are in fp32 though the cache is `half`
    int64_t stage;       // where to go on
    int64_t unsummed;    // if not 0, the caller adds up this many floats at the workspace's start, and calls again
    int64_t overflowed;  // if not 0, the layer, counted from 1, that had a key, a value or a score too large for fp16
};

// Queries of one KV head, token after token. A state is a weighted sum of values, then its peak score and its weight.
struct queries {
    const float *values; // [count, head_size]
    const float *slopes; // [group], or null
    float *states;       // [count, state_size(head_size)]
    int64_t count, group, head_size;
    int64_t position, window; // of the first token; 0 is no window
};

static inline int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline struct matrix rows_of(struct matrix matrix, int64_t first, int64_t stop) {
    matrix.rows = stop - first;
    matrix.data += first * matrix.data_stride;
    if (matrix.scales) matrix.scales += first * matrix.scale_stride;
    if (matrix.zeros) matrix.zeros += first * matrix.zero_stride;
    return matrix;
}
static inline int64_t state_size(int64_t head_size) { return round_up(head_size, TILE) + 16; }
static inline int64_t peak_at(int64_t head_size) { return round_up(head_size, TILE); }
static inline int64_t weight_at(int64_t head_size) { return peak_at(head_size) + 1; } // 0 in an empty state

// The loops over single rows and pages, compiled once for each instruction set.
struct decoder_loops {
    void (*normalize)(const struct norm *, const float *in, float *out, int64_t count); // may work in place
    void (*activate)(int64_t kind, const float *in, const float *factors, float *out, int64_t count); // likewise
    void (*activate_limited)(float limit, float slope, const float *in, float *out, int64_t count);
    void (*rotate)(float *head, const float *cosines, const float *sines, int64_t pairs, int64_t neighbours);
    int (*store)(const float *in, char *out, int64_t stride, int64_t count, int64_t half); // whether it overflowed
    // Takes one head's page, which starts at `position`, into the states. `next` is worth fetching meanwhile.
    void (*attend)(const struct queries *, const char *page, int64_t position, int64_t half, const char *next,
                   float *scratch); // QUERY_ROWS * state_size floats
    void (*merge)(float *state, const float *other, int64_t head_size);
    void (*finish)(const float *state, float *out, int64_t head_size);
};
enum { QUERY_ROWS = 3 };

extern const struct decoder_loops sw_decoder_portable, sw_decoder_avx2;

// A step under way. Each buffer has a row for each token; in the last block, for each token that gets logits.
struct pass {
    struct step *step;
    const struct network *network;
    const struct decoder_loops *loops;
    struct team *team;
    int64_t rows, wanted, wide_stride, own_size, visited_stride, inner_stride;
    float *residual; // [CHUNK, hidden]
    float *normed;   // [CHUNK, hidden]
    float *wide;     // [CHUNK, wide_stride]: queries, keys and values, or the inside of the MLP
    float *mixed;    // [CHUNK, heads * head_size]
    float *padded;   // [CHUNK, padded]: the input of a layer that has spans
    float *narrow;   // [MOST_LINEARS, CHUNK, largest_rank]
    float *turns;    // [CHUNK, 2, pairs]: cosines and sines
    float *parts;    // [PARTED_ROWS, kv_heads, PARTS, group] states
    float *own;      // [threads, own_size]
    float *scores;   // [CHUNK, most_experts]
    float *visited;  // [CHUNK * most_chosen, visited_stride]: what goes into an expert, and then what comes out
    float *inner;    // [CHUNK * most_chosen, inner_stride]
    void *prepared;  // for the products
    struct choice {
        int32_t expert, place; // counted from this rank's first; the row of `visited`, or -1 for another rank's
        float weight;
    } *choices; // [CHUNK, most_chosen]
    struct visit {
        int32_t row, worker; // the token, and the expert among those at work
    } *visits;               // by place
    struct place {
        const struct run *run;
        int64_t position;
    } places[CHUNK];
};

// Stores the keys and values in `wide`, and fills `mixed`.
void sw_attend(struct pass *, int64_t layer);
int64_t sw_attention_floats(const struct network *); // that each thread needs

// Adds what the experts make of `normed` to the residual.
void sw_mix(struct pass *, const struct block *, int64_t rows);

// Makes the rows of a product's input, in the phase that prepares them.
struct source {
    void (*make)(const struct pass *, const struct source *, int64_t row, float *out); // null if they are there
    const void *what;
    float *values;
    int64_t rows, stride;
};

// Lays the outputs of `count` layers side by side, in rows `stride` apart.
void sw_project(struct pass *, const struct source *, const struct linear *, int count, float *out, int64_t stride,
                int accumulate);
void sw_add_update(struct pass *, const struct linear *, float *narrow, int64_t rows, float *out, int64_t stride);
