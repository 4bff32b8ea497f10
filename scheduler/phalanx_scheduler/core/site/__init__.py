"""What a cluster file adds to the nodes: budgets of `power`, `staging` of data, `pools` that grow, and
optical `circuits`. `meter` and `records` are what is kept, and `layout` applies the file to the nodes.
"""
