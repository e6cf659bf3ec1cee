"""What the two papers report. Their figures are of measured particles, on data that are not public."""

from typing import Any

# Dunaliella salina, Cryptomonas, Chaetoceros debilis and Phaeocystis globosa, in the paper's order.
FOUR_ALGAE = ("dunaliella", "cryptomonas", "chaetoceros", "phaeocystis")
# Particles of each in the paper's three mixed suspensions.
SUSPENSIONS = ((100, 100, 100, 100), (200, 300, 100, 200), (200, 400, 100, 300))
# The simulator's stand-ins for the types that the aerosol paper never trained on.
UNSEEN_AEROSOLS = ("carbon-black", "fly-ash", "psl-700nm", "psl-2um", "sodium-chloride", "titania-nanowire")

PUBLISHED: dict[str, dict[str, Any]] = {
    "seawater": {
        "paper": "Optimized Classification of Suspended Particles in Seawater by Dense Sampling of Polarized "
        "Light Pulses",
        "protocol": "11,000 rows, shuffled and split 70 to 30",
        # Its tables 3, 1 and 4.
        "accuracy": {
            "8 classes": {"plp-ave": 0.8020, "plp-all": 0.9090},
            "4 algae": {"plp-ave": 0.8077, "plp-all": 0.9732, "svm-ave": 0.7438, "svm-all": 0.9457},
        },
        # Its table 2.
        "suspensions": {
            "plp-ave": [[115, 104, 133, 40], [292, 258, 80, 194], [280, 320, 84, 286]],
            "plp-all": [[115, 103, 99, 75], [214, 308, 108, 194], [234, 364, 100, 268]],
        },
    },
    "aerosol": {
        "paper": "a study of 2021 that classifies single aerosol particles with a CNN",
        "protocol": "10,000 consecutive segments of each type to train and validate, the rest to test",
        "accuracy": {"6 aerosols": {"cnn": 0.98}},
        "ranking": ["cnn", "fc-segment", "fc-peak"],
        "similarity": {
            "other carbonaceous particles": "carbon spheres or mesoporous carbon",
            "fly ash": "carbon spheres and sodium nitrate",
            "PSL of two other sizes": "1 µm PSL",
            "sodium chloride": "sodium sulphate or nitrate",
            "titanium oxide nanowires": "mesoporous carbon, carbon spheres and Arizona dust",
        },
    },
}
