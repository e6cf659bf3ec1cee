"""A small stored model, trained on simulated seawater, so that the node's tests need no TensorFlow."""

from pathlib import Path

from edge.contracts.bundle import pack_bundle, read_bundle, unpack_bundle

SEAWATER_MODEL = Path(__file__).parents[1] / "fixtures" / "seawater-format-1.pulsemodel"
# Trained with --field on site 2 of the coastal simulation, which has no culture of Karenia.
HARBOUR_MODEL = SEAWATER_MODEL.with_name("harbour-format-2.pulsemodel")


def variant(members=None, **manifest_changes):
    """The stored bundle with other members or manifest fields, and so another id."""
    bundle = read_bundle(SEAWATER_MODEL)
    manifest = bundle.manifest.model_copy(update=manifest_changes)
    return unpack_bundle(pack_bundle(manifest, {**bundle.members, **(members or {})}), "variant.pulsemodel")
