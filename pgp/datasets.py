"""Example data that come with pgp's dependencies."""

import pandas as pd

__all__ = ["mauna_loa"]


def mauna_loa() -> pd.DataFrame:
    """Weekly atmospheric CO₂ at Mauna Loa Observatory, 1958 to 2001: 2,225 readings.

    The record is by C. D. Keeling and T. P. Whorf of the Scripps Institution of Oceanography. It
    is in the public domain and ships with statsmodels. Weeks without a reading are left out.

    Returns
    -------
    pandas.DataFrame
        The columns `date` and `co2`, in parts per million.
    """
    from statsmodels.datasets import co2

    return co2.load_pandas().data.dropna().rename_axis("date").reset_index()
