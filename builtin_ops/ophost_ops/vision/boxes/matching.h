/* Greedy matching of rows with columns, for bipartite_matching and MultiBoxTarget. */
#ifndef OPHOST_OPS_BOX_MATCHING_H
#define OPHOST_OPS_BOX_MATCHING_H

#include "ranking.h"

/* The first of the best free places along a row or a column, or -1. */
static int64_t favourite(const real *line, int64_t stride, const int64_t *partners, int64_t count,
                         real sign, real best) {
    int64_t choice = -1;
    for (int64_t i = 0; i < count; i++) {
        real score = line[i * stride] * sign;
        if (__builtin_expect(score > best, 0) && partners[i] < 0) best = score, choice = i;
    }
    return choice;
}

/* Fill `everyone` with the column of each row and then the row of each column, or -1. A row of
 * `scores` starts `pitch` after the one before.
 *
 * The result is that of taking pairs by falling `sign * score` while that is above `floor`, the
 * earlier of equals first. Nothing is sorted, though. A row and a column that are each other's
 * favourites must end up together, and going from favourite to favourite soon finds such a pair,
 * so each row and column is scanned only a few times. */
static int match_greedily(const real *scores, int64_t rows, int64_t columns, int64_t pitch,
                          real sign, real floor, int64_t *everyone) {
    int64_t *partners[] = {everyone, everyone + rows};
    int64_t counts[] = {rows, columns}, strides[] = {pitch, 1};
    for (int64_t i = 0; i < rows + columns; i++) everyone[i] = -1;
    /* The path alternates between the sides, and starts on the shorter one. */
    int first_side = rows > columns;
    SCRATCH(int64_t, path, 2 * counts[first_side]);
    for (int64_t start = 0; start < counts[first_side]; start++) {
        path[0] = start;
        for (int64_t length = partners[first_side][start] < 0; length;) {
            int64_t here = path[length - 1], side = (first_side + length - 1) % 2;
            int64_t choice = favourite(scores + here * strides[side], strides[!side],
                                       partners[!side], counts[!side], sign, floor);
            if (choice < 0) length--;
            else if (length > 1 && choice == path[length - 2])
                partners[side][here] = choice, partners[!side][choice] = here, length -= 2;
            else path[length++] = choice;
        }
    }
    return OPH_OK;
}

typedef struct {
    const real *data;
    real *row_out, *column_out;
    int64_t images, rows, columns, topk;
    real sign, floor;
} MatchJob;

static int match_image(void *closure, int64_t image) {
    const MatchJob job = *(MatchJob *)closure;
    const real *data = job.data + image * job.rows * job.columns;
    real *row_out = job.row_out + image * job.rows;
    real *column_out = job.column_out + image * job.columns;
    SCRATCH(int64_t, chosen, job.rows + job.columns);
    SCRATCH(int64_t, order, job.rows);
    SCRATCH(real, scores, job.rows);
    if (match_greedily(data, job.rows, job.columns, job.columns, job.sign, job.floor, chosen))
        return OPH_NO_MEMORY;
    for (int64_t row = 0; row < job.rows; row++, data += job.columns)
        scores[row] = chosen[row] < 0 ? job.floor : data[chosen[row]] * job.sign;
    int64_t pairs;
    if (best_first(scores, job.rows, job.floor, job.topk, order, &pairs)) return OPH_NO_MEMORY;
    fill(row_out, job.rows, -1);
    fill(column_out, job.columns, -1);
    for (int64_t *row = order; row < order + pairs; row++)
        row_out[*row] = chosen[*row], column_out[chosen[*row]] = *row;
    return OPH_OK;
}

static int run_matching(MatchJob job) {
    return oph_parallel_for(match_image, &job, job.images, 8 * job.images * job.rows * job.columns);
}

#endif
