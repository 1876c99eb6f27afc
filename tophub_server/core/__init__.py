"""Keys, signatures, targets, records and the rules between them. No I/O, no framework."""
