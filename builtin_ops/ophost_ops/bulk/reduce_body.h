/* One reduction of (outer, terms, inner) along the terms. reduce.c includes this for each
 * combination of: NAMED(name), the input's type IN, the accumulators' type TOTAL, the neutral
 * value START, and COMBINE(a, b). */

OPH_INLINE void NAMED(store)(const Job *job, int64_t at, const TOTAL *totals, int64_t count) {
    double divisor = job->divisor;
    if (job->out_bytes == 8 && divisor == 1)
        for (int64_t i = 0; i < count; i++) ((double *)job->out)[at + i] = totals[i];
    else if (job->out_bytes == 8)
        for (int64_t i = 0; i < count; i++) ((double *)job->out)[at + i] = totals[i] / divisor;
    else if (divisor == 1)
        for (int64_t i = 0; i < count; i++) ((float *)job->out)[at + i] = totals[i];
    else
        for (int64_t i = 0; i < count; i++) ((float *)job->out)[at + i] = totals[i] / divisor;
}

/* Combine `rows` rows, `pitch` apart, into `totals`. Four at once spare loads and stores. */
OPH_INLINE void NAMED(add_rows)(const IN *restrict x, int64_t rows, int64_t pitch, int64_t width,
                                TOTAL *restrict totals) {
    for (; rows >= 4; rows -= 4, x += 4 * pitch)
        for (int64_t i = 0; i < width; i++) {
            TOTAL a = x[i], b = x[pitch + i], c = x[2 * pitch + i], d = x[3 * pitch + i];
            a = COMBINE(a, b), c = COMBINE(c, d), a = COMBINE(a, c);
            totals[i] = COMBINE(totals[i], a);
        }
    for (; rows; rows--, x += pitch)
        for (int64_t i = 0; i < width; i++) totals[i] = COMBINE(totals[i], (TOTAL)x[i]);
}

/* With a constant `terms`, the compiler takes several rows in each vector. */
OPH_INLINE void NAMED(tiny_rows)(const IN *restrict x, int64_t rows, int terms,
                                 TOTAL *restrict totals) {
    for (int64_t row = 0; row < rows; row++) {
        TOTAL total = START;
        for (int i = 0; i < terms; i++) total = COMBINE(total, (TOTAL)x[row * terms + i]);
        totals[row] = total;
    }
}

/* One contiguous run of at least `ways` terms, with that many accumulators. */
OPH_INLINE TOTAL NAMED(run)(const IN *x, int64_t terms, int ways) {
    TOTAL parts[WAYS];
    for (int i = 0; i < ways; i++) parts[i] = x[i];
    int64_t done = ways;
    for (; done + ways <= terms; done += ways)
        _Pragma("GCC unroll 1") for (int i = 0; i < ways; i++)
            parts[i] = COMBINE(parts[i], (TOTAL)x[done + i]);
    TOTAL total = START;
    for (; done < terms; done++) total = COMBINE(total, (TOTAL)x[done]);
    _Pragma("GCC unroll 8") for (int half = ways / 2; half; half /= 2)
        for (int i = 0; i < half; i++) parts[i] = COMBINE(parts[i], parts[i + half]);
    return COMBINE(total, parts[0]);
}

static int NAMED(task)(void *closure, int64_t index) {
    const Job *job = closure;
    int64_t inner = job->inner, left = index % job->across * WIDTH;
    int64_t piece = index / job->across % job->pieces, first = piece * job->piece;
    int64_t top = index / job->across / job->pieces * job->depth;
    int64_t depth = smaller(job->depth, job->outer - top), pitch = job->terms * inner;
    int64_t terms = smaller(job->piece, job->terms - first), width = smaller(WIDTH, inner - left);
    const IN *x = (const IN *)job->in + top * pitch + first * inner + left;
    TOTAL totals[WIDTH];
    if (inner == 1) {
        if (pitch == 2) NAMED(tiny_rows)(x, depth, 2, totals);
        else if (pitch == 3) NAMED(tiny_rows)(x, depth, 3, totals);
        else if (pitch == 4) NAMED(tiny_rows)(x, depth, 4, totals);
        else if (terms < 16) NAMED(tiny_rows)(x, depth, terms, totals);
        else if (terms < 8 * WAYS)
            for (int64_t i = 0; i < depth; i++) totals[i] = NAMED(run)(x + i * pitch, terms, 8);
        else
            for (int64_t i = 0; i < depth; i++) totals[i] = NAMED(run)(x + i * pitch, terms, WAYS);
        NAMED(store)(job, top * job->pieces + piece, totals, depth);
        return OPH_OK;
    }
    /* Narrow rows are taken several at a time, as one wide row, and folded afterwards. */
    int64_t abreast = inner < WAYS && terms >= 2 * WAYS ? WAYS / 2 : 1, span = abreast * width;
    for (int64_t row = top; row < top + depth; row++, x += pitch) {
        for (int64_t i = 0; i < span; i++) totals[i] = START;
        int64_t whole = terms / abreast;
        NAMED(add_rows)(x, whole, abreast * inner, span, totals);
        if (abreast > 1) {
            NAMED(add_rows)(x + whole * span, 1, 0, terms % abreast * inner, totals);
            for (int64_t half = span / 2; half >= inner; half /= 2)
                for (int64_t i = 0; i < half; i++) totals[i] = COMBINE(totals[i], totals[i + half]);
        }
        NAMED(store)(job, (row * job->pieces + piece) * inner + left, totals, width);
    }
    return OPH_OK;
}

#undef NAMED
#undef IN
#undef TOTAL
