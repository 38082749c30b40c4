"""A whole analysis, from the sites' descriptions to the content of regression.json."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import chdtrc, stdtr, stdtrit

from unskew.biostatistics.curves import curve_of
from unskew.biostatistics.families import FAMILIES
from unskew.biostatistics.fitting import CONVERGED, Fit, fit
from unskew.biostatistics.formula import Formula
from unskew.biostatistics.messages import Plan, Sites
from unskew.biostatistics.options import RegressionOptions
from unskew.biostatistics.planning import Descriptions, described, first_question
from unskew.biostatistics.table_one import STUDY, pooled_mean
from unskew.metrics import Array

EVENTS_FOR_A_TERM, OVERDISPERSED, FEW_CLUSTERS = 10, 1.5, 40
Json = dict[str, Any]


def analyse(
    formula: Formula,
    options: RegressionOptions,
    sites: Sites,
    is_masked: bool = True,
    tolerance: float = CONVERGED,
    pooled: Mapping[str, Array] = {},
) -> Json:
    """It holds nothing that rests on fewer patients than the floor."""
    descriptions = sites.describe()
    first = first_question(formula, options, descriptions, is_masked, pooled)
    plan, family = first.plan, FAMILIES[first.plan.family]
    floor = max(each.floor for each in descriptions.values())
    rows, patients = (
        sum(getattr(s, k) for s in descriptions.values()) for k in ("rows", "patients")
    )
    found = fit(formula, first, sites, patients, tolerance)
    freedom = max(rows - int(found.first["strata"]) - len(found.names), 1)
    dispersion = float(found.last["squares"]) / freedom
    is_quasi = plan.family == "poisson" and dispersion > OVERDISPERSED and not plan.is_robust
    covariance = found.inverse * (dispersion if is_quasi or not family.counts_events else 1)
    if plan.is_robust:
        covariance = found.inverse @ found.last["scores"] @ found.inverse
        if not formula.times:  # as Stata and statsmodels allow for few clusters
            covariance *= patients / (patients - 1) * (rows - 1) / freedom
    if has_few_clusters := plan.is_robust and patients < FEW_CLUSTERS:
        freedom = patients - 1
    is_normal = (family.counts_events or plan.is_robust) and not has_few_clusters
    return {
        "formula": formula.text,
        "family": family.name,
        "model": family.title,
        "ratio": family.ratio,
        "outcome": formula.outcome.name,
        "event": plan.event,
        "time": formula.times[-1].name if formula.times else None,
        "is_robust": plan.is_robust,
        "dispersion": dispersion if is_quasi else None,
        "has_few_clusters": has_few_clusters,
        "references": {name: levels[0] for name, levels in plan.levels.items()},
        "knots": {
            name: [float(f"{k:.5g}") for k in each[1:-1]] for name, each in plan.knots.items()
        },
        # On one machine they are two patients' values, as in R.
        "boundaries": {
            name: [each[0], each[-1]] for name, each in plan.knots.items() if not pooled
        },
        "floor": floor,
        "rows": rows,
        "patients": patients,
        "sites": {
            n: s.model_dump(include={"rows", "patients", "lost"}) for n, s in descriptions.items()
        },
        "exchanges": found.questions + 1,
        "distance": found.distance,
        "coefficients": _coefficients(found, covariance, 1e12 if is_normal else freedom),
        "table": _table(formula, plan, found, descriptions),
        "curves": {
            "study": curve_of(found.first["intervals"], plan.times, patients, floor),
            "sites": {name: each.curve for name, each in found.details.items() if each.curve},
        },
        "warnings": [
            *_warnings(found, plan, patients, descriptions),
            *_idle(formula, plan, descriptions),
        ],
    }


def _coefficients(found: Fit, covariance: Array, freedom: float) -> list[Json]:
    rows, reach = [], float(stdtrit(freedom, 0.975))
    errors = covariance.diagonal().clip(1e-300) ** 0.5
    for name, value, error in zip(
        found.names, found.estimates.tolist(), errors.tolist(), strict=True
    ):
        own = {site: d.estimates[name] for site, d in found.details.items() if name in d.estimates}
        rows.append(
            {"term": name, "estimate": value, "std_error": error}
            | {"low": value - reach * error, "high": value + reach * error}
            | {"p": float(2 * stdtr(freedom, -abs(value) / error)), "sites": own}
            | _heterogeneity(np.array([*own.values()]))
        )
    return rows


def _heterogeneity(estimates: Array) -> Json:
    """Cochran's Q, and the share of the sites' variation that is not chance (Higgins's I²)."""
    if (freedom := len(estimates) - 1) < 1:
        return {"p_sites_differ": None, "i_squared": None}
    values, weights = estimates[:, 0], estimates[:, 1] ** -2.0
    q = float(weights @ (values - np.average(values, weights=weights)) ** 2)
    return {"p_sites_differ": float(chdtrc(freedom, q)), "i_squared": 1 - freedom / max(q, freedom)}


def _table(formula: Formula, plan: Plan, found: Fit, sites: Descriptions) -> list[Json]:
    """A row has counts, or means with their deviations. A cell that is hidden is None."""
    rows: list[Json] = []
    totals, details = iter(found.first["counts"].round().astype(int).tolist()), found.details
    for name in (variable.name for variable in described(formula)):
        if name not in plan.counted:
            means = {site: each.means.get(name) for site, each in details.items()}
            parts = [(sites[site].rows, each) for site, each in means.items() if each]
            is_whole = len(parts) == sum(site.rows > 0 for site in sites.values())
            whole = pooled_mean(parts) if is_whole else None
            rows.append({"variable": name, "level": None, "study": whole, "sites": means})
        for level in plan.counted.get(name, ()):
            total, is_hidden = next(totals), level in plan.hidden[name].get(STUDY, ())
            counts = {site: each.counts.get(name, {}).get(level) for site, each in details.items()}
            rows.append(
                {
                    "variable": name,
                    "level": level,
                    "study": None if is_hidden else total,
                    "sites": counts,
                }
            )
    return rows


def _warnings(found: Fit, plan: Plan, patients: int, sites: Descriptions) -> list[str]:
    warnings, sides = [], found.first["sides"]
    if len(sides) and sides.min() < EVENTS_FOR_A_TERM * len(found.names):
        warnings.append(
            f"There are fewer than {EVENTS_FOR_A_TERM} events for each of the {len(found.names)} "
            "terms, so the ratios may lie too far from 1."
        )
    if plan.is_robust and patients < FEW_CLUSTERS:
        warnings.append(f"Robust standard errors are rough with only {patients} patients.")
    for name, site in sites.items():
        if site.lost and site.lost > site.rows:
            warnings.append(
                f"{name} lost {site.lost:,} of its {site.lost + site.rows:,} rows to gaps."
            )
    return warnings


def _idle(formula: Formula, plan: Plan, sites: Descriptions) -> Iterator[str]:
    for name, site in sites.items():
        outline = site.variables.get(formula.outcome.name)
        values = [*(outline.levels or ())] if outline and not outline.has_unnamed else []
        if len(values) == 1 and (plan.family == "logistic" or values == ["0"]):
            yield (
                f"At {name}, {formula.outcome.name} is always {values[0]}, so that site says "
                "nothing of the effects. Check how it is coded there."
            )
