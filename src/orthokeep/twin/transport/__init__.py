"""What carries the nodes' messages: one process, or MQTT."""
