# For `phalanx plan FILE --cluster-file`: own accelerators and prices, which are made up.

accelerators:
  H100:
    cooling: liquid # One field of a built-in entry.
  A100-PCIe: # A new entry, which starts from a known one.
    like: A100-80GB
    memory_gb_per_sec: 1935
    watts: 300
    scaleup_gb_per_sec: 32
    assumed: [matmul_tflops, scaleup_gb_per_sec]

prices: # Of one accelerator, with its share of the server.
  A100-80GB: {purchase: 18000, lifetime_years: 5}
  A100-PCIe: {purchase: 14000, lifetime_years: 5}
  H100: {purchase: 38000, lifetime_years: 5}

electricity:
  pue: 1.25
  price_per_kwh: 0.12

nodes:
  - names: "a[001-128]"
    accelerator: A100-80GB
    gpus_per_node: 8
    nic_gbps_per_node: 1600
  - names: "h[01-64]"
    accelerator: H100
    gpus_per_node: 8
    nic_gbps_per_node: 3200
    oversubscription: 2
  - names: "p[01-16]"
    accelerator: A100-PCIe
    gpus_per_node: 4
    nic_gbps_per_node: 100
  - name: rented-GB200
    count: 36
    accelerator: GB200
    scaleup_domain: 72
    price: {per_hour: 9}
