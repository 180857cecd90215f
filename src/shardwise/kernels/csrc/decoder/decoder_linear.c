// The decoder's linear layers: their inputs, their products and their low-rank updates.
#include "decoder.h"

enum {
    SHARE_UNIT = 16,               // outputs, a cache line of them
    LARGEST_FIXED_SHARE = 3 << 19, // weights; beyond it, unequal cores would cost more than the fixed shares save
};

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
    sw_multiply(pass->team, &input, &(struct product){&linear->up, NULL, out, stride, 1, linear->gain}, 1);
}

static float *narrow_of(const struct pass *pass, int index) {
    return pass->narrow + index * CHUNK * pass->network->largest_rank;
}

// With one row and small matrices, handing data from core to core takes longer than making it. So each thread makes
// the row for itself, and multiplies it by a fixed share of the outputs.
struct lone_row {
    const struct pass *pass;
    struct source source;
    const struct linear *linears;
    float *out;
    int32_t count, accumulate;
    int64_t outputs, each;
};

static void multiply_share(void *context, int64_t share, int thread) {
    const struct lone_row task = *(const struct lone_row *)context;
    const int64_t from = share * task.each, to = min64(task.outputs, from + task.each);
    struct matrix matrices[MOST_LINEARS];
    struct product products[MOST_LINEARS];
    int count = 0;
    for (int64_t i = 0, base = 0; i < task.count; base += task.linears[i++].weight.rows) {
        const struct linear *linear = task.linears + i;
        const int64_t first = max64(0, from - base), stop = min64(linear->weight.rows, to - base);
        if (first >= stop) continue;
        matrices[count] = rows_of(linear->weight, first, stop);
        const float *bias = linear->bias ? linear->bias + first : NULL;
        float *out = task.out + base + first;
        products[count] = (struct product){matrices + count, bias, out, 0, task.accumulate, linear->gain};
        count++;
    }
    for (int64_t i = from; i < to && task.accumulate; i += SHARE_UNIT) __builtin_prefetch(task.out + i, 1);
    const int64_t columns = task.linears->weight.columns;
    float *own = task.pass->own + thread * task.pass->own_size;
    if (task.source.make) task.source.make(task.pass, &task.source, 0, own);
    const struct input input = {task.source.make ? own : task.source.values, 1, columns, columns, own + columns};
    sw_multiply(NULL, &input, products, count);
}

static int project_lone_row(struct lone_row *task) {
    for (int i = 0; i < task->count; task->outputs += task->linears[i++].weight.rows)
        if (task->linears[i].spans || task->linears[i].up.columns) return 0;
    task->each = round_up(divide_up(task->outputs, sw_team_size(task->pass->team)), SHARE_UNIT);
    const int64_t weights = task->each * task->linears->weight.columns;
    if (!weights || weights > LARGEST_FIXED_SHARE) return 0;
    sw_spread(task->pass->team, divide_up(task->outputs, task->each), multiply_share, task);
    return 1;
}

void sw_project(struct pass *pass, const struct source *source, const struct linear *linears, int count, float *out,
                int64_t stride, int accumulate) {
    _Alignas(128) struct lone_row lone = {pass, *source, linears, out, count, accumulate};
    if (source->rows == 1 && project_lone_row(&lone)) return;
    const int64_t rows = source->rows, columns = linears->weight.columns;
    struct projection task = {pass, source, linears, {source->values, rows, columns, source->stride, pass->prepared}};
    if (linears->spans) task.input.values = pass->padded, task.input.stride = columns;
    float *own = out;
    for (int i = 0; i < count; own += linears[i++].weight.rows) {
        const struct linear *linear = linears + i;
        if (!linear->weight.rows) continue;
        task.products[task.count++] =
            (struct product){&linear->weight, linear->bias, own, stride, accumulate, linear->gain};
        if (linear->up.columns)
            task.products[task.count++] = (struct product){&linear->down, NULL, narrow_of(pass, i), linear->up.columns};
    }
    if (!task.count || !columns) return;
    task.rows_each = max64(1, min64(8, rows / (2 * sw_team_size(pass->team))));
    sw_spread(pass->team, divide_up(rows, task.rows_each), prepare_rows, &task);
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
