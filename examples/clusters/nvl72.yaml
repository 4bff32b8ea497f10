# Two GB200 NVL72 racks. The price is made up.
#   phalanx up --cluster-file examples/clusters/nvl72.yaml

nodes:
  - names: "gb[01-36]"
    accelerator: GB200
    levels: {rack: 18} # A node's lowest switch is its NVLink domain: 18 nodes of 4 GPUs.
    price: {per_hour: 9}
