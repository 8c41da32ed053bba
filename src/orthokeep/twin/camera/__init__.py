"""A camera whose detector turns frames into mass flows, and learns new materials."""
