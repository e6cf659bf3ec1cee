"""The link to a buoy's own logger, in NMEA 0183 sentences."""
