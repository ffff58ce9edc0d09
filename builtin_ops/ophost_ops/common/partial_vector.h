/* Loads and stores of the first `count` lanes of a vector. Define REAL_BYTES first. */
#ifndef OPHOST_OPS_PARTIAL_VECTOR_H
#define OPHOST_OPS_PARTIAL_VECTOR_H

#include "real_vector.h"

/* The other lanes are zero. */
OPH_INLINE vector load_lanes(const real *from, int count) {
    if (count == LANES) return AT(from);
    vector x = {0};
    for (int i = 0; i < LANES; i++)
        if (i < count) x[i] = from[i];
    return x;
}

OPH_INLINE void store_lanes(real *to, vector x, int count) {
    if (count == LANES) AT(to) = x;
    else
        for (int i = 0; i < LANES; i++)
            if (i < count) to[i] = x[i];
}

#endif
