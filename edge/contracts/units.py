"""The units in which people give flows and read concentrations. Records hold millilitres alone."""

from edge.contracts.errors import PolarpulseError

# By how keys and columns spell it: its symbol, and its millilitres.
VOLUMES = {"ml": ("mL", 1.0), "l": ("L", 1e3), "cm3": ("cm3", 1.0), "m3": ("m3", 1e6)}
# In millilitres a minute.
FLOWS = {
    "ml_per_min": 1.0,
    "ul_per_min": 1e-3,
    "l_per_min": 1e3,
    "cm3_per_min": 1.0,
    "cm3_per_s": 60.0,
    "m3_per_min": 1e6,
    "m3_per_h": 1e6 / 60,
}
_SPELLINGS = {"litre": "l", "liter": "l", "cc": "cm3", "cm³": "cm3", "m³": "m3"}


def volume_named(text: str) -> str:
    """A key of VOLUMES."""
    name = text.strip().lower()
    if (name := _SPELLINGS.get(name, name)) not in VOLUMES:
        symbols = ", ".join(symbol for symbol, _ in VOLUMES.values())
        raise PolarpulseError(f"concentrations come per {symbols}, not per '{text}'")
    return name
