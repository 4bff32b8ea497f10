"""Optical circuit switches: their drivers, and the task that keeps the circuits that jobs need."""
