"""Field models, simulated and measured: python -m tests.benchmarks.natural_water CACHE [PART...]

Needs the `benchmark` extra. The sites here were not used in choosing any method or constant.
"""

import os
import sys
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from edge.acquire.recording import open_recording
from edge.console import format_table
from edge.contracts.bundle import read_bundle
from edge.contracts.instrument import load_instrument
from edge.contracts.particles import UNCLASSIFIABLE
from edge.contracts.settings import read_settings
from edge.pulses.classifier import Classifier, summary_codes
from edge.pulses.scan import scan
from edge.quantify.abundance import estimate_abundances
from edge.quantify.recording import quantify_recording
from edge.records.reader import Records
from edge.runtime.folder import create_node
from edge.runtime.run import AcquisitionRun
from host import api
from host.readers.folder import read_data_folder
from host.readers.recordings import open_lab_recording
from host.training.field.dataset import load_field_dataset
from host.training.pulses import join
from hw_sim.testing import Simulation, record, truth_path
from tests.benchmarks.field_sites import SITES, cultures, field_data, water

# The kind of site, its number, and its reference samples.
HELD_OUT = (("coastal", 11, 10), ("coastal", 12, 8), ("harsher", 13, 12), ("urban-air", 14, 10))
WATERS = 24
SEASON_DAYS, SEASON_START, DAILY_S = 90, 100, 110
BLOOM, BLOOM_FROM_DAY, BLOOM_FROM_SHARE, DOUBLING_DAYS = "alexandrium", 75, 0.001, 1.5


def model_of(cache, name, number, samples):
    path = cache / f"{name}-{number}-{samples}.pulsemodel"
    if not path.exists():
        field = field_data(cache, name, number, samples)
        path.write_bytes(api.train(cultures(cache, name), SITES[name]().instrument, field=field).packed)
    return read_bundle(path)


def estimate(classifier, path):
    """And the sums."""
    with closing(open_lab_recording(path, classifier.bundle.manifest.instrument)) as source:
        sums, _ = quantify_recording(source, classifier)
    return estimate_abundances(sums, not source.segmented, merged=False), sums


def true_shares(path, per_ml, found, sums):
    """In the water, of the particles that are bright enough to trigger."""
    truth = pd.read_csv(truth_path(path), usecols=["class", "peak_sigma"])
    bright = truth.nlargest(round(found.total.rate_per_s.value * sums.duration_s), "peak_sigma")
    triggering = (bright["class"].value_counts() / truth["class"].value_counts()).fillna(0)
    amounts = pd.Series(per_ml) * triggering.reindex(per_ml.keys(), fill_value=1)
    return amounts / amounts.sum()


def quapy_methods(classifier, cache, name, number, samples):
    """QuaPy's estimators with the field water as a class, on the same network's scores."""
    from quapy.method.aggregative import ACC, EMQ, PACC, KDEyML
    from scipy.special import softmax

    from tests.benchmarks.quantification import pass_through

    manifest, network = classifier.bundle.manifest, classifier.network

    def scores(pulses):
        rows = np.flatnonzero(pulses.flags & int(UNCLASSIFIABLE) == 0)
        codes = summary_codes(pulses.summary[rows], manifest.encoding)
        parts = np.array_split(np.arange(len(rows)), len(rows) // 200)
        logits = np.concatenate([network(pulses.shape[rows[part]], codes[part]) for part in parts])
        return softmax(network.output["quantization"][0] * logits, axis=1), rows

    data = read_data_folder(cultures(cache, name), manifest.instrument)
    split = load_field_dataset(data, field_data(cache, name, number, samples), None).dataset.split
    held_out = join([split.validation, split.test])
    known, rows = scores(held_out)
    known, identity = (known, held_out.label[rows].astype(int)), pass_through(len(manifest.outputs))
    methods = {
        kind.__name__: kind(identity, fit_classifier=False, val_split=known).fit(*known)
        for kind in (ACC, PACC, KDEyML)
    }
    # The network was trained with the background as common as all classes together.
    methods["EMQ"] = EMQ(identity, fit_classifier=False).fit(*known)
    methods["EMQ"].train_prevalence = np.append(np.ones(len(manifest.classes)), len(manifest.classes)) / (
        2 * len(manifest.classes)
    )

    def predict(path):
        with closing(open_lab_recording(path, manifest.instrument)) as source:
            own, _ = scores(scan(source, classifier).pulses())
        return {method: each.predict(own)[:-1] for method, each in methods.items()}

    return predict


def shares(cache):
    rows = [
        [
            *("site", "samples", "background", "error", "QuaPy's best", "coverage", "width", "false"),
            *("per mL coverage", "ms"),
        ]
    ]
    for name, number, samples in HELD_OUT:
        classifier = Classifier(model_of(cache, name, number, samples))
        predict, results, times_s = quapy_methods(classifier, cache, name, number, samples), [], []
        for index in range(WATERS):
            path, per_ml = water(cache, name, number, index)
            found, sums = estimate(classifier, path)
            true = true_shares(path, per_ml, found, sums)
            # QuaPy takes seconds for each.
            rivals = predict(path) if index % 2 else {}
            started = time.process_time()
            estimate_abundances(sums, True, merged=False)
            times_s.append(time.process_time() - started)
            for at, (kind, each) in enumerate(found.classes.items()):
                covered = (
                    each.concentration_per_ml.low
                    <= per_ml[kind]
                    <= (each.concentration_per_ml.high or np.inf)
                )
                own = {"water": index, "true": true[kind], "covered": covered, **vars(each.share)}
                results.append(own | {method: rival[at] for method, rival in rivals.items()})
        table = pd.DataFrame(results)
        errors = table[["value", *rivals]].sub(table["true"], axis=0).abs().mean() * 100
        compared = 100 * (table["value"] - table["true"])[table["water"] % 2 == 1].abs().mean()
        background, absent = 1 - table.groupby("water")["true"].sum(), table[table["true"] == 0]
        rows.append(
            [
                f"{name} {number}",
                samples,
                f"{background.min():.0%} to {background.max():.0%}",
                f"{errors['value']:.2f}",
                f"{errors[1:].min():.2f} ({errors[1:].idxmin()}) against {compared:.2f}",
                f"{table['true'].between(table['low'], table['high']).mean():.1%}",
                f"{100 * (table['high'] - table['low']).mean():.2f}",
                f"{(absent['low'] > 0).sum()} of {len(absent)}",
                f"{table['covered'].mean():.1%}",
                f"{1e3 * np.median(times_s):.1f}",
            ]
        )
    return rows


def uncultured(cache):
    rows = [
        ["site", "estimate over truth at 3, 6 and 12%", "lower limits at 0.5%, 10 min", "at 0.05%, 40 min"]
    ]
    for name, number, samples in HELD_OUT[:3]:
        classifier, kind = Classifier(model_of(cache, name, number, samples)), SITES[name]().uncultured
        if kind not in classifier.bundle.manifest.classes:
            rows.append([f"{name} {number}", "refused", "", ""])
            continue

        def measure(share, index, seconds=None, site=(name, number), classifier=classifier, kind=kind):
            path, per_ml = water(cache, *site, index, f"at-{share}", seconds, {kind: share})
            return estimate(classifier, path)[0].classes[kind], per_ml[kind]

        ratios = [measure(share, index) for index, share in enumerate((0.03, 0.06, 0.12) * 2)]
        lows = [measure(0.005, index, 600)[0].share.low for index in (7, 11, 15)]
        faint = measure(0.0005, 19, 2400)[0]
        rows.append(
            [
                f"{name} {number}",
                " ".join(f"{each.concentration_per_ml.value / true:.2f}" for each, true in ratios),
                " ".join(f"{low:.2%}" for low in lows),
                f"{faint.share.low:.3%}, limit {faint.detection_limit_share:.2%}",
            ]
        )
    return rows


def season(cache):
    """A node samples daily. An alert is false unless its level, or a threefold rise, is true."""
    rows = [["site", "intervals", "flagged", "true alerts", "false alerts", "bloom's share when announced"]]
    for name, number, samples in HELD_OUT[:3]:
        site, node, path = (
            SITES[name](),
            cache / f"node-{number}-{time.time_ns()}",
            cache / f"day-{number}.wav",
        )
        bundle = model_of(cache, name, number, samples)
        (cache / "rig.toml").write_text(tomli_w.dumps(site.instrument.model_dump(exclude_none=True)))
        create_node(node, str(cache / "rig.toml"))
        api.deploy(bundle, node)
        alerts = [{"watch": "rising", "above_per_s": 0.2, "for_s": 0}]
        alerts += [{"watch": kind, "above_per_ml": 200, "for_s": 100} for kind in bundle.manifest.classes]
        (node / "node.toml").write_text(tomli_w.dumps({"alerts": alerts}))
        start, days, announced = datetime(2030, 1, 1, tzinfo=UTC), [], []
        record(path, site.instrument, 10, scenario=site.setup, mixture={BLOOM: 1})
        with closing(open_recording(path, site.instrument)) as source:
            pure = scan(source).particles()
        for day in range(SEASON_DAYS):
            rng = np.random.default_rng([number, day])
            laser, flow = np.exp(rng.normal(0, [0.03, 0.04]))
            options = {"scenario": site.setup, "site": number, "day": SEASON_START + day, **site.options}
            options |= {"seed": int(rng.integers(2**62)), "laser_power": laser, "flow_speed": flow}
            share = min(BLOOM_FROM_SHARE * 2 ** ((day - BLOOM_FROM_DAY) / DOUBLING_DAYS), 0.2) * (
                day >= BLOOM_FROM_DAY
            )
            rest = sum(Simulation(site.instrument, **options).per_ml(0).values())
            options["per_ml"] = {BLOOM: rest * share / (1 - share)}
            days.append(Simulation(site.instrument, **options).per_ml(0))
            record(path, site.instrument, DAILY_S, **options)
            with closing(open_recording(path, site.instrument)) as source:
                run = AcquisitionRun(node, read_settings(node), source)
                run.run(start_utc=start + timedelta(day))
            if (found := run._quality.rising.population) and found.holds(pure).mean() > 0.3:
                announced.append(share)
        per_ml = pd.DataFrame(days)
        share = per_ml.div(per_ml.sum(axis=1), axis=0)
        kinds = Simulation(site.instrument, scenario=site.setup, **site.options).scenario.particles
        narrow = [kind for kind in share if kinds[kind].diameter_spread <= 0.2]
        past = share[narrow].shift().rolling(20, min_periods=1).mean()
        has_risen = ((share[narrow] > 3 * past) & (share[narrow] > 0.01)).any(axis=1)
        with Records(node) as records:
            raised = [
                (each.name.partition(" ")[0], (each.time_utc - start).days)
                for each in records.alerts()
                if each.raised
            ]
        is_true = [has_risen[day] if kind == "rising" else per_ml[kind][day] > 200 for kind, day in raised]
        intervals = api.read_intervals(node).query("kind == 'total'")
        flagged = intervals["warnings"].fillna("").ne("")
        first = f"{announced[0]:.1%}" if announced else "never"
        rows.append(
            [f"{name} {number}", len(intervals), flagged.sum(), sum(is_true), is_true.count(False), first]
        )
    return rows


def soot(cache):
    """Measured pulses. Ten mixtures of `train` hold 0 to 26% soot; each of `test` has 500 pulses."""
    if not (real := os.environ.get("POLARPULSE_REAL_DATA")):
        return [["POLARPULSE_REAL_DATA is not set"]]
    folder, rows = Path(real, "sp2"), [["seed", "mean error, points", "worst", "within 2 points", "covered"]]
    for seed in (20, 21, 22):
        rng, work = np.random.default_rng(seed), cache / f"sp2-{seed}"

        def pulses(part, rng=rng):
            return [
                rng.permutation(np.load(folder / part / kind / "pulses.npy")) for kind in ("soot", "other")
            ]

        for part in ("data", "field"):
            (work / part).mkdir(parents=True, exist_ok=True)
        counts = np.rint(np.linspace(0, 0.26, 10) * 309).astype(int)
        parts = zip(
            *(
                np.split(own, each.cumsum())[:-1]
                for own, each in zip(pulses("train"), (counts, 309 - counts), strict=True)
            ),
            strict=True,
        )
        for at, both in enumerate(parts):
            np.save(work / f"field/{at}.npy", rng.permutation(np.concatenate(both)))
        pd.DataFrame({"recording": range(10), "class": "soot", "share": counts / 309}).to_csv(
            work / "field/counts.csv", index=False
        )
        classifier = Classifier(
            api.train(work / "data", load_instrument(folder / "instrument.toml"), field=work / "field")
        )
        errors, covered = [], []
        for count in np.repeat([0, 25, 50, 100, 138], 8):
            own, others = pulses("test")
            np.save(work / "mixture.npy", np.concatenate([own[:count], others[: 500 - count]]))
            share = estimate(classifier, work / "mixture.npy")[0].classes["soot"].share
            errors.append(100 * abs(share.value - count / 500))
            covered.append(share.low <= count / 500 <= share.high)
        within = f"{np.mean(np.less_equal(errors, 2)):.0%}"
        rows.append([seed, f"{np.mean(errors):.2f}", f"{max(errors):.1f}", within, f"{np.mean(covered):.0%}"])
    return rows


if __name__ == "__main__":
    parts = {each.__name__: each for each in (shares, uncultured, season, soot)}
    for part in sys.argv[2:] or parts:
        print(f"\n{part}\n{format_table(parts[part](Path(sys.argv[1])))}", flush=True)
