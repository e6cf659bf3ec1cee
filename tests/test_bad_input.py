"""Each mistake gets one line that names the file and the cause, and leaves a working node as it was."""

import shutil

import numpy as np
import pytest
import soundfile

from edge.contracts.instrument import load_instrument
from tests.support.bundles import SEAWATER_MODEL, variant
from tests.support.commands import refusal, run
from tests.support.signals import seawater_counts


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder, counts = tmp_path_factory.mktemp("bench"), seawater_counts(60)
    soundfile.write(folder / "good.wav", counts, 200_000, "PCM_16")
    (folder / "truncated.wav").write_bytes((folder / "good.wav").read_bytes()[:500_000])
    soundfile.write(folder / "stereo.wav", counts[:, :2], 200_000, "PCM_16")
    np.save(folder / "holes.npy", np.where(np.arange(len(counts))[:, None] == 200_000, np.nan, counts))
    for name in ("lonely/algae", "hollow/algae", "hollow/silt"):
        (folder / name).mkdir(parents=True)
    for name in ("lonely/algae", "hollow/algae"):
        shutil.copy(folder / "good.wav", folder / name)
    (folder / "typo.toml").write_text('name = "a"\nsample_rate_hz = 1\nchanels = ["a"]\n')
    (folder / "damaged.pulsemodel").write_bytes(SEAWATER_MODEL.read_bytes()[:-100])
    other = load_instrument("seawater").model_copy(update={"name": "other", "channels": tuple("abcd")})
    (folder / "other.pulsemodel").write_bytes(variant(instrument=other).packed)
    run("edge", "init", "node", "--instrument", "seawater", cwd=folder)
    run("host", "deploy-model", SEAWATER_MODEL, "--to", "node", cwd=folder)
    run("edge", "run", "node", "--source", "good.wav", cwd=folder)
    shutil.copytree(folder / "node", folder / "misset")
    (folder / "misset" / "node.toml").write_text("[storage]\ncommit_intervall_s = 1\n")
    return folder


@pytest.mark.parametrize(
    ("words", "named", "cause"),
    [
        ("edge run node --source truncated.wav", "truncated.wav", "truncated"),
        ("edge run node --source stereo.wav", "stereo.wav", "2 channels"),
        ("edge run node --source holes.npy", "holes.npy", "NaN"),
        ("edge run node --source absent.wav", "absent.wav", "such file"),
        ("edge run misset --source good.wav", "misset/node.toml", "did you mean 'commit_interval_s'"),
        ("edge init fresh --instrument typo.toml", "typo.toml", "did you mean 'channels'"),
        ("host detect truncated.wav --instrument seawater --out t.csv", "truncated.wav", "truncated"),
        ("host train hollow --instrument seawater --out m.pulsemodel", "hollow/silt", "no recordings"),
        ("host train lonely --instrument seawater --out m.pulsemodel", "lonely", "class"),
        ("host deploy-model damaged.pulsemodel --to node", "damaged.pulsemodel", "damaged"),
        ("host deploy-model other.pulsemodel --to node", "other.pulsemodel", "another instrument"),
        ("host deploy-model other.pulsemodel --to ftp://buoy", "ftp://buoy", "node folder"),
        ("host demo --out lonely", "lonely", "holds other files"),
    ],
)
def test_one_message_and_nothing_changes(bench, words, named, cause):
    def contents():
        return {path: path.read_bytes() for path in bench.rglob("*") if path.is_file()}

    before = contents()
    prefix, _, rest = refusal(*words.split(), cwd=bench).partition(f"{named}: ")
    assert (prefix, cause in rest) == ("error: ", True), rest
    assert contents() == before
