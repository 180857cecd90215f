// A mixture of experts. Each token's choices are sorted by expert, so that a chosen expert is read once, and no other.
#include <math.h>

#include "decoder.h"

struct mixing {
    const struct pass *pass;
    const struct block *block;
    const struct mixture *mixture;
    int count; // of the experts at work
    struct input inputs[MOST_EXPERTS];
    struct product products[MOST_EXPERTS];
    struct matrix matrices[MOST_EXPERTS];
    int32_t experts[MOST_EXPERTS], starts[MOST_EXPERTS + 1]; // each one's number, and its first place
    int is_down;
};

static void score(const struct mixture *mixture, float *logits) {
    const int64_t count = mixture->router.weight.rows;
    float peak = -INFINITY, total = 0;
    for (int64_t i = 0; i < count; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (int64_t i = 0; i < count; i++)
        total += logits[i] = mixture->sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - peak);
    for (int64_t i = 0; i < count && !mixture->sigmoid; i++) logits[i] /= total;
}

// Closes the first of the greatest that are open, and returns it. Some must be open; NaN is as good as any other.
static int64_t take_best(const float *values, char *is_open, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (is_open[i] && (!is_open[best] || values[i] > values[best])) best = i;
    is_open[best] = 0;
    return best;
}

// A group counts as much as its two best experts.
static void close_weak_groups(const struct mixture *mixture, const float *ranks, char *is_open) {
    const int64_t size = mixture->router.weight.rows / mixture->groups;
    float totals[MOST_EXPERTS];
    char is_weak[MOST_EXPERTS];
    for (int64_t group = 0, start = 0; group < mixture->groups; group++, start += size) {
        totals[group] = ranks[start + take_best(ranks + start, is_open + start, size)];
        totals[group] += ranks[start + take_best(ranks + start, is_open + start, size)];
        is_weak[group] = 1;
    }
    for (int64_t i = 0; i < mixture->chosen_groups; i++) take_best(totals, is_weak, mixture->groups);
    for (int64_t group = 0; group < mixture->groups; group++) memset(is_open + group * size, !is_weak[group], size);
}

static void choose_experts(void *context, int64_t row, int thread) {
    const struct mixing *task = context;
    const struct mixture *mixture = task->mixture;
    const int64_t count = mixture->router.weight.rows;
    float *scores = task->pass->scores + row * count, ranks[MOST_EXPERTS], total = 1e-20f;
    char is_open[MOST_EXPERTS];
    memcpy(ranks, scores, count * sizeof *ranks); // a softmax would make ties of small logits
    score(mixture, scores);
    for (int64_t i = 0; i < count && mixture->preferences; i++) ranks[i] = scores[i] + mixture->preferences[i];
    memset(is_open, 1, count);
    if (mixture->chosen_groups < mixture->groups) close_weak_groups(mixture, ranks, is_open);
    struct choice *choices = task->pass->choices + row * mixture->chosen;
    for (int64_t i = 0; i < mixture->chosen; i++) {
        const int64_t expert = take_best(ranks, is_open, count);
        choices[i] = (struct choice){expert - mixture->first, -1, scores[expert]};
        total += scores[expert];
    }
    for (int64_t i = 0; i < mixture->chosen; i++) choices[i].weight *= mixture->gain / (mixture->normalizes ? total : 1);
}

// Gives each choice of one of this rank's experts a place. Those of one expert are adjacent.
static void sort_choices(struct mixing *task, int64_t rows) {
    const struct pass *pass = task->pass;
    const int64_t own = task->mixture->own, chosen = task->mixture->chosen;
    int32_t next[MOST_EXPERTS], worker[MOST_EXPERTS];
    memset(next, 0, own * sizeof *next);
    for (const struct choice *choice = pass->choices; choice < pass->choices + rows * chosen; choice++)
        if (0 <= choice->expert && choice->expert < own) next[choice->expert]++;
    task->count = task->starts[0] = 0;
    for (int32_t expert = 0; expert < own; expert++) {
        if (!next[expert]) continue;
        const int32_t index = worker[expert] = task->count++;
        task->experts[index] = expert, task->starts[index + 1] = task->starts[index] + next[expert];
        next[expert] = task->starts[index];
    }
    for (int64_t i = 0; i < rows * chosen; i++) {
        struct choice *choice = pass->choices + i;
        if (choice->expert < 0 || choice->expert >= own) continue;
        choice->place = next[choice->expert]++;
        pass->visits[choice->place] = (struct visit){i / chosen, worker[choice->expert]};
    }
}

static void prepare_visit(void *context, int64_t place, int thread) {
    const struct mixing *task = context;
    const struct pass *pass = task->pass;
    const struct mixture *mixture = task->mixture;
    const struct visit visit = pass->visits[place];
    const struct input *input = task->inputs + visit.worker;
    const int64_t row = place - task->starts[visit.worker], width = mixture->down.weight.columns;
    float *out = (float *)input->values + row * input->stride;
    const float *inner = pass->inner + place * pass->inner_stride;
    if (!task->is_down) memcpy(out, pass->normed + visit.row * input->columns, input->columns * sizeof *out);
    else if (mixture->limit) pass->loops->activate_limited(mixture->limit, mixture->slope, inner, out, width);
    else pass->loops->activate(task->block->activation, inner, inner + width, out, width);
    sw_prepare_row(input, row, task->products + visit.worker, 1);
}

// Takes every visit through its expert's part of the stack.
static void project_visits(struct mixing *task, const struct linear *stack, float *in, int64_t in_stride, float *out,
                           int64_t out_stride) {
    const int64_t height = stack->weight.rows / task->mixture->own, columns = stack->weight.columns;
    char *scratch = task->pass->prepared;
    for (int i = 0; i < task->count; i++) {
        const int64_t start = task->starts[i], rows = task->starts[i + 1] - start, first = task->experts[i] * height;
        const float *bias = stack->bias ? stack->bias + first : NULL;
        task->matrices[i] = rows_of(stack->weight, first, first + height);
        task->inputs[i] = (struct input){in + start * in_stride, rows, columns, in_stride, scratch};
        task->products[i] = (struct product){task->matrices + i, bias, out + start * out_stride, out_stride};
        scratch += sw_scratch_bytes(rows, columns);
    }
    sw_spread(task->pass->team, task->starts[task->count], prepare_visit, task);
    sw_multiply_each(task->pass->team, task->inputs, task->products, task->count);
}

// In the order of the token's own choices, so that the other tokens change nothing.
static void add_visits(void *context, int64_t row, int thread) {
    const struct mixing *task = context;
    const struct pass *pass = task->pass;
    const int64_t hidden = pass->network->hidden, chosen = task->mixture->chosen;
    float *restrict out = pass->residual + row * hidden;
    for (const struct choice *choice = pass->choices + row * chosen; choice < pass->choices + (row + 1) * chosen; choice++) {
        if (choice->place < 0) continue;
        const float *restrict result = pass->visited + choice->place * pass->visited_stride, weight = choice->weight;
        for (int64_t i = 0; i < hidden; i++) out[i] += weight * result[i];
    }
}

void sw_mix(struct pass *pass, const struct block *block, int64_t rows) {
    const struct mixture *mixture = &block->mixture;
    _Alignas(128) struct mixing task;
    task.pass = pass, task.block = block, task.mixture = mixture, task.is_down = 0;
    const struct source normed = {NULL, NULL, pass->normed, rows, pass->network->hidden};
    sw_project(pass, &normed, &mixture->router, 1, pass->scores, mixture->router.weight.rows, 0);
    sw_spread(pass->team, rows, choose_experts, &task);
    sort_choices(&task, rows);
    if (!task.count) return;
    project_visits(&task, &mixture->up, pass->visited, pass->visited_stride, pass->inner, pass->inner_stride);
    task.is_down = 1;
    project_visits(&task, &mixture->down, pass->inner, pass->inner_stride, pass->visited, pass->visited_stride);
    sw_spread(pass->team, rows, add_visits, &task);
}
