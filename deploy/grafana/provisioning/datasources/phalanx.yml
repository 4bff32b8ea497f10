apiVersion: 1
datasources:
  - name: Phalanx
    uid: phalanx
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s
