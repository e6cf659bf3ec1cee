"""Reading the records of a node, or of a buoy on shore, for every export and page."""
