import warnings

# The SDK would have us use its newer schema, which only the latest Grafana can read.
warnings.filterwarnings("ignore", "Prefer using dashboardv2", DeprecationWarning)
