/* The functions of `real` numbers that blocks.h needs and the C library lacks.
 * Their edges are those of NumPy and SciPy. Include real_vector.h first. */

#if REAL_BYTES == 4
#define LIBM(name) name##f
#define LIBM_REENTRANT(name) name##f_r
#define ALL_WHOLE 0x1p23f /* from here on, no number has a fraction */
#else
#define LIBM(name) name
#define LIBM_REENTRANT(name) name##_r
#define ALL_WHOLE 0x1p52
#endif

/* Halves go to the even neighbour. */
OPH_INLINE vector nearest_whole(vector x) {
    vector size = magnitude(x);
    return choose((bits)(size < ALL_WHOLE), with_sign_of(size + ALL_WHOLE - ALL_WHOLE, x), x);
}

OPH_INLINE vector whole_below(vector x) {
    vector nearest = nearest_whole(x);
    return choose((bits)(nearest > x), nearest - 1, nearest);
}

/* With the sign of `b`. While the quotient is small, one fma is as exact as the slow fmod. */
OPH_INLINE real modulo(real a, real b) {
    real quotient = LIBM(floor)(a / b);
    int is_moderate = LIBM(fabs)(quotient) < ALL_WHOLE / 2 && LIBM(fabs)(b) < INFINITY;
    real rest = is_moderate ? LIBM(fma)(-quotient, b, a) : LIBM(fmod)(a, b);
    if (rest == 0) return LIBM(copysign)(0, b);
    return (rest < 0) != (b < 0) ? rest + b : rest;
}

OPH_INLINE real log_gamma(real x) {
    int sign; /* plain lgamma leaves it in a global, for which the threads would fight */
    return x == -INFINITY ? x : LIBM_REENTRANT(lgamma)(x, &sign);
}

/* Chebyshev fits of erfinv(x) / x, highest power first. With w = -log(1 - x * x), the centre is
 * in powers of w - 3.125 for w up to 6.25, and the tail in powers of sqrt(w) - 4.3. */
static const double ERFINV_CENTRE[] = {
    3.240704459379902e-21, -1.113483769832702e-21, -3.4996044354754177e-19, 1.150022252066253e-18,
    1.557432024623325e-17, -1.3016928016796445e-16, -4.0282154327661744e-17, 6.596407712420834e-15,
    -4.001237735091896e-14, -8.118399443074353e-14, 2.6304834740560442e-12, -1.2976885526532075e-11,
    -5.414287198084716e-11, 1.0512181539804126e-09, -4.11266082002324e-09, -2.9070382262927266e-08,
    4.234788173782339e-07, -1.3654691850603575e-06, -1.3882523394405316e-05, 0.00018673420802464837,
    -0.000740702534154477, -0.00603367087142785, 0.2401581824255883, 1.6536545626831027,
};
static const double ERFINV_TAIL[] = {
    1.157363176873272e-16, -3.239631314756391e-16, -2.31343579376116e-15, 7.621304925513538e-15,
    1.4596190732080594e-14, -5.1753425253734235e-14, -8.935017153519193e-14, 1.4434982911893512e-13,
    1.4323099367762692e-12, -4.365550696185088e-12, -7.488220676286037e-13, 4.0121791457273985e-11,
    -1.5497607107223213e-10, 2.899189394493009e-10, 1.595238175001699e-10, -3.056031219332992e-09,
    1.094877958096644e-08, -2.100998754624608e-08, 7.83836013543747e-09, 1.0382336156383321e-07,
    -4.5556350140731684e-07, 1.2229073816509094e-06, -2.534222276391189e-06, 4.519577661838847e-06,
    -8.142446775965134e-06, 1.878561982074461e-05, -5.832285373340359e-05, 0.00019685383465513508,
    -0.000567016361456414, 0.0006246699907166173, 1.0100450970686876, 4.142724044720679,
};

/* Of an even number of terms, in two chains that the processor can overlap. */
OPH_INLINE double polynomial(double x, const double *terms, int count) {
    double odd = 0, even = 0, square = x * x;
    for (int i = 0; i < count; i += 2)
        odd = odd * square + terms[i], even = even * square + terms[i + 1];
    return odd * x + even;
}

OPH_INLINE real inverse_error_function(double x) {
    if (x == 0) return 0;
    double w = -log((1 - x) * (1 + x));
    if (w < 6.25) return x * polynomial(w - 3.125, ERFINV_CENTRE, sizeof ERFINV_CENTRE / 8);
    if (w == INFINITY) return x * INFINITY;
    return x * polynomial(sqrt(w) - 4.3, ERFINV_TAIL, sizeof ERFINV_TAIL / 8);
}
