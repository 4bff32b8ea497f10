# Four pods of H100 servers, with only optical circuits between them. The price is made up.
#   phalanx up --cluster-file examples/clusters/optical-gpu.yaml

nodes:
  - names: "gpu[01-12]"
    accelerator: H100
    nic_gbps_per_node: 3200
    levels: {pod: 3}
    crossconnect: {level: pod, ports: 4, port_gbps: 3200, switch_time: 10s}
    price: {per_hour: 3}

# With no `optical_switch: {command: ...}`, the switch is simulated.
