# The price and the budget are made up, so that the panels on money and power have something to show.
nodes:
  - name: simulated-H100
    names: "gpu[01-04]"
    accelerator: H100
    levels: {rack: 2}
    price: {per_hour: 2}

power:
  rack: 20kW
