# 16,384 servers of 8 H100s: too many for a testbed. The prices and budgets are made up.
#   phalanx topology examples/clusters/h100-fat-tree.yaml
#   phalanx plan llama3-70b --cluster-file examples/clusters/h100-fat-tree.yaml

nodes:
  - names: "h[00001-16384]"
    accelerator: H100
    nic_gbps_per_node: 3200
    levels: {pod: 512, rack: 16} # Nodes under each switch, from the top down.
    oversubscription: {pod: 4} # Racks have full bandwidth inside a pod.
    price: {purchase: 38000, lifetime_years: 5}

electricity: {pue: 1.2, price_per_kwh: 0.08}

power:
  rack: 150kW
  pod: 4.4MW
