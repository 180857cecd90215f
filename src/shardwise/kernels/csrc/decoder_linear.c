// The decoder's linear layers: their inputs, their products and their low-rank updates.
#include <time.h>

#include "decoder.h"

void sw_spent(struct pass *pass, enum phase phase) {
    if (!pass->step->nanoseconds) return;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    const int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
    if (pass->clock) pass->step->nanoseconds[phase] += now - pass->clock;
    pass->clock = now;
}

struct projection {
    const struct pass *pass;
    const struct source *source;
    const struct linear *first;
    struct input input;
    struct product products[2 * MOST_LINEARS];
    int count;
    int64_t rows_each;
};

static void pad_row(const struct linear *linear, const float *in, float *out) {
    memset(out, 0, linear->weight.columns * sizeof *out);
    for (const int64_t *span = linear->spans; span < linear->spans + 2 * linear->span_count; span += 2) {
        memcpy(out + span[0], in, (span[1] - span[0]) * sizeof *out);
        in += span[1] - span[0];
    }
}

static void prepare_rows(void *context, int64_t item, int thread) {
    const struct projection *task = context;
    const struct source *source = task->source;
    for (int64_t row = item * task->rows_each; row < min64(source->rows, (item + 1) * task->rows_each); row++) {
        float *values = source->values + row * source->stride;
        if (source->make) source->make(task->pass, source, row, values);
        if (task->first->spans) pad_row(task->first, values, task->pass->padded + row * task->input.stride);
        sw_prepare_row(&task->input, row, task->products, task->count);
    }
}

// `narrow` is [rows, rank], and has been scaled.
void sw_add_update(struct pass *pass, const struct linear *linear, float *narrow, int64_t rows, float *out,
                   int64_t stride) {
    const struct input input = {narrow, rows, linear->up.columns, linear->up.columns, pass->prepared};
    sw_multiply(pass->team, &input, &(struct product){&linear->up, NULL, out, stride, 1}, 1);
}

static float *narrow_of(const struct pass *pass, int index) {
    return pass->narrow + index * CHUNK * pass->network->largest_rank;
}

void sw_project(struct pass *pass, const struct source *source, const struct linear *linears, int count, float *out,
                int64_t stride, int accumulate) {
    const int64_t rows = source->rows, columns = linears->weight.columns;
    struct projection task = {pass, source, linears, {source->values, rows, columns, source->stride, pass->prepared}};
    if (linears->spans) task.input.values = pass->padded, task.input.stride = columns;
    float *own = out;
    for (int i = 0; i < count; own += linears[i++].weight.rows) {
        const struct linear *linear = linears + i;
        if (!linear->weight.rows) continue;
        task.products[task.count++] = (struct product){&linear->weight, linear->bias, own, stride, accumulate};
        if (linear->up.columns)
            task.products[task.count++] = (struct product){&linear->down, NULL, narrow_of(pass, i), linear->up.columns};
    }
    if (!task.count || !columns) return;
    task.rows_each = max64(1, min64(8, rows / (2 * sw_team_size(pass->team))));
    sw_spread(pass->team, divide_up(rows, task.rows_each), prepare_rows, &task);
    sw_spent(pass, source->phase);
    sw_multiply_prepared(pass->team, &task.input, task.products, task.count);
    own = out;
    for (int i = 0; i < count; own += linears[i++].weight.rows) {
        const struct linear *linear = linears + i;
        if (!linear->weight.rows || !linear->up.columns) continue;
        float *narrow = narrow_of(pass, i), scale = linear->scale;
        for (int64_t k = 0; k < rows * linear->up.columns; k++) narrow[k] *= scale;
        sw_add_update(pass, linear, narrow, rows, own, stride);
    }
}
