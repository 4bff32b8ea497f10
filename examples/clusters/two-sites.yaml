# Owned servers at one site and rented ones at another. The prices and budgets are made up.
#   phalanx up --cluster-file examples/clusters/two-sites.yaml

sites:
  east: {gbps: 100, egress_per_gb: 0.02}
  west: {gbps: 100, egress_per_gb: 0.09}

nodes:
  - name: owned-H100
    names: "east-h[1-4]"
    accelerator: H100
    site: east
    levels: {rack: 2}
    oversubscription: 2
    price: {purchase: 38000, lifetime_years: 5}
  - name: owned-A100
    names: "east-a[1-2]"
    accelerator: A100-80GB
    site: east
    levels: {rack: 2}
    price: {purchase: 18000, lifetime_years: 5}
  - name: rented-MI300X
    names: "west-m[1-2]"
    accelerator: MI300X
    site: west
    levels: {rack: 2}
    tenure: on-demand
    price: {per_hour: 4}
  - name: spot-H100
    names: "west-s[1-4]"
    accelerator: H100
    site: west
    levels: {rack: 2}
    tenure: spot
    interrupted_every: 20h # For one node.
    price: {per_hour: 1.5}
    grow: testbed # Off until a job wants them. A real site gives its own commands.

electricity: {pue: 1.25, price_per_kwh: 0.12}

power:
  rack: 30kW
  site east: 80kW

datasets:
  c4: {size: 800G, at: [east]}
  images: {size: 150G, at: [east, west]}
  patients: {size: 2T, at: [east], may_leave: false}

staging:
  command: echo "copying $PHALANX_DATASET from $PHALANX_FROM_SITE to $PHALANX_TO_SITE"; sleep 3
  timeout: 1h
