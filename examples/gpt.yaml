# GPT-3 on 1,024 A100s: tensor parallel within a node, 8 pipeline stages, data parallel across.
# phalanx plan examples/gpt.yaml --cluster-file examples/clusters/owned-and-rented.yaml
name: gpt
nodes: 128
gpus_per_node: 8
accelerator: A100-80GB
command: [torchrun, pretrain.py] # Your own script. Only `submit` needs it.
workload:
  preset: gpt3-175b
  tp: 8
  pp: 8
  global_batch: 1536
  tokens: 300B
