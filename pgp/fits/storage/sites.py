"""Between a live fit and its record. No other file of this folder knows how a fit is built."""

import numpy as np
import pandas as pd

from pgp.fits.fit import Fit
from pgp.fits.storage.functions import component_fingerprints
from pgp.fits.storage.latents import latent_of, sampled_record
from pgp.fits.storage.records import (
    Dispensable,
    Fingerprints,
    FitRecord,
    LatentRecord,
    ObservedRecord,
    StatisticsRecord,
    TableRecord,
)
from pgp.fits.trace import Trace
from pgp.inputs import Table
from pgp.plan.observations import Observations
from pgp.plan.regression import Regression
from pgp.plan.sites import LatentSite, ObservedSite
from pgp.plan.statistics import Statistics
from pgp.terms import terms_of


def to_record(fit: Fit) -> FitRecord:
    """All that is needed to rebuild the fit, given its trace."""
    site = fit.site
    common = (site.name, fit.components, _table_record(fit.table), fingerprints(fit))
    if isinstance(site, LatentSite):
        sampled = (sampled_record(latent, site.terms) for latent in site.latents)
        return LatentRecord(*common, sampled=tuple(sampled))
    data = site.data
    lazy = site.regression.lazy_statistics
    return ObservedRecord(
        *common,
        y=data.y,
        sigma=data.sigma,
        offset=data.offset,
        solver=site.regression.solver,
        statistics=StatisticsRecord(lazy.triangle, lazy.rows, lazy.logdet) if lazy else None,
    )


def from_record(record: FitRecord, trace: Trace) -> Fit:
    """The inverse of `to_record`."""
    table = _table(record.table)
    if isinstance(record, LatentRecord):
        terms = terms_of(record.components, table)
        latents = tuple(latent_of(sampled, terms, table) for sampled in record.sampled)
        return Fit(LatentSite(record.name, record.components, table, terms, latents), trace)
    assert isinstance(record, ObservedRecord)
    data = Observations(
        table=table, y=record.y, sigma=record.sigma, offset=record.offset, kept=None
    )
    saved = record.statistics
    lazy = Statistics(saved.triangle, saved.rows, saved.logdet) if saved else None
    regression = Regression(record.components, data, record.solver, lazy)
    return Fit(ObservedSite(record.name, regression), trace)


def fingerprints(fit: Fit) -> Fingerprints:
    """Some values, in the first draw, of all that involves users' functions."""
    return component_fingerprints(fit.components, fit.table, fit.trace.bind((0, 0)))


def _table_record(table: Table) -> TableRecord:
    # Columns that the fit never read are kept if they can be, for leaving groups out by them.
    blank = pd.Series(np.full(len(table), np.nan))
    return TableRecord(
        keys=tuple(Dispensable(key, str(key)) for key in table.raw),
        columns=tuple(
            column if key in table.used else Dispensable(column, blank)
            for key, column in table.raw.items()
        ),
        index=Dispensable(table.index, None),
        named=table.named,
        response=table.response,
        aside=table.aside,
        alias=table.alias,
        used=tuple(table.used),
    )


def _table(record: TableRecord) -> Table:
    index = pd.RangeIndex(len(record.columns[0])) if record.index is None else record.index
    columns = dict(zip(record.keys, record.columns, strict=True))
    table = Table(columns, index, record.named, record.response, record.aside)
    table.used = dict.fromkeys(record.used)
    table.alias = record.alias
    return table
