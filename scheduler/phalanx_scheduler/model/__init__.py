"""Jobs, attempts, nodes and topology, as plain values."""
