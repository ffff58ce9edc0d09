# Generated from the package's modules. While it is stale they are all imported, which is slower.
# fmt: off
# ruff: noqa
CHECKSUM = 1047133225
OPERATORS = [
    ["_random_randint", ".choices", ["random_randint"], 0],
    ["_sample_multinomial", ".choices", ["sample_multinomial"], 0],
    ["_shuffle", ".choices", ["shuffle"], 0],
    ["_random_exponential", ".samplers", ["random_exponential"], 0],
    ["_random_exponential_like", ".samplers", [], 0],
    ["_random_gamma", ".samplers", ["random_gamma"], 0],
    ["_random_gamma_like", ".samplers", [], 0],
    ["_random_generalized_negative_binomial", ".samplers", ["random_generalized_negative_binomial"], 0],
    ["_random_generalized_negative_binomial_like", ".samplers", [], 0],
    ["_random_negative_binomial", ".samplers", ["random_negative_binomial"], 0],
    ["_random_negative_binomial_like", ".samplers", [], 0],
    ["_random_normal", ".samplers", ["normal", "random_normal"], 0],
    ["_random_normal_like", ".samplers", [], 0],
    ["_random_poisson", ".samplers", ["random_poisson"], 0],
    ["_random_poisson_like", ".samplers", [], 0],
    ["_random_uniform", ".samplers", ["uniform", "random_uniform"], 0],
    ["_random_uniform_like", ".samplers", [], 0],
    ["_sample_exponential", ".samplers", ["sample_exponential"], 0],
    ["_sample_gamma", ".samplers", ["sample_gamma"], 0],
    ["_sample_generalized_negative_binomial", ".samplers", ["sample_generalized_negative_binomial"], 0],
    ["_sample_negative_binomial", ".samplers", ["sample_negative_binomial"], 0],
    ["_sample_normal", ".samplers", ["sample_normal"], 0],
    ["_sample_poisson", ".samplers", ["sample_poisson"], 0],
    ["_sample_uniform", ".samplers", ["sample_uniform"], 0],
]
