"""Random sizes for probes."""

from collections.abc import Iterator
from math import exp, log, prod
from typing import Any

import numpy as np

_MOST_ELEMENTS = 2_500_000


class Draw:
    """For a faster processor, sides are `stretch` times longer, and tensors its square larger."""

    def __init__(self, seed: int, stretch: int = 1) -> None:
        self.random, self.stretch = np.random.default_rng(seed), stretch
        self.most_elements = _MOST_ELEMENTS * stretch**2

    def batch(self) -> int:
        return self.size(1, self.stretch**3) if self.stretch > 1 else 1

    def size(self, low: int, high: int, multiple: int = 1) -> int:
        return max(round(exp(self.random.uniform(log(low), log(high))) / multiple), 1) * multiple

    def one_of(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def channels(self, low: int = 16, high: int = 2048) -> int:
        if self.random.random() < 0.3:
            return 1 << round(log(self.size(low, high), 2))
        return self.size(low, high, self.one_of(1, 8, 8, 16, 32, 32, 32, 64))

    def image(self, most: int = _MOST_ELEMENTS) -> tuple[int, int, int, int]:
        while True:
            side = self.size(6, 230)
            shape = (self.one_of(1, 1, 1, 2, 4) * self.batch(), side, side, self.channels())
            if prod(shape) <= most * self.stretch**2:
                return shape

    def sizes(self, count: int) -> Iterator[tuple[int, int]]:
        """Matrices from tiny to large, evenly on a log scale."""
        for elements in np.geomspace(64 * self.stretch**4, self.most_elements, count):
            width = min(self.size(32, 1024 * self.stretch, 8), int(elements))
            yield int(elements) // width, width
