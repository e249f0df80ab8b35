"""Put a finished run to use: eval, predict, export."""
