"""The `host` command, also installed as `polarpulse`."""

from edge.console import new_program, run_app
from host.cli import (
    calibrate,
    changes,
    collect,
    defocus,
    demo,
    deploy,
    evaluate,
    flash,
    inspect,
    quantise,
    recordings,
    reprocess,
    reproduce,
    results,
    sample,
    taos,
    train,
)

app = new_program("Train, check and deploy particle classifiers, and read what nodes have recorded.")
app.command("demo")(demo.demo)
app.command("inspect")(inspect.inspect)
app.command("detect")(recordings.detect)
app.command("calibrate")(calibrate.calibrate)
app.command("spheres")(calibrate.spheres)
app.command("train")(train.train)
app.command("quantise")(quantise.quantise)
app.command("evaluate")(evaluate.evaluate)
app.command("classify")(recordings.classify)
app.command("quantify")(recordings.quantify)
app.command("unknowns")(results.unknowns)
app.command("gate")(sample.gate)
app.command("compare")(sample.compare)
app.command("deploy-model")(deploy.deploy_model)
app.command("upgrade")(deploy.upgrade)
app.command("rollback")(deploy.rollback)
app.command("configure")(deploy.configure)
app.command("changes")(changes.changes)
app.command("flash")(flash.flash)
app.command("collect")(collect.collect)
app.command("dashboard")(results.dashboard)
app.command("reprocess")(reprocess.reprocess)
app.command("export")(results.export)
app.command("report")(results.write_report)
app.command("charts")(results.charts)
app.command("reproduce")(reproduce.reproduce)
app.add_typer(taos.app, name="taos")
app.add_typer(defocus.app, name="defocus")


def main() -> None:
    run_app(app, extra="host")
