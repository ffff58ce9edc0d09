"""The tables, each as a header and then its lines. A ratio above 1 means that ophost is faster."""

import statistics

from run import figure
from wide.processes import WITHOUT_PLUGINS

WORST = 40
COMPILE_GOAL_SECONDS = 3
# Over the growth of the inputs and outputs. Time gets more room: the larger arrays leave the cache.
TIME_SLACK, MEMORY_SLACK = 2, 1.3
NOTICED_BYTES = 2**20


def _fastest_peer(times):
    return min((name for name in times if name != "ophost"), key=times.get, default=None)


def _ratios(keys, best, choose):
    peers = {key: choose(best[key]) for key in keys if "ophost" in best[key]}
    return {key: best[key][peer] / best[key]["ophost"] for key, peer in peers.items() if peer}


def _mxnet(times):
    return "MXNet" if "MXNet" in times else None


def _mean(ratios):
    return f"{statistics.geometric_mean(ratios.values()):.2f} ({len(ratios)})" if ratios else ""


def summary(rows, best):
    yield ["Rows", "Count", "Against MXNet (rows)", "Against the fastest peer", "Slower than MXNet"]
    for size in (*dict.fromkeys(row.size for row in rows), "all"):
        keys = [row.key for row in rows if size in (row.size, "all")]
        mxnet, fastest = _ratios(keys, best, _mxnet), _ratios(keys, best, _fastest_peer)
        slower = sum(ratio < 1 for ratio in mxnet.values())
        yield [size, str(len(keys)), _mean(mxnet), _mean(fastest), str(slower)]


def worst(rows, best, against_mxnet):
    yield ["Row", "Inputs", "ophost, µs", "Peer, µs", "Ratio"]
    choose = _mxnet if against_mxnet else _fastest_peer
    work = {row.key: row.work for row in rows}
    ratios = _ratios(work, best, choose)
    for key in sorted(ratios, key=ratios.get)[:WORST]:
        times, peer = best[key], choose(best[key])
        versus = f"{figure(times[peer] * 1e6)} {peer}"
        yield [key, work[key], figure(times["ophost"] * 1e6), versus, f"{ratios[key]:.2f}"]


def processes(best):
    yield ["Row", "ophost, ms", "Peer, ms", "Added by the plugins, ms"]
    for key, times in best.items():
        own, peer = times.get("ophost"), _fastest_peer(times)
        without = best.get(WITHOUT_PLUGINS, {}).get("ophost")
        has_plugins = own and without and key.startswith(f"{WITHOUT_PLUGINS},")
        yield [
            key,
            figure(own * 1e3) if own else "",
            f"{figure(times[peer] * 1e3)} {peer}" if peer else "",
            figure((own - without) * 1e3) if has_plugins else "",
        ]


def cold(seconds):
    yield ["Operator", "On its samples, s", "Then on large arrays, s", ""]
    for op in sorted(seconds, key=lambda op: -sum(seconds[op].values()))[:WORST]:
        verdict = "over the goal" if sum(seconds[op].values()) > COMPILE_GOAL_SECONDS else ""
        yield [op, *(f"{seconds[op][size]:.2f}" for size in ("tiny", "large")), verdict]


def growth(factors):
    yield ["Row", "Inputs and outputs", "Time", "Peak memory", "Peak, MiB"]
    for key, grown in sorted(factors.items(), key=lambda p: -p[1]["seconds"] / p[1]["elements"]):
        is_slow = grown["seconds"] > TIME_SLACK * grown["elements"]
        is_big = grown["peak"] > MEMORY_SLACK * grown["elements"] and grown["bytes"] > NOTICED_BYTES
        if is_slow or is_big:
            cells = (f"{grown[name]:.1f}x" for name in ("elements", "seconds", "peak"))
            yield [key, *cells, figure(grown["bytes"] / 2**20)]
