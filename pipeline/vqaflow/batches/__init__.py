"""Building batches of examples and their region features on a device."""
