"""The Iridium link, and its short burst data (SBD) payloads."""
