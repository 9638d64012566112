"""Cost, conformance, inspection and the catalogue."""
