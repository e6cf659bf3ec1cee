"""The MQTT link, and the messages that it shares with the collector."""
