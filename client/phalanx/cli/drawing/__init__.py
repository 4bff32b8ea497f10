"""What `phalanx topology` prints."""
