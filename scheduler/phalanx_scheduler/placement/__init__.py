"""Where a gang can go: free room counted up the topology tree, and the most compact choice in it."""
