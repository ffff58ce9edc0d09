"""Give each whole-number parameter of each operator absurd values, under a cap on memory.

Prints a line for each call that ends in anything but a result or an OphostError, or that touches
much memory first. A call that does not end is stopped by the test's time limit.
"""

import itertools
import resource

from attempts import HOST, SAMPLES, attempt
from ophost.contract.params import type_text

ROOM = 2 << 30  # bytes of address space
MOST_TOUCHED = 300 << 10  # KiB
ABSURD = [2**31 - 1, 2**40, 2**63 - 1, -(2**63)]


def variants(field, usual):
    kind = type_text(field.kind)
    if "int" not in kind.replace("'int", "").replace("uint", ""):
        return
    for number in ABSURD:
        if "tuple" not in kind:
            yield number
            continue
        members = usual if isinstance(usual, tuple | list) and usual else (1, 1)
        yield (number,) * len(members)
        yield (*members[:-1], number)


def calls(name):
    fields = HOST.describe(name).cls.fields()
    for inputs, params in SAMPLES[name]:
        absurd = {n: list(variants(f, params.get(n, f.default))) for n, f in fields.items()}
        for key, values in absurd.items():
            yield from ((inputs, params | {key: value}) for value in values)
        # Two together can cancel, as a vast padding and a vast stride leave a small output.
        for pair in itertools.combinations(filter(absurd.get, absurd), 2):
            yield inputs, params | {key: absurd[key][0] for key in pair}


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(*names):
    with open("/proc/self/statm") as file:
        cap = int(file.read().split()[0]) * resource.getpagesize() + ROOM
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for name in names or SAMPLES:
        for inputs, params in calls(name):
            before = peak()
            try:
                attempt(name, inputs, params)
            except Exception as error:
                print(name, params, f"{error!r:.150}", flush=True)
            if peak() - before > MOST_TOUCHED:
                print(name, params, "touched too much memory", flush=True)
