/* The body of pooling.c, for one REAL type and the INDEX type of the same width. */
#define LANES ((int64_t)(OPH_VECTOR_BYTES / sizeof(REAL)))
#define Values NAME(Values)
#define Indices NAME(Indices)
#define Cells NAME(Cells)
#define Line NAME(Line)
#define Forward NAME(Forward)
#define Backward NAME(Backward)

#include "pooling_forward.h"
#include "pooling_backward.h"

#undef LANES
#undef Values
#undef Indices
#undef Cells
#undef Line
#undef Forward
#undef Backward
#undef KIND
#undef REAL
#undef INDEX
#undef NO_INDEX
#undef NAME
