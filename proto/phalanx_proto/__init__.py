"""The gRPC API of Phalanx, and what both of its ends need to speak it."""
