"""What a job computes, from the keys that users write."""
