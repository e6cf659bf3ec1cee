"""A module for each family of file formats, whose `open_table` reduces a file to a `RawTable`."""
