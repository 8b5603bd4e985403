"""Example data that come with pgp."""

from importlib import resources

import pandas as pd

__all__ = ["mauna_loa"]


def mauna_loa() -> pd.DataFrame:
    """Weekly atmospheric CO₂ at Mauna Loa Observatory, 1958 to 2001: 2,225 readings.

    The record is by C. D. Keeling and T. P. Whorf of the Scripps Institution of Oceanography,
    published in 2004 by the Carbon Dioxide Information Analysis Center. It is in the public
    domain, and this copy is the one that statsmodels distributes. Weeks without a reading are
    left out.

    Returns
    -------
    pandas.DataFrame
        The columns `date` and `co2`, in parts per million.
    """
    with (resources.files("pgp") / "data" / "mauna_loa.csv.gz").open("rb") as file:
        return pd.read_csv(file, compression="gzip", parse_dates=["date"])
