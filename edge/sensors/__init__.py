"""Other sensors on serial ports: a GPS receiver, a thermosalinograph, a weather station."""
