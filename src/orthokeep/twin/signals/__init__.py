"""A plant's own live signals: plain numbers over MQTT, or OPC UA."""
