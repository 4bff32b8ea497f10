apiVersion: 1
datasources:
  - name: Phalanx
    uid: phalanx
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    jsonData:
      timeInterval: 15s
