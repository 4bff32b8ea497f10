# Three cubes of a TPU v4 pod, joined by optical switches. A whole pod is 16x16x16, and 1,024 nodes.
# The price is made up.
#   phalanx up --cluster-file examples/clusters/tpu-pod.yaml

nodes:
  - names: "tpu[01-48]"
    accelerator: TPU-v4
    torus: {chips: 4x4x12, optical: true, switch_time: 10s}
    price: {per_hour: 3}

# With no `optical_switch: {command: ...}`, the switch is simulated.
