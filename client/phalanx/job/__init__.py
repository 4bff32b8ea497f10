"""The library inside a training job."""
