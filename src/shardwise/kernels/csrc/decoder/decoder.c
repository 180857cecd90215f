// A whole step of a causal language model, from tokens to logits, in one parallel region.
//
// A step is a series of stages: the embedding, two for each block, and the output layer. Between two stages, tensor
// ranks may add up their residuals; the first rank's holds what came before, and the others start from zero.
#include <math.h>

#include "decoder.h"

int sw_all_reduce(void *channel, char *values, int64_t total, int dtype);

// Gives the buffers their places in a workspace, and returns its size in floats. The residual comes first.
static int64_t lay_out(struct pass *pass, float *workspace, int64_t threads) {
    const struct network *network = pass->network;
    const int64_t hidden = network->hidden, mixed = network->heads * network->head_size;
    const int64_t inner = max64(max64(mixed, network->widest), network->padded);
    const int64_t columns = max64(max64(hidden, inner), network->largest_rank); // of any product
    pass->wide_stride = round_up(network->widest, 32) + 16; // so that rows fall into different sets of the cache
    pass->own_size = round_up(max64(columns + sw_scratch_bytes(1, columns) / 4 + 1, sw_attention_floats(network)), 32);
    pass->visited_stride = round_up(hidden, 32) + 16, pass->inner_stride = round_up(network->widest_expert, 32) + 16;
    const int64_t visits = CHUNK * network->most_chosen;
    const int64_t for_visits = visits * sw_scratch_bytes(1, max64(hidden, network->widest_expert));
    float *prepared = NULL, *choices = NULL, *places = NULL;
    const struct {
        float **buffer;
        int64_t size;
    } buffers[] = {
        {&pass->residual, CHUNK * hidden},
        {&pass->normed, CHUNK * hidden},
        {&pass->wide, CHUNK * pass->wide_stride},
        {&pass->mixed, CHUNK * mixed},
        {&pass->padded, CHUNK * network->padded},
        {&pass->narrow, MOST_LINEARS * CHUNK * network->largest_rank},
        {&pass->turns, CHUNK * 2 * network->pairs},
        {&pass->parts, PARTED_ROWS * PARTS * network->heads * state_size(network->head_size)},
        {&pass->own, threads * pass->own_size},
        {&pass->scores, CHUNK * network->most_experts},
        {&pass->visited, visits * pass->visited_stride},
        {&pass->inner, visits * pass->inner_stride},
        {&choices, visits * sizeof(struct choice) / 4},
        {&places, visits * sizeof(struct visit) / 4},
        {&prepared, max64(sw_scratch_bytes(CHUNK, columns), for_visits) / 4 + 1},
    };
    int64_t used = 0;
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; used += round_up(buffers[i++].size, 32))
        if (workspace) *buffers[i].buffer = workspace + used;
    pass->prepared = prepared, pass->choices = (struct choice *)choices, pass->visits = (struct visit *)places;
    return used;
}

int64_t sw_decoder_floats(const struct network *network, int64_t threads) {
    struct pass pass = {.network = network};
    return lay_out(&pass, NULL, threads);
}

static void embed_row(void *context, int64_t row, int thread) {
    const struct pass *pass = context;
    const struct network *network = pass->network;
    const struct linear *embedding = &network->embedding;
    const int64_t hidden = network->hidden, rank = embedding->up.columns, position = pass->places[row].position;
    const int64_t token = pass->step->tokens[row] - network->first_token;
    float *out = pass->residual + row * hidden, *narrow = pass->narrow + row * rank;
    memset(out, 0, hidden * sizeof *out);
    memset(narrow, 0, rank * sizeof *narrow);
    if (0 <= token && token < network->tokens) {
        sw_matrix_row(&embedding->weight, token, out);
        if (rank) sw_matrix_row(&embedding->down, token, narrow);
        for (int64_t i = 0; i < hidden; i++) out[i] *= network->embedding_scale;
        for (int64_t i = 0; i < rank; i++) narrow[i] *= network->embedding_scale * embedding->scale;
    }
    if (network->positions.rows && (network->leads || !network->embedding_is_cut)) {
        float *learned = pass->own + thread * pass->own_size;
        sw_matrix_row(&network->positions, network->first_position + position, learned);
        for (int64_t i = 0; i < hidden; i++) out[i] += learned[i];
    }
    float *cosines = pass->turns + 2 * row * network->pairs, *sines = cosines + network->pairs;
    for (int64_t i = 0; i < network->pairs; i++) {
        const float angle = (float)position * network->frequencies[i]; // rounded as in transformers
        cosines[i] = cosf(angle) * network->rotary_gain;
        sines[i] = sinf(angle) * network->rotary_gain;
    }
}

static void embed(struct pass *pass) {
    const struct network *network = pass->network;
    sw_spread(pass->team, pass->rows, embed_row, pass);
    if (network->embedding.up.columns)
        sw_add_update(pass, &network->embedding, pass->narrow, pass->rows, pass->residual, network->hidden);
}

static void normalize_embedding(void *context, int64_t row, int thread) {
    const struct pass *pass = context;
    float *own = pass->residual + row * pass->network->hidden;
    pass->loops->normalize(&pass->network->embedding_norm, own, own, pass->network->hidden);
}

static void make_normed(const struct pass *pass, const struct source *source, int64_t row, float *out) {
    pass->loops->normalize(source->what, pass->residual + row * pass->network->hidden, out, pass->network->hidden);
}

static void make_activated(const struct pass *pass, const struct source *source, int64_t row, float *out) {
    const struct block *block = source->what;
    const int64_t width = (block->up[0].weight.rows + block->up[1].weight.rows) / (block->gated ? 2 : 1);
    const float *in = pass->wide + row * pass->wide_stride;
    pass->loops->activate(block->activation, in, block->gated ? in + width : NULL, out, width);
}

static struct source normed(const struct pass *pass, const struct norm *norm, int64_t rows) {
    return (struct source){make_normed, norm, pass->normed, rows, pass->network->hidden};
}

static void keep_wanted_rows(struct pass *pass) {
    const int64_t hidden = pass->network->hidden;
    float *kept = pass->residual, *end = pass->residual;
    for (const struct run *run = pass->step->runs; run < pass->step->runs + pass->step->run_count; run++) {
        end += run->count * hidden;
        if (kept != end - run->wanted * hidden)
            memmove(kept, end - run->wanted * hidden, run->wanted * hidden * sizeof *kept);
        kept += run->wanted * hidden;
    }
}

static void start_sum(struct pass *pass, int64_t rows) {
    if (!pass->network->leads) memset(pass->residual, 0, rows * pass->network->hidden * sizeof *pass->residual);
}

static void add_attention(struct pass *pass, const struct block *block, int64_t rows) {
    const int64_t width = pass->network->heads * pass->network->head_size;
    const struct source mixed = {NULL, NULL, pass->mixed, rows, width};
    sw_project(pass, &mixed, &block->output, 1, pass->residual, pass->network->hidden, 1);
}

// This and the next return how many rows of the residual are to be added up over the ranks.
static int64_t attention_stage(struct pass *pass, int64_t layer, int64_t rows) {
    const struct block *block = pass->network->blocks + layer;
    if (!layer && pass->network->embedding_norm.present) sw_spread(pass->team, pass->rows, normalize_embedding, pass);
    const struct source source = normed(pass, &block->attention_norm, pass->rows);
    sw_project(pass, &source, block->qkv, 3, pass->wide, pass->wide_stride, 0);
    sw_attend(pass, layer);
    if (rows < pass->rows) keep_wanted_rows(pass);
    if (block->parallel || !rows) return 0;
    start_sum(pass, rows);
    add_attention(pass, block, rows);
    return rows;
}

struct norming {
    const struct pass *pass;
    const struct source *source;
};

static void normalize_row(void *context, int64_t row, int thread) {
    const struct norming *task = context;
    make_normed(task->pass, task->source, row, task->source->values + row * task->source->stride);
}

// Beside experts, an MLP is one that all tokens share.
static int64_t mlp_stage(struct pass *pass, const struct block *block, int64_t rows) {
    if (!rows) return 0;
    struct source source = normed(pass, &block->mlp_norm, rows);
    if (block->mixture.own) { // they read the rows as well
        sw_spread(pass->team, rows, normalize_row, &(struct norming){pass, &source});
        source.make = NULL;
    }
    sw_project(pass, &source, block->up, 2, pass->wide, pass->wide_stride, 0);
    start_sum(pass, rows);
    if (block->mixture.own) sw_mix(pass, block, rows);
    if (block->parallel) add_attention(pass, block, rows);
    const struct source activated = {make_activated, block, pass->wide, rows, pass->wide_stride};
    sw_project(pass, &activated, &block->down, 1, pass->residual, pass->network->hidden, 1);
    return rows;
}

static int64_t run_stage(struct pass *pass, int64_t stage) {
    const struct network *network = pass->network;
    if (!stage) {
        embed(pass);
        return network->embedding_is_cut ? pass->rows : 0;
    }
    const int64_t layer = (stage - 1) / 2, rows = layer + 1 < network->layers ? pass->rows : pass->wanted;
    return stage % 2 ? attention_stage(pass, layer, rows) : mlp_stage(pass, network->blocks + layer, rows);
}

// Whether the sum is complete. Python watches over one that takes long, since a rank may have died.
static int add_up(struct pass *pass, int64_t count) {
#ifdef __linux__
    return pass->step->channel && sw_all_reduce(pass->step->channel, (char *)pass->residual, count, F32) < 0;
#else
    return 0;
#endif
}

static void lead(struct team *team, void *context) {
    struct pass *pass = context;
    struct step *step = pass->step;
    const struct network *network = pass->network;
    pass->team = team;
    step->unsummed = 0;
    for (int64_t stage = step->stage; stage <= 2 * network->layers; stage++) {
        const int64_t count = run_stage(pass, stage) * network->hidden;
        if (step->overflowed && !step->is_split) return; // other ranks would wait for its sums
        if (!step->is_split || !count || add_up(pass, count)) continue;
        step->stage = stage + 1, step->unsummed = count;
        return;
    }
    const struct source source = normed(pass, &network->final_norm, pass->wanted);
    if (pass->wanted) sw_project(pass, &source, &network->head, 1, step->logits, network->head.weight.rows, 0);
}

void sw_decode(struct step *step) {
    struct pass pass = {.step = step, .network = step->network, .loops = &sw_decoder_portable};
#ifdef __x86_64__
    if (sw_instructions >= USE_AVX2) pass.loops = &sw_decoder_avx2;
#endif
    lay_out(&pass, step->workspace, step->threads);
    for (const struct run *run = step->runs; run < step->runs + step->run_count; run++) {
        for (int64_t i = 0; i < run->count; i++) pass.places[pass.rows++] = (struct place){run, run->start + i};
        pass.wanted += run->wanted;
    }
    sw_with_team(step->threads, lead, &pass);
}
