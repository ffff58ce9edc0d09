"""Statistics of a network's values, taken every few batches."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

from ophost.array.creation import array
from ophost.array.ndarray import NDArray
from ophost.errors import ParameterError
from ophost.graph.executor import Executor

__all__ = ["Monitor"]


def _root_mean_square(x: NDArray) -> NDArray:
    values = x.asnumpy().astype(float).ravel()
    return array([math.sqrt(values @ values / max(values.size, 1))])


def _text(statistic: Any) -> str:
    if isinstance(statistic, NDArray):
        statistic = statistic.asscalar() if statistic.shape == (1,) else statistic.asnumpy()
    return f"{statistic!s}\t"


class Monitor:
    """On every `interval`th batch, applies `stat_func` to the outputs, arguments and states.

    stat_func: of an NDArray; it returns one, or a list of them. By default the root mean square.
    pattern: a regular expression that the start of a value's name must match.
    sort: list by name, and not in the order of computing.
    monitor_all: take each node's inputs too.
    """

    def __init__(
        self,
        interval: int,
        stat_func: Callable[[NDArray], Any] | None = None,
        pattern: str = ".*",
        sort: bool = False,
        monitor_all: bool = False,
    ) -> None:
        if interval < 1:
            raise ParameterError(f"interval should be at least 1, but is {interval}")
        self.interval, self.stat_func = interval, stat_func or _root_mean_square
        self.re_prog, self.sort, self.monitor_all = re.compile(pattern), sort, monitor_all
        self.step, self.activated = 0, False
        self.exes: list[Executor] = []
        self._rows: list[tuple[int, str, str]] = []

    def install(self, exe: Executor) -> None:
        """Watch this executor too."""
        if exe not in self.exes:
            self.exes.append(exe)

    def tic(self) -> None:
        """Call before each batch."""
        if self.step % self.interval == 0:
            self._rows = []
            self._activate(True)
        self.step += 1

    def toc(self) -> list[tuple[int, str, str]]:
        """Call after each batch. The batch's number, the name and the statistic of each value."""
        if not self.activated:
            return []
        self._activate(False)
        for executor in self.exes:
            for name, value in (executor.arg_dict | executor.aux_dict).items():
                self._measure(name, value)
        return sorted(self._rows, key=lambda row: row[1]) if self.sort else self._rows

    def toc_print(self) -> None:
        """Log what `toc` returns."""
        for row in self.toc():
            logging.getLogger().info("Batch: %7d %-30s %s", *row)

    def _activate(self, is_on: bool) -> None:
        # A callback turns the graph's passes off, so the other batches run without one.
        self.activated = is_on
        for executor in self.exes:
            executor.set_monitor_callback(self._measure if is_on else None, self.monitor_all)

    def _measure(self, name: str, value: NDArray) -> None:
        if self.re_prog.match(name):
            found = self.stat_func(value)
            text = "".join(map(_text, found if isinstance(found, list) else [found]))
            self._rows.append((self.step, name, text))
