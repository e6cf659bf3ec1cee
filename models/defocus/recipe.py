"""Rebuilds the bundle beside this file: python models/defocus/recipe.py"""

import tempfile
from pathlib import Path

from host.research.defocus.dataset import TrainingPlan, read_dataset
from host.research.defocus.training import train_detector
from hw_sim.images.defocus import scattered, write_frames

# The last 400 are held out.
FRAMES = 4400
PLAN = TrainingPlan(steps=18_000)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_frames(Path(folder), scattered(FRAMES, seed=1))
        bundle = train_detector(read_dataset(Path(folder)), "retinanet", PLAN).bundle
    Path(__file__).with_name("defocus.pulsemodel").write_bytes(bundle.packed)
    recall = bundle.manifest.results["recall"]
    print(f"model {bundle.model_id}: finds {recall:.1%} of the particles in held-out simulated images")
