"""What replays of real traces say of the scheduler, and of the simulator."""
