/* The pool's tasks. deformable.c includes this once per type. */

/* All filters at some positions. A panel is multiplied as soon as it is sampled, from the
 * first-level cache, and a chunk's weights serve all the task's panels from the second. */
static int TYPED(forward_task)(void *closure, int64_t index) {
    const Job *job = closure;
    const Sizes *s = &job->s;
    int64_t per_image = ceil_div(job->count, job->width), image = index / per_image;
    Range own = piece(index % per_image, job->width, job->count);
    REAL *out = (REAL *)job->out + output_start(job, image, 0);
    REAL *columns = new_columns(s, PANEL);
    if (!columns) return OPH_NO_MEMORY;

    for (int64_t filter = 0; filter < s->filters; filter++) {
        REAL bias = job->bias ? ((const REAL *)job->bias)[filter] : 0;
        for (int64_t p = own.begin; p < own.end; p++) out[filter * s->positions + p] = bias;
    }
    for (int64_t i = 0; i < job->chunks; i++) {
        Range chunk = piece(i, s->chunk, s->channels);
        Product products[WIDEST_CHUNK];
        const Product *end = products + products_of(s, chunk, products);
        for (int64_t p = own.begin; p < own.end; p += PANEL) {
            Range positions = {p, smaller(p + PANEL, own.end)};
            TYPED(sample)(job, image, chunk, positions, columns, PANEL);
            for (const Product *g = products; g < end; g++) {
                MATRIX weight = {(const REAL *)job->weight + g->first_weight, g->weight_step, 1};
                TYPED(matmul_panel)(g->filters, length(positions), g->rows, weight,
                                    columns + g->first_row * PANEL,
                                    out + g->first_filter * s->positions + p, s->positions, true);
            }
        }
    }
    free(columns);
    return OPH_OK;
}

/* A point may land on any pixel, so a task owns whole planes: a chunk's, in one part. */
static int TYPED(data_task)(const Job *job, int64_t index) {
    const Sizes *s = &job->s;
    int64_t part = index % s->data_parts, image = index / s->data_parts / job->chunks;
    Range chunk = piece(index / s->data_parts % job->chunks, s->chunk, s->channels);
    Range panels = part_of(part, s->data_parts, ceil_div(job->count, PANEL));
    REAL *d_planes = job->d_planes;
    if (d_planes) d_planes += part * job->images * s->channels * s->pixels;
    REAL *d_columns = new_columns(s, PANEL);
    if (!d_columns) return OPH_NO_MEMORY;
    /* `spread` moves whole vectors, even of a panel that is not full. */
    if (job->count % LANES) memset(d_columns, 0, sizeof(REAL) * length(chunk) * s->taps * PANEL);

    Product products[WIDEST_CHUNK];
    const Product *end = products + products_of(s, chunk, products);
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
        Range positions = piece(panel, PANEL, job->count);
        const REAL *grads = (const REAL *)job->grad + output_start(job, image, positions.begin);
        for (const Product *g = products; g < end; g++) {
            MATRIX weight = {(const REAL *)job->weight + g->first_weight, 1, g->weight_step};
            MATRIX grad = {grads + g->first_filter * s->positions, s->positions, 1};
            TYPED(matmul)(g->rows, length(positions), g->filters, weight, grad,
                          d_columns + g->first_row * PANEL, PANEL, false);
        }
        TYPED(spread)(job, image, chunk, positions, d_columns, d_planes);
    }
    free(d_columns);
    return OPH_OK;
}

/* The weights of a chunk, in one part. The columns are sampled again rather than kept. */
static int TYPED(weight_task)(const Job *job, int64_t index) {
    const Sizes *s = &job->s;
    int64_t part = index % s->weight_parts, per_image = ceil_div(job->count, s->strip);
    Range chunk = piece(index / s->weight_parts, s->chunk, s->channels);
    Range strips = part_of(part, s->weight_parts, job->images * per_image);
    REAL *d_weight = (REAL *)job->d_weight + part * s->filters * s->channels / s->groups * s->taps;
    REAL *columns = new_columns(s, s->strip);
    if (!columns) return OPH_NO_MEMORY;

    Product products[WIDEST_CHUNK];
    const Product *end = products + products_of(s, chunk, products);
    for (int64_t strip = strips.begin; strip < strips.end; strip++) {
        int64_t image = strip / per_image;
        Range positions = piece(strip % per_image, s->strip, job->count);
        const REAL *grads = (const REAL *)job->grad + output_start(job, image, positions.begin);
        TYPED(sample)(job, image, chunk, positions, columns, s->strip);
        for (const Product *g = products; g < end; g++) {
            MATRIX grad = {grads + g->first_filter * s->positions, s->positions, 1};
            MATRIX samples = {columns + g->first_row * s->strip, 1, s->strip};
            TYPED(matmul)(g->filters, g->rows, length(positions), grad, samples,
                          d_weight + g->first_weight, g->weight_step, true);
        }
    }
    free(columns);
    return OPH_OK;
}

/* Both kinds are in one job, where each fills the other's gaps. */
static int TYPED(backward_task)(void *closure, int64_t index) {
    const Job *job = closure;
    if (index < job->data_tasks) return TYPED(data_task)(job, index);
    return TYPED(weight_task)(job, index - job->data_tasks);
}
