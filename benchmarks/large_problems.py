"""Problems with many rows, many parameters or a rough bias, beyond those in `problems`."""

import numpy as np

from benchmarks.problems import Problem


def decay(x, a, k):
    return a * np.exp(-k * x)


def ripples(x):
    return 0.3 * np.sin(40 * x + 8 * np.sin(23 * x)) * np.cos(61 * x) + 0.1 * np.sin(310 * x)


# A series whose bias changes direction about a hundred times.
RIPPLED = Problem(lambda x: decay(x, 3, 2) + ripples(x), decay, [(0, 1)], {"a": (0, 6), "k": (0, 6)}, 0.02)


def slope(x, a, b, k):
    return a * np.exp(-k * x[:, 0]) + b * x[:, 1]


def egg_box(x):
    return slope(x, 3, 1, 2) + 0.3 * np.sin(17 * x[:, 0] + 3 * x[:, 1] ** 2) * np.cos(21 * x[:, 1])


# A rough bias in two inputs.
EGG_BOX = Problem(egg_box, slope, [(0, 1)] * 2, {"a": (0, 6), "b": (-2, 4), "k": (0, 6)}, 0.03)


def peaks(x, **theta):
    """A spectrum: Gaussian peaks on a sloping baseline."""
    total = theta["level"] + theta["tilt"] * x
    for k in range((len(theta) - 2) // 3):
        total = total + theta[f"height{k}"] * np.exp(
            -0.5 * ((x - theta[f"centre{k}"]) / theta[f"width{k}"]) ** 2
        )
    return total


def build_spectrum_problem(peak_count):
    """2 + 3 × `peak_count` parameters. The real peaks have heavier tails than the model's."""
    centres, heights = np.arange(peak_count) + 0.5, 1.5 + np.cos(2.0 * np.arange(peak_count))
    params = {"level": (-1, 2), "tilt": (-0.5, 0.5)}
    for k, centre in enumerate(centres):
        params |= {
            f"height{k}": (0.1, 4),
            f"centre{k}": (centre - 0.3, centre + 0.3),
            f"width{k}": (0.05, 0.4),
        }

    def reality(x):
        return 0.5 + 0.1 * np.sin(x) + (1 + ((x[:, None] - centres) / 0.15) ** 2 / 8) ** -4 @ heights

    return Problem(reality, peaks, [(0, peak_count)], params, 0.03)
