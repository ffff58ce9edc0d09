/* One task of regions.c, for the type `real`: the moving of data to and from channels last. */

#define Run TYPED(Run)
#define View TYPED(View)
#define Tile TYPED(Tile)

typedef OPH_VECTOR(real) TYPED(Vector);
typedef OPH_VECTOR(real_bits) TYPED(Bits);

typedef struct {
    int32_t count;
    const int32_t *pixels;
    const real *weights;
} Run;

/* The task's channels of one image. */
typedef struct {
    real *map;                  /* packed or not: the data, or SUM_GRADIENT's running sums */
    real *gradient;             /* never packed; NULL going forward */
    const int64_t *row_offsets; /* if packed */
    int64_t pitch;              /* elements of a packed pixel, and of a bin in a tile */
    int64_t channels, width, plane_step;
} View;

/* Some bins of one region, channels last. */
typedef struct {
    int64_t region;
    Bins bins;
    real *values;
    uintptr_t ahead; /* memory to fetch meanwhile, a block for each bin */
} Tile;

#define PACKED 1
#include "regions_bins.h"
#define PACKED 0
#include "regions_bins.h"

/* Transposes each stretch of marked strips from `planes` to the packed map, or `back`. */
static void TYPED(move_patch)(const Task *task, const Patch *patch, const View *view, real *planes,
                              int back) {
    int64_t width = view->width, pitch = view->pitch, channels = view->channels;
    for (int64_t y = 0; y < task->job->layout.height; y++)
        for (int64_t word = 0; word < patch->words; word++)
            for (uint64_t strips = patch->marks[y * patch->words + word]; strips;) {
                uint64_t rest = strips & (strips + (strips & -strips));
                int64_t left = word * WORD_COLUMNS + __builtin_ctzll(strips) * STRIP_COLUMNS;
                int64_t count = __builtin_popcountll(strips ^ rest) * STRIP_COLUMNS;
                count = smaller(count, width - left);
                strips = rest;

                real *planar = planes + y * width + left;
                real *packed = view->map + (patch->row_offsets[y] + left * pitch);
                if (back) {
                    TYPED(transpose)(packed, pitch, planar, view->plane_step, count, channels);
                    continue;
                }
                /* Spare lanes are computed too, and stale bits there could be slow denormals. */
                for (int64_t x = 1; channels < pitch && x <= count; x++)
                    *(TYPED(Vector) *)(packed + x * pitch - LANES) = (TYPED(Vector)){0};
                TYPED(transpose)(planar, view->plane_step, packed, pitch, channels, count);
            }
}

/* Copies the tile to its place in `all`, which holds every bin, or `back` from there. */
OPH_INLINE void TYPED(move_tile)(const Task *task, const Tile *tile, int64_t pitch, real *all,
                                 int back) {
    const Layout *layout = &task->job->layout;
    int64_t across = layout->bins_across, channels = task->channels;
    int64_t all_channels = layout->classes * layout->class_channels;
    int64_t channel = tile->region * all_channels + task->channel;
    Bins bins = tile->bins;
    if (layout->cells_down * layout->cells_across == 1) {
        int64_t step = layout->bins_down * across;
        int64_t count = (bins.bottom - bins.top) * (bins.right - bins.left);
        real *place = all + channel * step + bins.top * across + bins.left;
        if (back) TYPED(transpose)(place, step, tile->values, pitch, channels, count);
        else TYPED(transpose)(tile->values, pitch, place, step, count, channels);
        return;
    }
    real *bin = tile->values;
    for (int64_t i = bins.top; i < bins.bottom; i++)
        for (int64_t j = bins.left; j < bins.right; j++, bin += pitch) {
            real *place = all + (i * across + j) * layout->regions * all_channels + channel;
            memcpy(back ? bin : place, back ? place : bin, channels * sizeof(real));
        }
}

/* The bins that are moved next: this region's results, or the following region's gradients. */
OPH_INLINE uintptr_t TYPED(next_moved)(const Task *task, const int64_t *region, Bins bins) {
    const Job *job = task->job;
    const Layout *layout = &job->layout;
    if (job->grad && region + 1 < task->regions_end) region++;
    int64_t all_channels = layout->classes * layout->class_channels;
    int64_t channel = *region * all_channels + task->channel;
    int64_t bin = bins.top * layout->bins_across + bins.left;
    int64_t offset = layout->cells_down * layout->cells_across == 1
                         ? channel * layout->bins_down * layout->bins_across + bin * task->channels
                         : bin * layout->regions * all_channels + channel;
    return (uintptr_t)((const real *)(job->grad ? job->grad : job->result) + offset);
}

static void TYPED(each_tile)(const Task *task, const View *view) {
    const Job *job = task->job;
    Bins cell = task->cell;
    /* Whole rows of bins, or else part of one, so that a tile is contiguous in the output. */
    int64_t across = smaller(cell.right - cell.left, TILE_BINS), down = TILE_BINS / across;
    down = smaller(down, cell.bottom - cell.top);
    _Alignas(LINE_BYTES) real values[TILE_BINS * BLOCK_BYTES / sizeof(real)];
    if (job->grad) memset(values, 0, down * across * view->pitch * sizeof(real)); /* spare lanes */

    for (const int64_t *region = task->regions; region < task->regions_end; region++)
        for (int64_t i = cell.top; i < cell.bottom; i += down)
            for (int64_t j = cell.left; j < cell.right; j += across) {
                Bins bins = {i, smaller(i + down, cell.bottom), j, smaller(j + across, cell.right)};
                Tile tile = {*region, bins, values, TYPED(next_moved)(task, region, bins)};
                if (job->grad) TYPED(move_tile)(task, &tile, view->pitch, (real *)job->grad, 1);
                if (job->packs) TYPED(run_tile_packed)(task, view, &tile);
                else TYPED(run_tile_planar)(task, view, &tile);
                if (!job->grad) TYPED(move_tile)(task, &tile, view->pitch, job->result, 0);
            }
}

static int TYPED(run_packed)(const Task *task, View view) {
    real *planes = view.map;
    view.pitch = ceil_div(view.channels, LANES) * LANES;
    Patch patch = patch_of(task, view.pitch);
    if (!patch.marks) return OPH_NO_MEMORY;
    void *allocation;
    view.map = allocate_lines(patch.elements * sizeof(real), &allocation);
    view.row_offsets = patch.row_offsets;
    if (view.map) {
        int accumulates = task->job->operation == SUM_GRADIENT;
        if (accumulates) memset(view.map, 0, patch.elements * sizeof(real));
        else TYPED(move_patch)(task, &patch, &view, planes, 0);
        TYPED(each_tile)(task, &view);
        if (accumulates) TYPED(move_patch)(task, &patch, &view, planes, 1);
    }
    free(allocation);
    free(patch.marks);
    return view.map ? OPH_OK : OPH_NO_MEMORY;
}

static int TYPED(run_task)(void *closure, int64_t index) {
    const Job *job = closure;
    Task task = task_of(job, index);
    View view = {.pitch = task.channels, .channels = task.channels, .width = job->layout.width,
                 .plane_step = task.plane_step};
    if (job->grad) {
        view.gradient = (real *)job->result + task.plane;
        int64_t bytes = job->layout.height * view.width * sizeof(real);
        for (int64_t c = 0; c < task.channels; c++)
            memset(view.gradient + c * task.plane_step, 0, bytes);
    }
    Bins cell = task.cell;
    if (task.regions == task.regions_end || cell.top == cell.bottom || cell.left == cell.right)
        return OPH_OK;
    view.map = job->operation == SUM_GRADIENT ? view.gradient : (real *)job->data + task.plane;
    if (job->packs) return TYPED(run_packed)(&task, view);
    TYPED(each_tile)(&task, &view);
    return OPH_OK;
}

#undef Run
#undef View
#undef Tile
#undef real
#undef real_bits
