"""A buoy's records on shore: the node's own tables, filled from its MQTT messages, and those of shore.sql."""
