/* Pools the bins of regions from a feature map, and carries their gradients back.
 *
 * A bin is a run of rows by a run of columns, taken from the tables that taps.py describes. Each
 * task takes one image and a block of channels. It transposes the pixels that its regions read,
 * and no others, to channels last, so that one weight serves whole vectors of channels. Going
 * back, a task is the only writer of its planes, and adds the regions in their order.
 *
 * All arrays are contiguous, no extent is 0, and every pixel in the tables lies on the map. */
#include "sampling.h"

/* Python has the same values, and the same fields in the same order. */
enum { SUM, SUM_GRADIENT, MAX, MAX_GRADIENT };

typedef struct {
    int64_t element_bytes, images, height, width, regions;
    int64_t classes, class_channels; /* the output's channels; each class has its own runs */
    int64_t bins_down, bins_across;
    int64_t cells_down, cells_across; /* each cell of bins reads its own channels of the map */
    int64_t runs_per_bin;             /* if 0, a row or column of bins shares one run */
} Layout;

enum {
    BLOCK_BYTES = OPH_VECTOR_BYTES > 16 ? 128 : 64, /* of one pixel: at most UNITS vectors */
    UNITS = 4,                                      /* accumulators in a bin's inner loop */
    TILE_BINS = 64,                                 /* bins that are transposed together */
    WORD_COLUMNS = 64 * STRIP_COLUMNS,              /* columns that a word of marks covers */
};

typedef struct {
    Layout layout;
    int64_t operation, slots;
    const int64_t *order, *starts;
    const int32_t *pixels;
    const void *y_weights, *x_weights, *data, *grad;
    void *result;
    int64_t blocks, chunks, packs;
} Job;

/* A rectangle of bins. */
typedef struct {
    int64_t top, bottom, left, right;
} Bins;

/* Where one axis's run for bin (i, j) of region 0 lies in the tables. */
typedef struct {
    int64_t first, down, across;
} Runs;

typedef struct {
    const Job *job;
    const int64_t *regions, *regions_end;
    Bins cell;
    Runs y, x;
    int64_t channel, channels; /* the first of the output's channels, and how many */
    int64_t plane, plane_step; /* the first one's place in the map, and the way to the next */
} Task;

/* The pixels that a task reads, by strips, and where each row lies once packed. */
typedef struct {
    uint64_t *marks;      /* `words` for each row; a bit is a strip of columns */
    int64_t *row_offsets; /* of column 0, in elements; valid for marked rows */
    int64_t words, elements;
} Patch;

OPH_INLINE int64_t run_at(Runs runs, int64_t i, int64_t j) {
    return runs.first + i * runs.down + j * runs.across;
}

static Task task_of(const Job *job, int64_t index) {
    const Layout *layout = &job->layout;
    int64_t chunk = index % job->chunks, block = (index /= job->chunks) % job->blocks;
    int64_t class = (index /= job->blocks) % layout->classes;
    int64_t cells = layout->cells_down * layout->cells_across;
    int64_t cell = (index /= layout->classes) % cells, image = index / cells;
    int64_t row = cell / layout->cells_across, column = cell % layout->cells_across;
    int64_t down = layout->bins_down, across = layout->bins_across;

    Task task = {.job = job};
    int64_t count = job->starts[image + 1] - job->starts[image];
    task.regions = job->order + job->starts[image] + count * chunk / job->chunks;
    task.regions_end = job->order + job->starts[image] + count * (chunk + 1) / job->chunks;
    task.cell.top = ceil_div(row * down, layout->cells_down);
    task.cell.bottom = ceil_div((row + 1) * down, layout->cells_down);
    task.cell.left = ceil_div(column * across, layout->cells_across);
    task.cell.right = ceil_div((column + 1) * across, layout->cells_across);

    int64_t step = layout->regions * job->slots, class_step = down * across * step;
    if (layout->runs_per_bin) {
        task.y = (Runs){class * class_step, across * step, step};
        task.x = (Runs){(layout->classes + class) * class_step, across * step, step};
    } else {
        task.y = (Runs){0, step, 0};
        task.x = (Runs){down * step, 0, step};
    }

    int64_t block_channels = BLOCK_BYTES / layout->element_bytes;
    int64_t area = layout->height * layout->width;
    task.channel = class * layout->class_channels + block * block_channels;
    task.channels = smaller(block_channels, layout->class_channels - block * block_channels);
    task.plane_step = cells * area;
    task.plane = (image * layout->classes * layout->class_channels + task.channel) * task.plane_step
                 + cell * area;
    return task;
}

/* Marks each column that the region reads on each row that it reads. */
OPH_INLINE void mark_region(const Task *task, int64_t region, uint64_t *restrict marks,
                            int64_t word, int64_t words) {
    const int32_t *pixels = task->job->pixels + region * task->job->slots;
    Bins cell = task->cell;
    int shared = !task->job->layout.runs_per_bin;
    uint64_t strips = 0;
    for (int64_t i = cell.top; i < (shared ? smaller(cell.top + 1, cell.bottom) : cell.bottom); i++)
        for (int64_t j = cell.left; j < cell.right; j++) {
            const int32_t *run = pixels + run_at(task->x, i, j);
            for (int32_t tap = 1; tap <= run[0]; tap++) {
                uint32_t column = run[tap];
                strips |= (uint64_t)(column / WORD_COLUMNS == word) << column / STRIP_COLUMNS % 64;
            }
        }
    if (!strips) return;
    for (int64_t i = cell.top; i < cell.bottom; i++)
        for (int64_t j = cell.left; j < (shared ? cell.left + 1 : cell.right); j++) {
            const int32_t *run = pixels + run_at(task->y, i, j);
            for (int32_t tap = 1; tap <= run[0]; tap++) marks[run[tap] * words + word] |= strips;
        }
}

/* The packed map holds the marked rows, from the first marked column to the last, at `pitch`
 * elements a pixel. Free `marks` afterwards; it is NULL if memory ran out. */
static Patch patch_of(const Task *task, int64_t pitch) {
    int64_t height = task->job->layout.height;
    int64_t words = ceil_div(task->job->layout.width, WORD_COLUMNS);
    Patch patch = {.marks = calloc(height * (words + 1), sizeof(uint64_t)), .words = words};
    if (!patch.marks) return patch;
    patch.row_offsets = (int64_t *)patch.marks + height * words;

    int64_t left = INT32_MAX, right = 0;
    for (int64_t word = 0; word < words; word++) {
        for (const int64_t *region = task->regions; region < task->regions_end; region++)
            mark_region(task, *region, patch.marks, word, words);
        uint64_t strips = 0;
        for (int64_t y = 0; y < height; y++) strips |= patch.marks[y * words + word];
        if (!strips) continue;
        left = smaller(left, word * WORD_COLUMNS + __builtin_ctzll(strips) * STRIP_COLUMNS);
        right = (word + 1) * WORD_COLUMNS - __builtin_clzll(strips) * STRIP_COLUMNS;
    }
    for (int64_t y = 0; y < height; y++) {
        uint64_t strips = 0;
        for (int64_t word = 0; word < words; word++) strips |= patch.marks[y * words + word];
        if (!strips) continue;
        patch.row_offsets[y] = patch.elements - left * pitch;
        patch.elements += (right - left) * pitch;
    }
    return patch;
}

#define real float
#define real_bits int32_t
#include "regions_task.h"

#define real double
#define real_bits int64_t
#include "regions_task.h"

/* Forward tasks can share an image, each taking a chunk of its regions. But each packs again, so
 * beyond a handful of tasks that is done only where a chunk reads every pixel many times. */
static int64_t count_chunks(const Job *job, int64_t tasks, int64_t cell_bins) {
    const Layout *layout = &job->layout;
    int64_t regions = ceil_div(layout->regions, layout->images);
    int64_t plenty = smaller(ceil_div(32, tasks), regions);
    if (!job->packs) return plenty;
    int64_t affordable = regions * cell_bins / (4 * layout->height * layout->width);
    return smaller(plenty, larger(affordable, ceil_div(4, tasks)));
}

/* order: the regions, image by image. starts: where each image begins in it, and the end.
 * data: the map, for all but SUM_GRADIENT. grad: the bins' gradients, for the two gradients.
 * result: the bins or the map's gradient; all of it is written.
 * Bins lie as (regions, channels, bins). With several cells they lie as (bins, regions, channels),
 * or every task would write to every cache line. */
OPH_EXPORT int pool_regions(int64_t operation, const int64_t *fields, const int64_t *order,
                            const int64_t *starts, int64_t slots, const int32_t *pixels,
                            const void *y_weights, const void *x_weights, const void *data,
                            const void *grad, void *result) {
    Job job = {.operation = operation, .slots = slots, .order = order, .starts = starts,
               .pixels = pixels, .y_weights = y_weights, .x_weights = x_weights, .data = data,
               .grad = grad, .result = result};
    memcpy(&job.layout, fields, sizeof job.layout);
    const Layout *layout = &job.layout;
    int64_t cells = layout->cells_down * layout->cells_across;
    int64_t bins = layout->bins_down * layout->bins_across, cell_bins = ceil_div(bins, cells);
    int64_t channels = layout->classes * layout->class_channels;

    /* Packing needs channels to fill a vector, and some bins to repay the setting up. */
    job.packs = layout->class_channels * layout->element_bytes >= OPH_VECTOR_BYTES
                && layout->regions * cell_bins >= 8 * layout->images;
    job.blocks = ceil_div(layout->class_channels * layout->element_bytes, BLOCK_BYTES);
    int64_t tasks = layout->images * cells * layout->classes * job.blocks;
    int64_t work = 8 * layout->regions * channels * bins;
    job.chunks = grad ? 1 : count_chunks(&job, tasks, cell_bins);
    if (grad) work += layout->images * cells * channels * layout->height * layout->width;
    oph_task run = layout->element_bytes == sizeof(float) ? run_task_float : run_task_double;
    return oph_parallel_for(run, &job, tasks * job.chunks, work);
}
