"""What a node takes from other sensors: its position, and the state of the water or air around it."""

from typing import NamedTuple


class Quantity(NamedTuple):
    # What node.toml may call it for short.
    alias: str
    description: str
    # As UDUNITS spells them.
    units: str
    # A reading outside these is a fault of the sensor or the line.
    lowest: float
    highest: float


# Both are by CF standard name. Stored sums and satellite reports go by their order, so only add at the end.
POSITION = {
    "latitude": Quantity("latitude", "latitude", "degrees_north", -90, 90),
    "longitude": Quantity("longitude", "longitude", "degrees_east", -180, 180),
}
SCALARS = {
    "sea_water_temperature": Quantity("temperature", "water temperature", "degree_C", -3, 45),
    "sea_water_practical_salinity": Quantity("salinity", "practical salinity", "1", 0, 70),
    "sea_water_electrical_conductivity": Quantity("conductivity", "conductivity", "mS cm-1", 0, 120),
    "sea_water_pressure_due_to_sea_water": Quantity("pressure", "water pressure", "dbar", -5, 2000),
    "sea_water_turbidity": Quantity("turbidity", "turbidity in NTU", "1", -5, 4000),
    "mass_concentration_of_chlorophyll_a_in_sea_water": Quantity(
        "chlorophyll", "chlorophyll a", "mg m-3", -5, 900
    ),
    "mass_concentration_of_oxygen_in_sea_water": Quantity("oxygen", "dissolved oxygen", "mg L-1", -1, 50),
    "sea_water_ph_reported_on_total_scale": Quantity("ph", "pH on the total scale", "1", 2, 12),
    "air_temperature": Quantity("air_temperature", "air temperature", "degree_C", -90, 70),
    "air_pressure": Quantity("air_pressure", "air pressure", "hPa", 300, 1100),
    "relative_humidity": Quantity("humidity", "relative humidity", "percent", 0, 105),
    "wind_speed": Quantity("wind_speed", "wind speed", "m s-1", 0, 95),
}
QUANTITIES = POSITION | SCALARS

# By standard name, in the quantity's units. Latitude and longitude come together or not at all.
Readings = dict[str, float]
