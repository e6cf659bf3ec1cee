"""Tools for a person at the instrument: doctor, scope and record. None writes to the records."""
