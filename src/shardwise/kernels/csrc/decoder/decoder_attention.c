// Spreads one layer's attention over the threads. Each KV head is read once for all the queries that share it.
#include <math.h>

#include "decoder.h"

// Keys in fp16 move a score by about 1 in 10,000 of it, and the softmax turns that into as large a share of a weight.
enum { LARGEST_HALF_SCORE = 1024 };

// Tokens of one sequence that go over its cache together.
struct band {
    int32_t row, count, out_row;
};

struct attention {
    struct pass *pass;
    const struct block *block;
    int64_t layer, group, half, width; // the last is in bytes
    int64_t band_count, parts, shares;
    struct band bands[CHUNK];
};

static int64_t group_of(const struct network *network) { return network->heads / max64(1, network->kv_heads); }

int64_t sw_attention_floats(const struct network *network) {
    const int64_t queries = max64(QUERIES, group_of(network)), size = network->head_size;
    return round_up(queries * size, 16) + (queries + QUERY_ROWS) * state_size(size);
}

static char *page_of(const struct attention *task, const struct run *run, int64_t page, int64_t head) {
    const struct network *network = task->pass->network;
    const struct step *step = task->pass->step;
    const int64_t of_head = 2 * PAGE * network->head_size, of_layer = network->kv_heads * of_head;
    const int64_t wide = step->half ? step->wide_layers : 0; // each of them takes the room of two
    const int64_t start = page * (network->page_size + wide * of_layer), place = task->layer + min64(task->layer, wide);
    return run->pages + (start + place * of_layer) * (step->half ? 2 : 4) + head * of_head * task->width;
}

// A query or a key, with its norm and its position.
static void shape_head(const struct attention *task, int64_t row, int64_t start, const struct norm *norm, float *out) {
    const struct pass *pass = task->pass;
    const struct network *network = pass->network;
    const float *cosines = pass->turns + 2 * row * network->pairs;
    pass->loops->normalize(norm, pass->wide + row * pass->wide_stride + start, out, network->head_size);
    if (task->block->rotates)
        pass->loops->rotate(out, cosines, cosines + network->pairs, network->pairs, network->neighbours);
}

static void note_overflow(const struct attention *task) {
    __atomic_store_n(&task->pass->step->overflowed, task->layer + 1, __ATOMIC_RELAXED);
}

static void store_token(const struct attention *task, int64_t row, int64_t head, float *own) {
    const struct pass *pass = task->pass;
    const struct network *network = pass->network;
    const int64_t size = network->head_size, position = pass->places[row].position, place = position % PAGE;
    const int64_t key_at = place / TILE * TILE * size + place % TILE, value_at = (PAGE + place) * size;
    const float *value = pass->wide + row * pass->wide_stride + network->values[head];
    char *page = page_of(task, pass->places[row].run, position / PAGE, head);
    shape_head(task, row, network->keys[head], &task->block->key_norm, own);
    int overflowed = pass->loops->store(own, page + key_at * task->width, TILE, size, task->half);
    overflowed |= pass->loops->store(value, page + value_at * task->width, 1, size, task->half);
    if (overflowed) note_overflow(task);
}

// A sequence's single token is stored by the thread that reads it next, which saves a phase.
static int is_stored_late(const struct attention *task, const struct run *run) {
    return run->count == 1 && (run->wanted || task->layer + 1 < task->pass->network->layers);
}

static void store_tile(void *context, int64_t item, int thread) {
    const struct attention *task = context;
    const struct pass *pass = task->pass;
    const int64_t first = item / pass->network->kv_heads * TILE, head = item % pass->network->kv_heads;
    for (int64_t row = first; row < min64(pass->rows, first + TILE); row++)
        if (!is_stored_late(task, pass->places[row].run))
            store_token(task, row, head, pass->own + thread * pass->own_size);
}

// The pages that a band sees. Up to PARTS of them are a part each, so that cutting them changes no result.
struct reach {
    int64_t first, stop, each;
};

static struct reach reach_of(const struct attention *task, struct band band) {
    const int64_t position = task->pass->places[band.row].position, window = task->block->window;
    const int64_t first = window ? max64(0, position + 1 - window) / PAGE : 0;
    const int64_t stop = (position + band.count - 1) / PAGE + 1;
    return (struct reach){first, stop, divide_up(stop - first, task->parts)};
}

static struct queries queries_of(const struct attention *task, struct band band, int64_t head, float *own) {
    const struct network *network = task->pass->network;
    const int64_t size = network->head_size, group = task->group;
    const float scaling = task->block->scaling;
    float *query = own;
    for (int64_t row = band.row; row < band.row + band.count; row++)
        for (int64_t member = 0; member < group; member++, query += size)
            shape_head(task, row, network->queries[head * group + member], &task->block->query_norm, query);
    for (int64_t i = 0; i < band.count * group * size; i++) own[i] *= scaling;
    const float *slopes = network->slopes ? network->slopes + head * group : NULL;
    const int64_t position = task->pass->places[band.row].position;
    return (struct queries){own, slopes, NULL, band.count * group, group, size, position, task->block->window};
}

static float *states_of_part(const struct attention *task, int64_t unit) {
    return task->pass->parts + unit * task->group * state_size(task->pass->network->head_size);
}

static float *mixed_at(const struct attention *task, int64_t row, int64_t query_head) {
    const struct network *network = task->pass->network;
    return task->pass->mixed + (row * network->heads + query_head) * network->head_size;
}

// One part of one KV head's pages, for one band.
struct unit {
    struct band band;
    const struct run *run;
    int64_t head, part, first, stop, is_last;
};

static struct unit unit_at(const struct attention *task, uint32_t index) {
    const uint32_t kv_heads = task->pass->network->kv_heads, parts = task->parts, whole = index / parts;
    const struct band band = task->bands[task->band_count - 1 - whole / kv_heads]; // the longest work comes first
    const struct reach reach = reach_of(task, band);
    const int64_t first = reach.first + index % parts * reach.each, stop = min64(reach.stop, first + reach.each);
    const struct run *run = task->pass->places[band.row].run;
    return (struct unit){band, run, whole % kv_heads, index % parts, first, stop, first < stop && stop == reach.stop};
}

static void conclude(const struct attention *task, const struct unit *unit, float *state) {
    const struct pass *pass = task->pass;
    const int64_t size = pass->network->head_size;
    for (int64_t row = unit->band.out_row; row < unit->band.out_row + unit->band.count; row++)
        for (int64_t member = 0; member < task->group; member++, state += state_size(size)) {
            if (task->half && fabsf(state[peak_at(size)]) > LARGEST_HALF_SCORE) note_overflow(task);
            const int64_t head = unit->head * task->group + member;
            if (task->block->sinks) state[weight_at(size)] += expf(task->block->sinks[head] - state[peak_at(size)]);
            pass->loops->finish(state, mixed_at(task, row, head), size);
        }
}

// A share is a stretch of units, so it knows which page to fetch next.
static int64_t start_of(const struct attention *task, int64_t share) {
    return task->band_count * task->pass->network->kv_heads * task->parts * share / task->shares;
}

// The share that has a head's first part goes on in that part's states. Later shares leave states for each part.
static void attend_share(void *context, int64_t share, int thread) {
    const struct attention *task = context;
    const struct pass *pass = task->pass;
    const int64_t size = pass->network->head_size, stride = state_size(size);
    const int64_t start = start_of(task, share), end = start_of(task, share + 1);
    float *own = pass->own + thread * pass->own_size;
    float *scratch = own + round_up(max64(QUERIES, task->group) * size, 16), *states = scratch + QUERY_ROWS * stride;
    struct queries queries = {0};
    struct unit unit, following = unit_at(task, start);
    for (int64_t index = start; index < end; index++) {
        unit = following;
        following = index + 1 < end ? unit_at(task, index + 1) : unit;
        const struct unit *ahead = following.first < following.stop ? &following : &unit;
        const int has_first = index - unit.part >= start, has_all = has_first && index - unit.part + task->parts <= end;
        if (unit.is_last && is_stored_late(task, unit.run)) store_token(task, unit.band.row, unit.head, scratch);
        if (index == start || !unit.part) queries = queries_of(task, unit.band, unit.head, own);
        if (!has_first || !unit.part) {
            queries.states = has_all ? states : states_of_part(task, index);
            for (int64_t i = 0; i < queries.count; i++) queries.states[i * stride + weight_at(size)] = 0;
        }
        for (int64_t page = unit.first; page < unit.stop; page++) {
            const char *next = page + 1 < unit.stop ? page_of(task, unit.run, page + 1, unit.head)
                                                    : page_of(task, ahead->run, ahead->first, ahead->head);
            const char *current = page_of(task, unit.run, page, unit.head);
            pass->loops->attend(&queries, current, page * PAGE, task->half, next, scratch);
        }
        if (has_all && unit.part + 1 == task->parts) conclude(task, &unit, states);
    }
}

static void join_parts(const struct attention *task, int64_t share) {
    const int64_t size = task->pass->network->head_size, stride = state_size(size), start = start_of(task, share);
    if (start % task->parts == 0) return;
    const int64_t first = start - start % task->parts, end = min64(first + task->parts, start_of(task, share + 1));
    float *states = states_of_part(task, first);
    for (float *line = states_of_part(task, start); line < states_of_part(task, end); line += 16)
        __builtin_prefetch(line);
    for (int64_t index = start; index < end; index++)
        for (int64_t member = 0; member < task->group; member++)
            task->pass->loops->merge(states + member * stride, states_of_part(task, index) + member * stride, size);
    const struct unit unit = unit_at(task, first);
    if (end == first + task->parts) conclude(task, &unit, states);
}

// Returns whether any token is to be stored beforehand. In the last layer only tokens that get logits attend.
static int find_bands(struct attention *task) {
    const struct step *step = task->pass->step;
    const int64_t longest = max64(1, QUERIES / task->group), is_last = task->layer + 1 == step->network->layers;
    int stores = 0;
    for (int64_t index = 0, end = 0, out_row = 0; index < step->run_count; index++) {
        const struct run *run = step->runs + index;
        end += run->count;
        stores |= !is_stored_late(task, run);
        for (int64_t row = end - (is_last ? run->wanted : run->count), count; row < end; row += count, out_row += count)
            task->bands[task->band_count++] = (struct band){row, count = min64(longest, end - row), out_row};
    }
    return stores;
}

void sw_attend(struct pass *pass, int64_t layer) {
    const struct network *network = pass->network;
    if (!network->heads) return;
    _Alignas(128) struct attention task;
    task.pass = pass, task.block = network->blocks + layer, task.layer = layer, task.group = group_of(network);
    task.half = pass->step->half && layer >= pass->step->wide_layers;
    task.width = task.half ? 2 : 4, task.band_count = 0, task.parts = 1;
    if (find_bands(&task)) sw_spread(pass->team, divide_up(pass->rows, TILE) * network->kv_heads, store_tile, &task);
    const int64_t threads = sw_team_size(pass->team), wholes = task.band_count * network->kv_heads;
    const int decodes = pass->rows == pass->step->run_count;
    if (decodes && threads > 1 && wholes < 4 * threads && pass->rows <= PARTED_ROWS) {
        int64_t pages = 1;
        for (int64_t band = 0; band < task.band_count; band++) {
            const struct reach reach = reach_of(&task, task.bands[band]);
            pages = max64(pages, reach.stop - reach.first);
        }
        task.parts = min64(pages, PARTS);
    }
    task.shares = min64(wholes * task.parts, !decodes ? wholes : pass->rows == 1 ? threads : 2 * threads);
    sw_spread(pass->team, task.shares, attend_share, &task);
    for (int64_t share = 1; share < task.shares && task.parts > 1; share++) join_parts(&task, share);
}
