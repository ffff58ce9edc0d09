/* box_nms and its gradient, an image to a task. */
#include "ranking.h"
#include "suppression.h"

/* As box_nms.py lays it out. */
typedef struct {
    int64_t images, count, width, box_at, score_at, class_at;
    int64_t topk, background, force, from_centres, to_centres;
} NmsLayout;

typedef struct {
    const real *data;
    real *out;
    int64_t *sources, *comparisons;
    const NmsLayout *layout;
    real overlap, floor;
} NmsJob;

static int nms_image(void *closure, int64_t image) {
    const NmsJob job = *(NmsJob *)closure;
    const NmsLayout at = *job.layout;
    const real *rows = job.data + image * at.count * at.width;
    real *result = job.out + image * at.count * at.width;

    SCRATCH(real, scores, at.count);
    SCRATCH(int64_t, order, at.count);
    for (int64_t i = 0; i < at.count; i++) {
        const real *row = rows + i * at.width;
        int is_background = at.class_at >= 0 && row[at.class_at] == (double)at.background;
        scores[i] = is_background ? job.floor : row[at.score_at];
    }
    int64_t ranked;
    if (best_first(scores, at.count, job.floor, at.topk, order, &ranked)) return OPH_NO_MEMORY;

    SCRATCH(Candidate, candidates, ranked);
    SCRATCH(int64_t, survivors, ranked);
    for (int64_t rank = 0; rank < ranked; rank++) {
        const real *row = rows + order[rank] * at.width, *box = row + at.box_at;
        candidates[rank] = (Candidate){at.from_centres ? centre_box(box) : corner_box(box, 0),
                                       at.force || at.class_at < 0 ? 0 : trunc(row[at.class_at])};
    }
    Outcome outcome;
    if (suppress(candidates, ranked, job.overlap, 0, ranked, survivors, &outcome))
        return OPH_NO_MEMORY;
    if (job.comparisons) job.comparisons[image] = outcome.comparisons;

    int64_t kept = outcome.survivors;
    for (int64_t place = 0; place < kept; place++, result += at.width) {
        memcpy(result, rows + order[survivors[place]] * at.width, at.width * sizeof(real));
        if (at.from_centres == at.to_centres) continue;
        for (real *box = result + at.box_at; box < result + at.box_at + 2; box++) {
            real a = box[0], b = box[2];
            box[0] = at.from_centres ? a - b * HALF : (a + b) * HALF;
            box[2] = at.from_centres ? a + b * HALF : b - a;
        }
    }
    fill(result, (at.count - kept) * at.width, -1);
    if (job.sources)
        for (int64_t place = 0; place < at.count; place++)
            job.sources[image * at.count + place] = place < kept ? order[survivors[place]] : -1;
    return OPH_OK;
}

/* Here `data` is the gradient of the output. */
static int return_image(void *closure, int64_t image) {
    const NmsJob job = *(NmsJob *)closure;
    const NmsLayout at = *job.layout;
    const real *grad = job.data + image * at.count * at.width;
    const int64_t *sources = job.sources + image * at.count;
    real *result = job.out + image * at.count * at.width;
    fill(result, at.count * at.width, 0);
    for (int64_t place = 0; place < at.count && sources[place] >= 0; place++) {
        real *row = result + sources[place] * at.width;
        memcpy(row, grad + place * at.width, at.width * sizeof(real));
        if (at.from_centres == at.to_centres) continue;
        for (real *box = row + at.box_at; box < row + at.box_at + 2; box++) {
            real a = box[0], b = box[2];
            box[0] = at.from_centres ? a + b : a * HALF - b;
            box[2] = at.from_centres ? (b - a) * HALF : a * HALF + b;
        }
    }
    return OPH_OK;
}

static int run_nms(oph_task task, NmsJob job, int64_t work_per_value) {
    const NmsLayout *at = job.layout;
    return oph_parallel_for(task, &job, at->images,
                            work_per_value * at->images * at->count * at->width);
}
