"""How well two series of numbers agree in their order."""

import numpy as np


def pearson(first: np.ndarray, second: np.ndarray) -> float:
    """It is 0 where one of them never varies, as a new head's outputs do not."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def ranks(values: np.ndarray) -> np.ndarray:
    """They count from 1, and equal values share the mean of theirs."""
    import pandas

    return pandas.Series(values).rank().to_numpy()
