# From the top of the checkout, in an environment that has PyTorch: phalanx submit examples/ddp.yaml
name: ddp
nodes: 2
gpus_per_node: 1
procs_per_node: gpu
time: 30m
command: [python, examples/ddp.py, --steps, "300", --step-s, "0.05", --save-every, "25"]
