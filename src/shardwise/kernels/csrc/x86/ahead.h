// With many inputs, a kernel reads its weights in a burst and then computes for a long time. While it does, it asks
// for the rows that come next, evenly and in the order of their addresses.
#pragma once

#include "vectors.h"

struct ahead {
    uintptr_t next, step;
};

// Asks for `rows` rows at once.
VECTOR void prefetch_rows(const uint8_t *data, int64_t stride, int64_t bytes, int64_t row, int rows) {
    uintptr_t first = (uintptr_t)data + row * stride;
    if (stride == bytes) {
        bytes *= rows;
        rows = 1;
    }
    for (int i = 0; i < rows; i++)
        for (int64_t offset = 0; offset < bytes; offset += 64) prefetch(first + i * stride + offset);
}

// Plans to ask for `rows` rows of the matrix, from `row` on, over `requests` requests.
VECTOR struct ahead look_ahead(const struct matrix *matrix, int64_t row, int rows, int64_t requests) {
    int64_t bytes = matrix->columns * dtype_size(matrix->dtype);
    if (matrix->bits) {
        int64_t units = divide_up(matrix->columns, UNIT);
        int64_t groups = matrix->group_size == UNIT ? units : divide_up(matrix->columns, matrix->group_size);
        bytes = units * 4 * matrix->bits;
        prefetch_rows(matrix->scales, matrix->scale_stride, 2 * groups, row, rows);
        if (matrix->zeros) prefetch_rows(matrix->zeros, matrix->zero_stride, groups, row, rows);
    }
    if (matrix->data_stride > bytes + bytes / 4) { // a range of columns: the gaps are not worth fetching
        prefetch_rows(matrix->data, matrix->data_stride, bytes, row, rows);
        return (struct ahead){(uintptr_t)matrix, 0};
    }
    uintptr_t first = (uintptr_t)matrix->data + row * matrix->data_stride;
    return (struct ahead){first, divide_up(rows * matrix->data_stride, requests)};
}

VECTOR void request(struct ahead *ahead, int requests) {
    UNROLLED for (int i = 0; i < requests; i++) prefetch(ahead->next + i * ahead->step);
    ahead->next += requests * ahead->step;
}
