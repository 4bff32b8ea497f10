"""In a large fleet, some agents carry their neighbours' streams. `agents.proto` has the protocol."""
