"""The largest size that fits, in few trials: memory grows about in proportion to a batch or a length."""

from collections.abc import Callable, Mapping

_MOST_GUESSES = 8


def largest_fitting(excess: Callable[[int], int], known: Mapping[int, int], most: int) -> int:
    """From 0 to `most`. It was seen to fit, and the next size was seen not to, unless that is over `most`.

    `excess` gives the bytes by which a size is too large, and `known` has it for at least two sizes.
    The entry for size 0 may be an estimate.
    """
    trials = sorted(known.items())
    while True:
        fits = max((size for size, over in trials if over <= 0 and size <= most), default=0)
        fails = min((size for size, over in trials if over > 0 and size > fits), default=most + 1)
        if min(fails, most + 1) - fits <= 1:
            return fits
        (first, first_over), (second, second_over) = trials[-2:]
        slope = (second_over - first_over) / (second - first)
        if len(trials) - len(known) >= _MOST_GUESSES and fails <= most:
            guess = (fits + fails) // 2
        else:
            guess = int(second - second_over / slope) if slope > 0 else most if second_over <= 0 else 1
        guess = min(max(guess, fits + 1), fails - 1, most)
        trials.append((guess, excess(guess)))
