"""The Phalanx scheduler: a pure core, with a store and a server around it."""
