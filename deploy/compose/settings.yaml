mqtt:
  url: mqtt://mosquitto
cluster_file: /config/cluster.yaml
