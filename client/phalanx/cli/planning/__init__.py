"""The parts of `phalanx plan`, apart from it so that other commands never load the cost model."""
