// One parallel region on torch's own OpenMP threads, with any number of phases inside it.
//
// The calling thread leads: it runs ordinary serial code, and spreads loops over whichever helpers are awake. It
// waits only for items that a helper has begun, so a helper that has no core holds nobody up.
#pragma once

#include "common.h"

struct team;

// Calls `lead` once, on this thread, with a team of at most `threads` threads.
void sw_with_team(int threads, void (*lead)(struct team *, void *context), void *context);

// At least 1, and at most the `threads` asked for. A null team stands for the calling thread alone.
int sw_team_size(const struct team *);

// Calls `work` for each item in [0, count), and returns when all are done. `thread` is below the team's size, and no
// two calls that overlap share it, so it can index scratch memory. Only the leader calls this, and not from `work`.
// A phase costs some tenths of a microsecond, and an item some hundredths. `count` is below 2^31.
void sw_spread(struct team *, int64_t count, void (*work)(void *context, int64_t item, int thread), void *context);

// The same, with one call for each run of neighbouring items.
void sw_spread_runs(struct team *, int64_t count, void (*work)(void *context, int64_t first, int64_t end, int thread),
                    void *context);

// A region with one phase.
void sw_spread_once(int threads, int64_t count, void (*work)(void *context, int64_t item, int thread), void *context);
